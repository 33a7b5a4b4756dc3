"""The manual's Python blocks run, a page at a time, and its reference names what the code has."""

import inspect
import re

import pytest
from PIL import Image

from llama_cpp import Llama
from tests.support import models
from tests.support.process import ROOT, run_python

DOCS = ROOT / "docs"
PAGES = {page.name: page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md"))}
PROGRAMS = {name: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)) for name, text in PAGES.items()}
PRELUDE = """
import os, sys
folder, model_path, vision_model_path, mmproj_path, embedding_model_path, reranker_path = sys.argv[1:]
os.chdir(folder)
"""


@pytest.mark.parametrize("page", [name for name, program in PROGRAMS.items() if program])
def test_the_blocks_of_a_page_run(page, tmp_path):
    Image.new("RGB", (96, 64), "red").save(tmp_path / "photo.jpg")
    paths = [models.smollm(), *models.smolvlm(), models.minilm(), models.reranker()]
    assert "Traceback" not in run_python(PRELUDE + PROGRAMS[page], tmp_path, *paths, timeout=300).stderr


@pytest.mark.parametrize("method", [Llama.__init__, Llama.create_completion, Llama.create_chat_completion])
def test_every_parameter_is_documented(method):
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", "".join(PAGES.values())))))
    assert set(inspect.signature(method).parameters) - documented <= {"self", "kwargs"}
