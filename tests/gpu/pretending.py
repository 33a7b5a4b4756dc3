"""Child processes whose only GPUs are those of pretend_gpu.cpp."""

import ctypes
import os
import sys

import pytest

from llama_cpp._library import library_folder
from tests.gpu.libraries import GGML, compiled

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="builds a ggml backend, with Linux's linker")


def with_gpus(devices):
    """The environment of such a process."""
    flags = f"-I{GGML / 'include'}", f"-I{GGML / 'src'}", f"-L{library_folder()}", "-lggml", "-lggml-base"
    no_real_ones = {"GGML_DISABLE_VULKAN": "1", "CUDA_VISIBLE_DEVICES": ""}
    return {"GGML_BACKEND_PATH": compiled("pretend_gpu", *flags), "PRETEND_GPUS": devices, **no_real_ones}


def backend():
    """Within such a process."""
    return ctypes.CDLL(os.environ["GGML_BACKEND_PATH"])
