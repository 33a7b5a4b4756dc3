"""The generated bindings against the headers, the C compiler and the reference's declarations."""

import ctypes
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from llama_cpp import llama_cpp, mtmd_cpp
from tests.support.process import ROOT, run_python
from tests.support.reference import run_reference

SOURCE = ROOT / "vendor" / "llama.cpp"
HEADERS = [SOURCE / "include/llama.h", SOURCE / "tools/mtmd/mtmd.h", SOURCE / "tools/mtmd/mtmd-helper.h"]
EXPORTED = {name: getattr(module, name) for module in (llama_cpp, mtmd_cpp) for name in module.__all__}
CC = [*shlex.split(os.environ.get("CC", "cc")), f"-I{SOURCE}/include", f"-I{SOURCE}/ggml/include"]


def evaluated_in_c(expressions, folder):
    lines = [f'printf("%lld\\n", (long long) ({expression}));' for expression in expressions]
    (folder / "probe.c").write_text(f'#include "{HEADERS[-1]}"\nint main(void) {{\n' + "\n".join(lines) + "\n}\n")
    subprocess.run([*CC, "probe.c", "-o", "probe"], cwd=folder, check=True)
    return dict(zip(expressions, map(int, subprocess.check_output([folder / "probe"]).split()), strict=True))


@pytest.fixture(scope="module")
def c_text():
    return subprocess.check_output([*CC, "-E", "-P", "-xc", HEADERS[-1]], encoding="utf-8")


def test_the_checked_in_files_are_current():
    subprocess.run([sys.executable, ROOT / "vendor" / "generate_bindings.py", "--check"], check=True)


def test_every_struct_is_laid_out_as_the_compiler_says(c_text, tmp_path):
    structs = re.findall(r"struct ((?:llama|mtmd)_\w+)\s*\{", c_text)
    assert {"llama_batch", "llama_sampler_i", "mtmd_helper_video_decoder"} <= set(structs)
    ours = {}
    for name in structs:
        struct = EXPORTED[name]
        ours[f"sizeof(struct {name})"] = ctypes.sizeof(struct)
        for field, kind in struct._fields_:
            for member, _ in kind._fields_ if issubclass(kind, ctypes.Union) else [(field, kind)]:
                ours[f"offsetof(struct {name}, {member})"] = getattr(struct, member).offset
                ours[f"sizeof(((struct {name} *) 0)->{member})"] = getattr(struct, member).size
    assert ours == evaluated_in_c(list(ours), tmp_path)


def test_every_constant_has_the_compilers_value(c_text, tmp_path):
    names = set(re.findall(r"\b(?:LLAMA|MTMD)_[A-Z0-9_]+\b", c_text))
    names |= set(re.findall(r"#define (LLAMA_\w+) +[-\w]", HEADERS[0].read_text(encoding="utf-8"))) - {"LLAMA_API"}
    names |= {name for name in EXPORTED if name.startswith("GGML_")}
    names -= {"GGML_TYPE_COUNT", "LLAMA_SESSION_VERSION", "LLAMA_STATE_SEQ_VERSION"}  # the reference's values
    assert len(names) > 200
    assert {name: EXPORTED[name] for name in names} == evaluated_in_c(sorted(names), tmp_path)


def test_every_function_is_bound_to_its_symbol(c_text):
    declared = set(re.findall(r"\b((?:llama|mtmd)_\w+)\s*\((?!\s*\*)", c_text))
    assert len(declared) > 350
    bound = {name.removesuffix("_wrapper") for name, value in EXPORTED.items() if isinstance(value, ctypes._CFuncPtr)}
    assert bound == declared


DESCRIBE_TYPES = """
    import ctypes, json
    from llama_cpp import llama_cpp, mtmd_cpp

    def spell(kind):
        if kind is None:
            return "void"
        if issubclass(kind, ctypes._CFuncPtr):
            return [spell(part) for part in (kind._restype_, *kind._argtypes_)]
        return ["pointer", spell(kind._type_)] if issubclass(kind, ctypes._Pointer) else kind.__name__

    found = {}
    for name, value in {**vars(llama_cpp), **vars(mtmd_cpp)}.items():
        if isinstance(value, ctypes._CFuncPtr):
            found[name] = [spell(part) for part in (value.restype, *value.argtypes)]
        elif isinstance(value, type) and name.startswith(("llama_", "mtmd_", "ggml_", "gguf_")):
            found[name] = spell(value)
            found.update({f"{name}.{field}": spell(kind) for field, kind in getattr(value, "_fields_", ())})
    print(json.dumps(found))
"""


def test_types_are_the_references_or_accept_more():
    def widened(kind):
        return json.dumps(kind).replace('["pointer", "c_char"]', '"c_char_p"')

    ours, theirs = (json.loads(run(DESCRIBE_TYPES).stdout) for run in (run_python, run_reference))
    assert len(theirs) > 500
    different = {name for name, kind in theirs.items() if widened(ours[name]) != widened(kind)}
    # The reference declares an adapter as a pointer to a pointer. Here it is an int, like other opaque pointers.
    assert {name for name in different if "adapter" not in name} == set()
