"""The reference: the release of llama-cpp-python that llama.cpp is pinned to, running on our native libraries."""

import functools
import json
import tempfile
from importlib.metadata import version
from pathlib import Path

from llama_cpp._library import library_folder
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

    return cached_venv("reference", (requirement, dependencies, libraries), fill)


def run_reference(code, *args, timeout=120, env=None):
    """Run `code` with `args` as `sys.argv[1:]`, and fail on a non-zero exit. It cannot import `tests`."""
    return run_isolated(python(), code, *args, timeout=timeout, env=env)
