"""The trial child: what its silence proves, and what it is given to start with."""

import shutil
import sys

import pytest

from llama_cpp import _dependencies, _library
from tests.support import models
from tests.support.process import run_python

LOAD = """
    import sys, llama_cpp
    from llama_cpp._native import preflight
    preflight._PROGRAM, preflight._TIMEOUT_SECONDS = sys.argv[2], int(sys.argv[3])
    try:
        llama_cpp.Llama(sys.argv[1], n_threads=1, verbosity="warn")
        print("loaded")
    except llama_cpp.ModelLoadError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="runs a shell script")
@pytest.mark.parametrize(
    ("script", "outcome"),
    [("exec sleep 60", "loaded"), ("echo a banner; exit 127", "loaded"), ("echo started; exec sleep 60", "hangs on")],
)
def test_only_a_child_that_started_says_anything_of_the_file(tmp_path, script, outcome):
    (child := tmp_path / "child").write_text(f"#!/bin/sh\n{script}\n")
    child.chmod(0o755)
    result = run_python(LOAD, models.tiny(), child, 2)
    assert outcome in result.stdout
    assert ("without a trial" in result.stderr) == (outcome == "loaded")


@pytest.mark.skipif(sys.platform != "win32", reason="about Windows' search for DLLs")
def test_the_child_finds_the_dlls_that_its_parent_found(tmp_path):
    folder = _library.library_folder()
    program = tmp_path / "宿題" / "llama-preflight.exe"
    program.parent.mkdir()
    for file in (folder / program.name, *_library.backends().cpu_files(folder)[:1]):
        shutil.copy(file, program.parent)
    assert any((folder / name).is_file() for name in _dependencies.imported_dlls(program))
    result = run_python(LOAD, models.tiny(), program, 60)
    assert (result.stdout, "without a trial" in result.stderr) == ("loaded\n", False)
