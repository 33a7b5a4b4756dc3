"""Lets llama.cpp see its variables of `os.environ`. MinGW's C runtime keeps a copy from the start of the process."""

import ctypes
import os
import sys

_shared: set[str] = set()


def share_environment() -> None:
    if sys.platform == "win32":
        runtime = ctypes.CDLL("msvcrt")
        runtime.getenv.restype = ctypes.c_char_p
        _shared.update(name for name in os.environ if name.startswith(("GGML_", "LLAMA_", "MTMD_")))
        for name in _shared.copy():
            value = os.environ.get(name, "")
            if value.encode("mbcs", "replace") != (runtime.getenv(name.encode("mbcs", "replace")) or b""):
                runtime._wputenv(f"{name}={value}")
