"""Imports point down the layers, for types too, and nothing travels beside the signatures."""

import ast
import graphlib
from importlib.util import resolve_name

from tests.support.process import ROOT, run_python

ADAPTERS = {"_internals", "_utils", "_logger", "_ggml", "_ctypes_extensions"}
RAW = {"llama_cpp", "mtmd_cpp", "_library", "_backends", "_cuda", "_dependencies", "_environment", "_raw_compat"}
PUBLIC_RAW = {"llama_cpp_ext", "llava_cpp"}
LAYERS = [
    {"__main__", "cli", "_child", "_pyinstaller"},
    {"server"},
    {"__init__"},
    {"_async", "llama_embedding"},
    {"llama", "llama_chat_format", "llama_multimodal"},
    {"_compat"},
    {"_agent"},
    {"llama_tokenizer"} | PUBLIC_RAW,
    ADAPTERS,
    {"_wire", "_worker"},
    {"_core"},
    {"llama_grammar", "llama_cache", "llama_speculative"},
    {"_chat"},
    {"_hub"},
    {"_media"},
    {"_engine"},
    {"_native"},
    RAW,
    {"_schema"},
    {"_threads", "_pool"},
    {"_call", "_locks", "_errors", "_files", "_limits", "_python", "_startup", "llama_types"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted((ROOT / "llama_cpp").rglob("*.py"))
}


def imported_by(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def file_of(name):
    """The module that is, or defines, this dotted name."""
    return next((found for found in (name, f"{name}.__init__") if found in TREES), None) or file_of(
        name.rpartition(".")[0]
    )


USES = {module: {file_of(name) for name in imported_by(module) if name.startswith("llama_cpp")} for module in TREES}


def part_of(module):
    return module.split(".")[1]


def test_imports_point_down():
    pairs = [(module, used) for module in TREES for used in USES[module]]
    assert len(pairs) > 500
    assert [pair for pair in pairs if DEPTH[part_of(pair[1])] < DEPTH[part_of(pair[0])]] == []


def test_no_files_form_a_circle():
    assert len(list(graphlib.TopologicalSorter(USES).static_order())) == len(TREES)


def test_only_the_bottom_touches_ctypes():
    users = {part_of(module) for module in TREES if any(name.startswith("ctypes") for name in imported_by(module))}
    assert "_native" in users
    assert users <= ADAPTERS | RAW | PUBLIC_RAW | {"_native"}


def test_only_the_detour_carries_anything_beside_the_signatures():
    found = [
        (module, node.func.id)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("ContextVar", "locals")
    ]
    assert found == [("llama_cpp._compat.detour", "ContextVar")]


def test_every_parameter_of_llama_is_passed_on():
    """A long signature is handed on name by name, and one left out or crossed would silently do nothing."""
    unused, crossed = set(), set()
    for method in ast.walk(TREES["llama_cpp.llama"]):
        if isinstance(method, ast.FunctionDef) and len(method.args.args + method.args.kwonlyargs) > 10:
            names = {argument.arg for argument in method.args.args + method.args.kwonlyargs}
            nodes = [node for statement in method.body for node in ast.walk(statement)]
            unused |= names - {node.id for node in nodes if isinstance(node, ast.Name)}
            passed = [(node.arg, getattr(node.value, "id", None)) for node in nodes if isinstance(node, ast.keyword)]
            crossed |= {(name, value) for name, value in passed if name and value in names and name != value}
    assert unused == {"tfs_z", "penalize_nl"}
    assert crossed == {("temperature", "temp")}


def test_heavy_imports_wait_for_first_use():
    imported = set(run_python("import sys, llama_cpp; print(*sys.modules)").stdout.split())
    heavy = {"jinja2", "PIL.Image", "asyncio", "urllib.error", "huggingface_hub", "tqdm", "llama_cpp._schema"}
    assert imported & {*heavy, "llama_cpp.llama"} == {"llama_cpp.llama"}
