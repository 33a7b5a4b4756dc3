"""What Python tells ctypes about the shim, against the shim's C++. ctypes itself would pass anything."""

import ast
import ctypes
import re
from importlib import import_module

import pytest

from tests.support.process import ROOT

PACKAGE = ROOT / "llama_cpp"
SHIM = {
    path.stem: re.sub(r"//.*|\[\[\w+\]\]", "", path.read_text())
    for path in (PACKAGE / "_native" / "shim").glob("*.cpp")
}
# bridge.py calls these without a `Function`.
SET_UP_BY_HAND = {
    "shim_last_failure": "const char *()",
    "shim_built_for": "const char *()",
    "shim_is_linked_to": "int(TextFunction, TextFunction)",
    "shim_log_route": "int64_t(ggml_log_callback)",
    "shim_log_route_main_thread": "void(MainThreadSink)",
    "shim_set_main_thread": "void(uint64_t)",
}
SCALARS = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "size_t": ctypes.c_size_t,
    **{f"{sign}int{bits}_t": getattr(ctypes, f"c_{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["llama_token", "llama_pos", "llama_seq_id"], ctypes.c_int32),
}


def exported():
    """Each function's result type and parameter types, by its name."""
    found = re.findall(r"SHIM_API\s+([^(]*?)\s*(\w+)\(([^)]*)\)", "".join(SHIM.values()))
    return {
        name: (result, [re.sub(r"\s*\w+$", "", part.strip()) for part in parameters.split(",") if part.strip()])
        for result, name, parameters in found
    }


def declared():
    """The name and argument types in each `Function(...)`, also inside functions."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            # system.py's `_text` takes the name of a function without arguments.
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Function", "bridge.Function", "_text"):
                name = getattr(node.args[0], "value", None) if node.args else None
                if isinstance(name, str) and name.startswith("shim_"):
                    yield name, [getattr(ctypes, ast.unparse(a).removeprefix("ctypes.")) for a in node.args[1:]]


def fits(python_type, c_type):
    if "*" not in c_type:
        return python_type is SCALARS[c_type]
    # Python's bytes must not be written to.
    return python_type is ctypes.c_void_p or (python_type is ctypes.c_char_p and c_type.startswith("const "))


def test_each_function_is_declared_as_it_is_defined():
    functions, declarations = exported(), list(declared())
    assert {name for name, _ in declarations} | SET_UP_BY_HAND.keys() == functions.keys()
    for name, argtypes in declarations:
        result, parameters = functions[name]
        assert (result, len(argtypes)) == ("int64_t", len(parameters)), name
        assert all(map(fits, argtypes, parameters)), (name, argtypes, parameters)
    for name, signature in SET_UP_BY_HAND.items():
        assert f"{functions[name][0]}({', '.join(functions[name][1])})" == signature


def test_llama_cpp_s_ids_have_the_width_assumed_here():
    header = (ROOT / "vendor" / "llama.cpp" / "include" / "llama.h").read_text(encoding="utf-8")
    for name in ("llama_token", "llama_pos", "llama_seq_id"):
        assert f"typedef int32_t {name};" in header


def members(source, struct):
    body = re.search(rf"struct {struct} \{{(.*?)\}};", source, re.DOTALL)[1]
    lines = [line.replace(",", " ").split() for line in body.split(";") if line.strip()]
    return [(name, SCALARS[kind]) for kind, *names in lines for name in names]


@pytest.mark.parametrize("stem", sorted(stem for stem, source in SHIM.items() if "struct Settings {" in source))
def test_settings_have_the_same_fields_on_both_sides(stem):
    module = import_module(f"llama_cpp._native.{stem}")
    (mirror,) = [v for v in vars(module).values() if isinstance(v, type) and issubclass(v, ctypes.Structure)]
    assert list(mirror._fields_) == members(SHIM[stem], "Settings")


def test_no_other_structure_mirrors_one_of_the_shim():
    mirrors = {path.stem for path in (PACKAGE / "_native").glob("*.py") if "Structure" in path.read_text()}
    assert mirrors == {stem for stem, source in SHIM.items() if "struct Settings {" in source} != set()


def test_a_span_is_packed_in_the_order_of_its_struct():
    import numpy as np

    from llama_cpp._native.context import Span, packed

    fields = members((PACKAGE / "_native" / "shim" / "span.h").read_text(), "Span")
    layout = packed([Span(sequence=1, position=2, tokens=np.zeros(4, np.intc), n_outputs=3)])[1]
    span = type("Span", (ctypes.Structure,), {"_fields_": fields}).from_buffer_copy(layout)
    assert ctypes.sizeof(span) == len(layout.tobytes())
    assert (span.sequence, span.position, span.n_tokens, span.n_outputs) == (1, 2, 4, 3)
