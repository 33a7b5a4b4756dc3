"""What the native layer does in a way of its own on Windows."""

import sys

import pytest

from llama_cpp._library import library_folder
from tests.support import models
from tests.support.process import run_python

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def test_default_threads_follow_the_affinity_mask():
    code = """
        import sys, psutil, llama_cpp

        def default_threads():
            with llama_cpp.Llama(sys.argv[1], verbose=False) as llm:
                return llm.n_threads

        if len(psutil.Process().cpu_affinity()) == psutil.cpu_count():
            assert default_threads() == psutil.cpu_count(logical=False)
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:1])
        print(default_threads())
    """
    assert run_python(code, models.tiny()).stdout.split() == ["1"]


def test_no_library_has_a_thread_local_with_a_destructor():
    """MinGW runs it on freed memory, which now and then damages the heap or hangs the process's exit."""
    libraries = [file for file in library_folder().glob("*.dll") if not file.name.startswith("libstdc++")]
    assert libraries
    assert [file.name for file in libraries if b"__cxa_thread_atexit" in file.read_bytes()] == []


def test_llama_cpp_sees_variables_that_the_program_sets():
    code = """
        import ctypes, os, sys
        ctypes.CDLL("msvcrt")  # as many of the system's DLLs do
        os.environ["LLAMA_CPP_STOCK_KERNELS"] = "1"
        import llama_cpp
        from llama_cpp._native import kernels

        print(kernels.describe())
        os.environ["LLAMA_GRAPH_REUSE_DISABLE"] = "1"
        llama_cpp.Llama(sys.argv[1], n_threads=1, verbose=True).close()
    """
    result = run_python(code, models.tiny())
    assert result.stdout.strip() == "none (LLAMA_CPP_STOCK_KERNELS is set)"
    assert "graph reuse disabled" in result.stderr
