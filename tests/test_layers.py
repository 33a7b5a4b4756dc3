"""Imports point down the layers, and ctypes stays at the bottom."""

import ast
from importlib.util import resolve_name

import pytest

from tests.support.process import ROOT, run_python

ADAPTERS = {"_internals", "_utils", "_logger", "_ggml", "_ctypes_extensions"}
RAW = {"llama_cpp", "mtmd_cpp", "_library", "_raw_compat"}
PUBLIC = {
    "llama_chat_format",
    "llama_grammar",
    "llama_cache",
    "llama_tokenizer",
    "llama_speculative",
    "llama_multimodal",
}
PUBLIC_RAW = {"llama_cpp_ext", "llava_cpp"}
LAYERS = [
    {"__main__", "cli"},
    {"server"},
    {"__init__"},
    {"_async", "llama_embedding"},
    {"llama"},
    {"_api"},
    PUBLIC | PUBLIC_RAW,
    ADAPTERS,
    {"_chat"},
    {"_hub"},
    {"_media"},
    {"_engine"},
    {"_native"},
    RAW,
    {"_schema"},
    {"_errors", "_limits", "llama_types"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
# `LlamaTokenizer.from_ggml_file` has to make a Llama.
ALLOWED_UPWARD = {("llama_tokenizer", "llama")}
SOURCES = sorted((ROOT / "llama_cpp").rglob("*.py"))


def runtime_imports(node):
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node
    only_for_types = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    for child in node.orelse if only_for_types else ast.iter_child_nodes(node):
        yield from runtime_imports(child)


def imported_by(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in runtime_imports(ast.parse(path.read_text(encoding="utf-8"))):
        base = resolve_name("." * node.level + (node.module or ""), package) if hasattr(node, "level") else None
        yield from (f"{base}.{alias.name}" if base else alias.name for alias in node.names)


def part_of(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


def parts_used_by(path):
    names = [name.split(".") for name in imported_by(path)]
    return {name[1] if name[1:] and name[1] in DEPTH else "__init__" for name in names if name[0] == "llama_cpp"}


def test_imports_point_down():
    upward = {
        (part_of(path), used) for path in SOURCES for used in parts_used_by(path) if DEPTH[used] < DEPTH[part_of(path)]
    }
    assert upward == ALLOWED_UPWARD


def test_only_public_modules_import_adapters():
    users = {part_of(path) for path in SOURCES if parts_used_by(path) & ADAPTERS}
    assert users <= ADAPTERS | PUBLIC | PUBLIC_RAW | {"llama", "__init__"}


def test_only_the_bottom_touches_ctypes():
    users = {part_of(path) for path in SOURCES if any(name.startswith("ctypes") for name in imported_by(path))}
    assert users <= ADAPTERS | RAW | PUBLIC_RAW | {"_native"}


@pytest.mark.parametrize("module", ["jinja2", "PIL.Image", "asyncio", "urllib.error", "huggingface_hub", "tqdm"])
def test_heavy_imports_wait_for_first_use(module):
    assert run_python("import sys, llama_cpp; print(sys.argv[1] in sys.modules)", module).stdout.strip() == "False"
