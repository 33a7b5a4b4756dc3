"""Check that the installed llama_cpp is whole and that its native parts start. Needs no model."""

import argparse
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import llama_cpp

PACKAGE = Path(llama_cpp.__file__).resolve().parent
LIB = PACKAGE / "lib"
SHIPPED = (
    "py.typed",
    "lib/licenses/LICENSE-llama.cpp",
    "lib/converter/convert_hf_to_gguf.py",
    "lib/converter/conversion/__init__.py",
    "lib/converter/gguf-py/gguf/__init__.py",
)


def problems(portable, backends):
    if not PACKAGE.is_relative_to(Path(sys.prefix).resolve()):
        yield f"{PACKAGE} is not this environment's copy"
    yield from (f"{name} is missing" for name in SHIPPED if not (PACKAGE / name).is_file())

    files = metadata.files("llama_cpp_python")
    recorded = {Path(file.locate()).resolve() for file in files}
    present = {path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    yield from (f"{path} is left over from another install" for path in present - recorded)
    if not any(file.match("*.dist-info/licenses/LICENSE") for file in files):
        yield "the licence is missing"

    # auditwheel names its copies libNAME-HASH.so, and a versioned chain would be libNAME.so.N.
    libraries = [file.name for file in files if {".so", ".dylib", ".dll"} & set(file.suffixes)]
    for name in ("llama", "mtmd", "ggml-base", "llama-shim"):
        copies = [file for file in libraries if re.match(rf"(lib)?{name}(-[0-9a-f]{{8}})?\.", file)]
        if len(copies) != 1:
            yield f"there should be one {name} library, not {copies}"
    if portable and sum("ggml-cpu-" in name for name in libraries) < 2:
        yield "the CPU variants are missing"

    preflight = subprocess.run(
        [LIB / "llama-preflight", "model", *LIB.glob("*ggml-cpu*")], input="", capture_output=True, text=True
    )
    if "started" not in preflight.stdout:
        yield f"llama-preflight does not start: {preflight.stderr}"
    info = subprocess.run([sys.executable, "-I", "-m", "llama_cpp", "info"], capture_output=True, text=True)
    if not re.search(r"^device: +CPU", info.stdout, re.MULTILINE):
        yield f"no CPU backend was loaded: {info.stdout}{info.stderr}"
    # A build in which they do not compile only warns.
    if portable and " AVX2" in info.stdout and "kernels:  matmul, attention, gelu\n" not in info.stdout:
        yield f"our kernels are not in use: {info.stdout}"
    for kind in backends:
        # Where there is no GPU, the driver must be all that the backend lacks.
        excuse = "no (working )?driver|its driver has no GPU|it stays off beside a CUDA wheel"
        state = rf"^(device: +{kind}|(no GPU|not used): +{kind}: ({excuse}))"
        if not re.search(state, info.stdout, re.MULTILINE | re.IGNORECASE):
            yield f"the {kind} backend is missing or does not load: {info.stdout}{info.stderr}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--portable", action="store_true", help="expect several CPU variants")
    parser.add_argument("--backend", action="append", default=[], help="expect this GPU backend, such as vulkan")
    arguments = parser.parse_args()
    sys.exit("\n".join(problems(arguments.portable, arguments.backend)) or None)
