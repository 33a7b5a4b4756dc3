"""Compiles this folder's small C++ libraries, once for each version of their source."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

from tests.support.process import ROOT

GGML = ROOT / "vendor" / "llama.cpp" / "ggml"


@functools.cache
def compiled(name, *flags):
    source = Path(__file__).with_name(f"{name}.cpp")
    inputs = source.read_bytes() + (ROOT / "vendor" / "pin.json").read_bytes() + repr(flags).encode()
    library = ROOT / "build" / "test-libraries" / f"{name}-{hashlib.sha256(inputs).hexdigest()[:8]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            compiler, staged = os.environ.get("CXX", "c++"), library.with_suffix(".new")
            subprocess.run([compiler, "-std=c++17", "-shared", "-fPIC", source, *flags, "-o", staged], check=True)
            staged.rename(library)
    return str(library)
