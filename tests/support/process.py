"""Run code in a fresh interpreter, so that a crash fails one test and not the suite."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
# For comparisons with ggml, or with llama-cpp-python, whose numbers our kernels give only to rounding.
STOCK_KERNELS = {"LLAMA_CPP_STOCK_KERNELS": "1"}


def python_command(code, *args):
    return [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code), *map(str, args)]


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
    )
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
