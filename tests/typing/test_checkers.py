"""mypy and pyright accept what the manual shows, and report each line that is marked as wrong.

They see the package as an installed one, since only then do they enforce what it exports.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import llama_cpp
from llama_cpp import Llama
from tests.support import manual
from tests.support.process import ROOT

MARK = "# wrong"
# They are large, and none of their types is in a signature of ours.
MYPY_CONFIG = """
[mypy]
[mypy-transformers.*,torch.*,huggingface_hub.*,openai.*,ray.*]
follow_imports = skip
ignore_missing_imports = True
"""


def every_export():
    values = {name: getattr(llama_cpp, name) for name in llama_cpp.__all__}
    ours = [name for name, value in values.items() if getattr(value, "__module__", "").startswith("llama_cpp")]
    assert {"Llama", "LlamaGrammar", "ContextLengthError", "AsyncLlama", "limits"} <= set(ours)
    return "".join(f"from llama_cpp import {name}\n" for name in ours)


def every_member_on_async_llama():
    """Assigning a member to None is an error unless its type is unknown."""
    lines = [
        "from collections.abc import Awaitable, Callable",
        "from llama_cpp import AsyncLlama",
        'a = AsyncLlama("")',
    ]
    for name, member in inspect.getmembers(Llama):
        if not name.startswith("_"):
            kind = "Callable[..., Awaitable[object]]" if callable(member) else "object"
            lines += [f"{name}: {kind} = a.{name}", f"typed_{name}: None = a.{name}  {MARK}"]
    return "\n".join(lines)


def programs():
    pages = {"README.md": manual.program_of(ROOT / "README.md")}
    pages |= {f"docs/{name}": program for name, program in manual.PROGRAMS.items()}
    files = [*ROOT.glob("examples/*.py"), *ROOT.glob("tests/typing/programs/*.py")]
    return {
        **{name: f'{manual.PATH_NAMES.replace(",", " =")} = ""{program}' for name, program in pages.items()},
        **{file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in sorted(files)},
        "every export": every_export(),
        "every member on AsyncLlama": every_member_on_async_llama(),
    }


PROGRAMS = programs()


def module_of(name):
    return re.sub(r"\W", "_", name)


def mypy_errors(output):
    for error in map(json.loads, filter(None, output.splitlines())):
        if error["severity"] == "error":
            yield error["file"], error["line"], error["message"]


def pyright_errors(output):
    for error in json.loads(output)["generalDiagnostics"]:
        if error["severity"] == "error":
            yield error["file"], error["range"]["start"]["line"] + 1, error["message"]


CHECKERS = {
    "mypy": (["--strict", "--output=json", "--cache-dir", os.devnull], mypy_errors),
    # Without --outputjson, pyright's launcher asks the network for a newer version.
    "pyright": (["--outputjson", "--pythonpath", sys.executable], pyright_errors),
}


@pytest.fixture(scope="module", params=CHECKERS)
def errors(request, tmp_path_factory):
    """One checker's messages, by module and line."""
    installed, project = tmp_path_factory.mktemp("installed"), tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "llama_cpp", installed / "llama_cpp", ignore=shutil.ignore_patterns("__pycache__", "lib"))
    (project / "mypy.ini").write_text(MYPY_CONFIG, encoding="utf-8")
    for name, program in PROGRAMS.items():
        (project / f"{module_of(name)}.py").write_text(program, encoding="utf-8")

    options, read = CHECKERS[request.param]
    result = subprocess.run(
        [sys.executable, "-m", request.param, *options, "."],
        cwd=project,
        env={**os.environ, "PYTHONPATH": str(installed)},
        capture_output=True,
        encoding="utf-8",
    )
    assert (result.returncode, bool(result.stdout)) == (1, True), result.stdout + result.stderr
    found = defaultdict(dict)
    for file, line, message in read(result.stdout):
        found[Path(file).stem].setdefault(line, message)
    assert set(found) <= set(map(module_of, PROGRAMS))
    return found


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_marked_lines_and_no_others_are_reported(errors, name):
    reported, faults = errors[module_of(name)], []
    for number, line in enumerate(PROGRAMS[name].splitlines(), 1):
        if (number in reported) != (MARK in line):
            verdict = reported.get(number, "This was accepted.").splitlines()[0]
            faults.append(f"{name}:{number}: {line.strip()}\n    {verdict}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
