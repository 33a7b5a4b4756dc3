"""The manual's Python blocks run, a page at a time, and the docstrings from which its reference is made are whole."""

import inspect
import re
from importlib import import_module

import pytest
from PIL import Image
from typing_extensions import is_typeddict

from tests.support import models
from tests.support.process import ROOT, run_python

DOCS = ROOT / "docs"
PAGES = {page.name: page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("*.md"))}
PROGRAMS = {name: "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)) for name, text in PAGES.items()}
SUBMODULES = "llama_cache llama_chat_format llama_embedding llama_grammar llama_speculative llama_tokenizer server.app"
PUBLIC_MODULES = ["llama_cpp", *(f"llama_cpp.{name}" for name in SUBMODULES.split())]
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


def exported(module):
    """Without `__all__`, everything but what the module imports for its own use and the manual leaves out."""
    source = inspect.getsource(module)
    return getattr(module, "__all__", None) or [
        name
        for name, member in vars(module).items()
        if getattr(member, "__module__", None) == module.__name__
        or len(re.findall(rf"\b{name}\b", source)) == 1
        or f".{name}\n" in PAGES["api.md"]
    ]


def public_functions():
    """By their qualified names: ours, and the methods that our classes define or take from another of ours."""
    found = {}
    for module in map(import_module, PUBLIC_MODULES):
        for name in exported(module):
            member = getattr(module, name)
            if name.startswith("_") or not is_ours(member) or is_typeddict(member):
                continue
            if inspect.isfunction(member):
                found[member.__qualname__] = member, member.__doc__
            for key, method in inspect.getmembers(member, inspect.isroutine) if inspect.isclass(member) else ():
                if key == "__init__" and is_ours(method):
                    found[f"{name}.{key}"] = method, f"{member.__doc__} {inspect.getdoc(method)}"
                elif not key.startswith("_") and is_ours(method):
                    found[f"{name}.{key}"] = method, inspect.getdoc(method)
    return found


def is_ours(member):
    module = getattr(member, "__module__", None) or ""
    return module.startswith("llama_cpp.") and not module.endswith(("llama_cpp", "_raw_compat"))


def test_every_public_function_explains_each_parameter():
    functions, unexplained = public_functions(), {}
    for name, (function, docstring) in functions.items():
        explained = re.findall(r"^ +\**(\w+): \S", docstring or "", re.M)
        if missing := set(inspect.signature(function).parameters) - {"self", *explained} or not docstring:
            unexplained[name] = missing
    assert unexplained == {}
    assert {"Llama.__init__", "AsyncLlama.rerank", "LlamaGrammar.from_string", "create_app"} <= functions.keys()
