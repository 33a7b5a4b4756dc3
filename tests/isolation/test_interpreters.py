"""Which Python runs the worker, the converter and the quantizer. `scripts/check-frozen` tries a real frozen program."""

import multiprocessing.spawn
import shutil
import sys

import psutil
import pytest
from gguf import GGUFReader, LlamaFileType

from llama_cpp import ModelLoadError, WorkerError
from llama_cpp._hub.convert import run_converter, run_quantizer
from tests.support import models
from tests.support.llamas import load, say
from tests.support.process import ROOT

# It takes no notice of its arguments, and would do again what started it.
HOST = """
import sys
with open({starts!r}, "a") as starts:
    print("started", file=starts)
    if starts.tell() > 30:
        sys.exit("It would have gone on for ever.")
sys.path.insert(0, {root!r})
import multiprocessing
from tests.support.llamas import load
multiprocessing.set_executable({program!r})
load(isolated=True)
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "José 日本" / "draft").mkdir(parents=True)
    shutil.copy(models.tiny(), folder / "model.gguf")
    return folder


def program_that_runs(code, path):
    path.with_suffix(".py").write_text(code, encoding="utf-8")
    if psutil.WINDOWS:
        path.write_text(f'@"{sys.executable}" "%~dpn0.py"', encoding="oem")
    else:
        path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{path.with_suffix(".py")}"')
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def host(tmp_path):
    path = tmp_path / "python-editor.bat"
    return program_that_runs(HOST.format(starts=str(tmp_path / "starts"), root=str(ROOT), program=str(path)), path)


@pytest.fixture
def set_executable():
    usual = multiprocessing.spawn.get_executable()
    yield multiprocessing.spawn.set_executable
    multiprocessing.spawn.set_executable(usual)


def test_an_embedded_python_takes_the_interpreter_of_its_prefix(host, folder, tmp_path, monkeypatch, set_executable):
    monkeypatch.setattr(sys, "executable", host)
    set_executable(host)  # as multiprocessing would have found it
    run_quantizer(folder, "tiny", "Q8_0")
    assert GGUFReader(folder / "model.gguf").fields["general.file_type"].contents() == LlamaFileType.MOSTLY_Q8_0
    with load(folder / "model.gguf", isolated=True) as apart, load(folder / "model.gguf") as here:
        assert say(apart, "Hi") == say(here, "Hi")
    assert not (tmp_path / "starts").exists()


@pytest.mark.parametrize(("frozen", "reason"), [(True, "is frozen without"), (False, "embeds Python")])
def test_where_there_is_no_python_nothing_starts(host, folder, tmp_path, monkeypatch, set_executable, frozen, reason):
    for name, value in {"executable": host, "frozen": frozen, "exec_prefix": "", "base_exec_prefix": ""}.items():
        monkeypatch.setattr(sys, name, str(tmp_path) if value == "" else value, raising=False)
    set_executable(host)
    with pytest.raises(WorkerError, match=f"{reason}.*set_executable"):
        load(isolated=True)
    with pytest.raises(ModelLoadError, match=f"quantizer cannot be started.*{reason}"):
        run_quantizer(folder, "tiny", "Q8_0")
    with pytest.raises(ModelLoadError, match=f"converter cannot be started.*{reason}"):
        run_converter(folder, folder, "tiny", model_type="auto", projector_type="f16")
    assert not (tmp_path / "starts").exists()


def test_a_program_that_is_named_as_the_python_runs_once_and_not_in_a_loop(host, tmp_path, set_executable):
    set_executable(host)
    with pytest.raises(WorkerError, match="was started as a Python, but ran a program"):
        load(isolated=True)
    assert (tmp_path / "starts").read_text() == "started\n"


def test_a_program_that_exits_with_0_has_not_quantized_anything(folder, tmp_path, set_executable):
    set_executable(program_that_runs("print('Already running')", tmp_path / "program.bat"))
    with pytest.raises(ModelLoadError, match=r"(?s)quantizer failed.*Already running"):
        run_quantizer(folder, "tiny", "Q8_0")


def test_the_converter_finds_the_packages_that_its_parent_does(folder, tmp_path, monkeypatch):
    (packages := tmp_path / "packagés").mkdir()
    (packages / "torch.py").write_text("raise SystemExit('the torch of José 日本')", encoding="utf-8")
    monkeypatch.syspath_prepend(packages)
    with pytest.raises(ModelLoadError, match="the torch of José 日本"):
        run_converter(folder, folder, "tiny", model_type="auto", projector_type="f16")
