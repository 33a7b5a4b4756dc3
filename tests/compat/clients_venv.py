"""A venv with the client libraries, whose pins conflict with those of our other test dependencies."""

import functools
import sys
import tempfile
from pathlib import Path

import tomllib

import llama_cpp
from llama_cpp._library import library_folder
from tests.support.process import ROOT
from tests.support.venvs import cached_venv, checked, set_up_at_start


@functools.cache
def python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["clients"]
    package_parent, libraries = str(Path(llama_cpp.__file__).parents[1]), str(library_folder())

    def fill(interpreter):
        with tempfile.TemporaryDirectory() as scratch:
            # Clients that require llama-cpp-python get ours instead.
            excluded = Path(scratch, "excluded.txt")
            excluded.write_text("llama-cpp-python\ntorch\n")
            options = ["--quiet", "--no-config", "--system-certs", "--python", interpreter, "--excludes", str(excluded)]
            checked([sys.executable, "-m", "uv", "pip", "install", *options, *requirements], timeout=None, env=None)
        set_up_at_start(interpreter, {"LLAMA_CPP_LIB_PATH": libraries}, package_parent)

    return cached_venv("clients", (requirements, package_parent, libraries), fill)
