"""Run code in a fresh interpreter, so that a crash fails one test and not the suite."""

import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from tests.support.ctrl_c import INTERRUPTIBLE

ROOT = Path(__file__).parents[2]
# For comparisons with ggml, or with llama-cpp-python, whose numbers our kernels give only to rounding.
STOCK_KERNELS = {"LLAMA_CPP_STOCK_KERNELS": "1"}


def python_command(code, *args):
    return [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code), *map(str, args)]


def end(child):
    """Kill it and wait. On Windows a venv's Python is a launcher, whose interpreter would keep its files a moment."""
    if sys.platform == "win32" and child.poll() is None:
        import psutil

        with suppress(psutil.NoSuchProcess):
            for interpreter in psutil.Process(child.pid).children():
                interpreter.kill()
                interpreter.wait()
    child.kill()
    child.wait()


def run_function(function, *args, **options):
    """Call a module's function in a fresh interpreter, with `args` as strings, and return what it prints."""
    code = f"import sys; from {function.__module__} import {function.__name__} as run; run(*sys.argv[1:])"
    return run_python(code, *args, **options).stdout


def run_python(code, *args, timeout=60, env=None):
    """Run `code` with `args` as `sys.argv[1:]` and `env` added to the environment. It may import `tests.support`."""
    result = subprocess.run(
        python_command(code, *args),
        cwd=ROOT,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="backslashreplace",
        timeout=timeout,
        **INTERRUPTIBLE,
    )
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
