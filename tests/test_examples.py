"""The programs in examples/, on real models. The Ray ones are in tests/distributed."""

import ast
import json
import subprocess
import sys

from PIL import Image

from tests.support import models
from tests.support.process import ROOT


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_caption_batch(tmp_path):
    files = [str(tmp_path / name) for name in ("red.png", "missing.png", "blue.png")]
    Image.new("RGB", (64, 64), "red").save(files[0])
    Image.new("RGB", (64, 64), "blue").save(files[2])
    red, missing, blue = map(json.loads, run_example("caption_batch", *models.smolvlm(), *files))
    assert [record["file"] for record in (red, missing, blue)] == files
    assert "red" in red["caption"].lower()
    assert "blue" in blue["caption"].lower()
    assert "cannot be read" in missing["error"]


def test_agent_loop():
    lines = run_example("agent_loop", models.smollm(), "What is 17 plus 25?")
    assert lines[0] in ("add(17, 25) = 42", "add(25, 17) = 42")
    assert any(line.startswith("Answer: ") for line in lines)


def test_async_streaming():
    questions = "What is the capital of France?", "What is the capital of Japan?"
    answers = {"1": [], "2": []}
    for line in run_example("async_streaming", models.smollm(), *questions):
        number, piece = line.split(" ", 1)
        answers[number].append(ast.literal_eval(piece))
    assert "Paris" in "".join(answers["1"])
    assert "Tokyo" in "".join(answers["2"])
    assert min(map(len, answers.values())) > 1


def test_search_rerank(tmp_path):
    wanted = "About 3.7 million people live in Berlin."
    others = [f"Recipe {number} needs flour and eggs." for number in range(30)]
    documents = tmp_path / "documents.txt"
    documents.write_text("\n".join([*others, "Berlin is known for its museums.", wanted]))
    lines = run_example("search_rerank", models.minilm(), models.reranker(), documents, "What is Berlin's population?")
    assert len(lines) == 3
    assert lines[0].split("\t")[1] == wanted


def test_retrieval(tmp_path):
    others = [f"Recipe {number} needs flour and eggs." for number in range(30)]
    (documents := tmp_path / "documents.txt").write_text("\n".join([*others, "The password of the shed is Walrus."]))
    paths = models.minilm(), models.reranker(), models.smollm()
    assert "Walrus" in " ".join(run_example("retrieval", *paths, documents, "What is the shed's password?"))
