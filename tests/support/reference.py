"""The reference: the release of llama-cpp-python that llama.cpp is pinned to, running on our native libraries."""

import functools
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

from llama_cpp._library import backends, library_folder, load
from tests.support.process import ROOT
from tests.support.venvs import cached_venv, pip_install, run_isolated, set_up_at_start


@functools.cache
def python():
    """Its interpreter. Start it with -I or outside the checkout, or it imports our package instead."""
    pin = json.loads((ROOT / "vendor" / "pin.json").read_text())
    requirement = f"{pin['package']}=={pin['version']} --hash=sha256:{pin['sha256']}"
    dependencies = [f"{name}=={version(name)}" for name in ("numpy", "jinja2", "typing-extensions")] + ["diskcache"]
    libraries = dict.fromkeys(["LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"], str(library_folder()))
    libraries["LLAMA_CPP_STOCK_KERNELS"] = "1"  # without our kernels, they are the reference's own

    def fill(interpreter):
        pip_install(interpreter, *dependencies)
        with tempfile.TemporaryDirectory() as scratch:
            pin_file = Path(scratch, "pin.txt")
            pin_file.write_text(requirement)
            # Without --no-cache-dir, pip would hand this wheel without libraries to later installs.
            options = ["--no-deps", "--no-cache-dir", "--no-binary", pin["package"], "-r", str(pin_file)]
            # Only its Python files. Not -C, which some versions of pip withhold from a requirements file.
            pip_install(interpreter, *options, env={"SKBUILD_WHEEL_CMAKE": "false"})
        set_up_at_start(interpreter, libraries)

    interpreter = cached_venv("reference", (requirement, dependencies, libraries), fill)
    if os.name == "nt":
        _start_cpu_backend_in(Path(interpreter).parents[1] / "Lib" / "site-packages")
    return interpreter


def _start_cpu_backend_in(site):
    """The reference expects a linked one, but the Windows wheel has loadable variants."""
    steps = ["import ctypes", "ctypes.cdll.msvcrt._putenv(b'LLAMA_CPP_STOCK_KERNELS=1')"]
    for variant in backends().cpu_files(library_folder())[:1]:
        steps += [
            f"start = ctypes.CDLL({str(variant)!a}).ggml_backend_init",
            "start.restype = ctypes.c_void_p",
            f"ctypes.CDLL({load('ggml')._name!a}).ggml_backend_register(ctypes.c_void_p(start()))",
        ]
    (site / "backend.pth").write_text("; ".join(steps), encoding="ascii")


def run_reference(code, *args, timeout=120, env=None):
    """Run `code` with `args` as `sys.argv[1:]`, and fail on a non-zero exit. It cannot import `tests`."""
    return run_isolated(python(), code, *args, timeout=timeout, env=env)
