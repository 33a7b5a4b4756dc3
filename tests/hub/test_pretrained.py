"""From a repository to an answer."""

import json
import weakref
from pathlib import Path

import gguf
import pytest
from PIL import Image, ImageDraw

import llama_cpp
from llama_cpp import Llama
from tests.support import models
from tests.support.process import run_python

REPO = "acme/model"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Cats sleep most of the day.", "Berlin has 3.5 million inhabitants.", "Berlin is known for its museums."]


@pytest.fixture(scope="module")
def smolvlm_files():
    return models.checkpoint(models.SMOLVLM, longest_edge=512)


def ask(llm, picture, question):
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": question}]
    reply = llm.create_chat_completion([{"role": "user", "content": content}], max_tokens=12, temperature=0)
    return reply["choices"][0]["message"]["content"]


def test_a_gguf_pair_answers_as_from_disk_and_keywords_win(hub):
    pair, picture = models.tiny_vision(), Image.new("RGB", (64, 64), "red")
    hub.publish(REPO, {"tiny.gguf": Path(pair.model).read_bytes(), "mmproj.gguf": Path(pair.mmproj).read_bytes()}, "v1")
    options = {"n_ctx": 256, "n_threads": 1, "verbose": False}
    with (
        Llama.from_pretrained(REPO, "*.gguf", mmproj_filename="mm*", revision="v1", **options) as fetched,
        Llama(pair.model, mmproj_path=pair.mmproj, **options) as local,
    ):
        assert fetched.n_ctx() == 256
        assert ask(fetched, picture, "What?") == ask(local, picture, "What?")


def test_without_network_a_model_still_goes_with_the_function_that_loaded_it(hub):
    def use():
        llm = Llama.from_pretrained(REPO, n_threads=1, verbose=False)
        return weakref.ref(llm)

    hub.publish(REPO, {"tiny.gguf": Path(models.tiny()).read_bytes()})
    use()
    hub.stop()
    assert use()() is None


def test_a_converted_vision_model_sees(smolvlm_files, hub, tmp_path):
    commit = hub.publish(REPO, smolvlm_files)
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((96, 96, 416, 416), fill="blue")
    with Llama.from_pretrained(REPO, local_dir=tmp_path / "local", verbose=False) as llm:
        assert llm.n_ctx() == 8192
        assert "blue" in ask(llm, picture, "What color is the circle?").lower()

    projector = gguf.GGUFReader(tmp_path / "local" / "gguf" / commit / "mmproj.gguf")
    has_bf16 = b"AVX512_BF16" in llama_cpp.llama_print_system_info()
    assert ("BF16" in {tensor.tensor_type.name for tensor in projector.tensors}) == has_bf16


def test_a_converted_cross_encoder_scores_as_in_transformers(tmp_path):
    oracle = """
        import json, sys
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        repo, query, *documents = sys.argv[1:]
        tokenizer = AutoTokenizer.from_pretrained(repo)
        pairs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
        print(json.dumps(AutoModelForSequenceClassification.from_pretrained(repo)(**pairs).logits[:, 0].tolist()))
    """
    expected = json.loads(run_python(oracle, models.RERANKER, QUERY, *DOCUMENTS, timeout=300).stdout)
    with Llama.from_pretrained(models.RERANKER, local_dir=tmp_path, verbose=False) as llm:
        results = llm.rerank(QUERY, DOCUMENTS)
    assert [result["index"] for result in results] == [1, 2, 0]
    assert [result["relevance_score"] for result in results] == pytest.approx(sorted(expected, reverse=True), abs=0.05)
