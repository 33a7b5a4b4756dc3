"""Consoles, launchers, handles and the embeddable Python of Windows."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.isolation.support import has_ended, in_the_worker, kill, n_open_files, windows_only
from tests.support import models
from tests.support.llamas import complete, load, say
from tests.support.process import ROOT, python_command
from tests.support.server import until

pytestmark = windows_only


def in_a_console_of_its_own(code, *args):
    command = python_command(code, *args)
    options = {"creationflags": subprocess.CREATE_NO_WINDOW, "stdin": subprocess.DEVNULL, "errors": "replace"}
    result = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("handler", ["raises", "returns"])
def test_ctrl_c_reaches_a_caller_that_waits_and_not_its_worker(handler):
    code = """
        import ctypes, os, signal, sys, threading, time, psutil
        from tests.support.llamas import load, say

        def note(*_):
            heard.set()
            if sys.argv[1] == "raises":
                raise KeyboardInterrupt

        def press():
            time.sleep(0.3)
            os.kill(0, signal.CTRL_C_EVENT)
            print(heard.wait(30))
            worker.resume()

        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # ignoring Ctrl-C is inherited
        signal.signal(signal.SIGINT, note)
        with load(isolated=True) as llm:
            worker, usual, heard = psutil.Process(llm.worker_pid), say(llm, "Hi"), threading.Event()
            ctypes.windll.kernel32.GetConsoleProcessList(sharing := (ctypes.c_uint32 * 16)(), 16)
            print(os.getpid() in sharing, worker.pid in sharing)
            worker.suspend()  # so the call cannot end before the key is noticed
            (presser := threading.Thread(target=press)).start()
            try:
                outcome = say(llm, "Hi") == usual
            except KeyboardInterrupt:
                outcome = "interrupted"
            presser.join()
            print(outcome, llm.worker_pid == worker.pid, say(llm, "Hi") == usual)
    """
    outcome = "interrupted" if handler == "raises" else "True"
    assert in_a_console_of_its_own(code, handler) == ["True", "False", "True", outcome, "True", "True"]


def test_a_worker_that_hangs_ends_with_its_killed_parent():
    code = """
        import os, time
        from tests.support.llamas import load

        llm = load(isolated=True)
        print(os.getpid(), llm.worker_pid, flush=True)
        time.sleep(300)
    """
    with subprocess.Popen(python_command(code), cwd=ROOT, stdout=subprocess.PIPE) as started:
        caller, worker = (psutil.Process(int(pid)) for pid in started.stdout.readline().split())
        worker.suspend()
        caller.kill()
    try:
        until(lambda: has_ended(worker), 20)
    finally:
        if not has_ended(worker):
            worker.kill()


def test_no_handle_stays_of_a_worker_that_is_closed_or_killed():
    counts, kept = [], []
    for _ in range(3):
        with load(isolated=True) as llm:
            kept.append(llm)
            next(stream := complete(llm, "a", stream=True))
            kill(llm)
            stream.close()
            say(llm, "a")
        counts.append(n_open_files())
    assert counts[1] == counts[2] > 0


def test_a_pipe_takes_no_second_client_or_server(monkeypatch):
    import _winapi

    from llama_cpp._worker.pipes import pipe

    known = os.urandom(16)
    monkeypatch.setattr(os, "urandom", lambda _: known)
    name, ends = rf"\\.\pipe\llama-cpp-{known.hex()}", pipe()
    with pytest.raises(OSError, match="WinError 231"):  # all instances are busy
        _winapi.CreateFile(name, _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    with pytest.raises(OSError, match=r"WinError (5|231)"):
        _winapi.CreateNamedPipe(name, _winapi.PIPE_ACCESS_DUPLEX, 0, 255, 0, 0, 0, 0)
    for end in ends:
        end.Close()


def report_from_the_worker(_):
    kernel = ctypes.windll.kernel32
    window = kernel.GetConsoleWindow()
    return os.getpid(), kernel.GetErrorMode() & 3, bool(window and ctypes.windll.user32.IsWindowVisible(window))


def test_the_pid_is_the_interpreters_which_shows_no_window_and_no_dialog():
    with load(models.tiny_vision().model, isolated=True) as llm:
        assert in_the_worker(llm, report_from_the_worker) == (llm.worker_pid, 3, False)


@pytest.mark.parametrize("name", ["python.exe", "pythonw.exe"])
def test_an_embeddable_python_whose_pth_file_sets_the_path(tmp_path, name):
    """As in ComfyUI's portable build. It ignores PYTHONPATH, and knows our package only from `sys.path.insert`."""
    (home := tmp_path / "José 日本" / "python_embeded").mkdir(parents=True)
    base = Path(sys.base_prefix)
    for file in (base / name, *base.glob("python3*.dll"), *base.glob("vcruntime*.dll"), *base.glob("zlib*.dll")):
        shutil.copy(file, home)
    for file in (base / "Library" / "bin").glob("ffi*.dll"):  # where conda keeps what ctypes needs
        shutil.copy(file, home)
    lines = [base / "Lib", base / "DLLs", "."]
    (home / "python{}{}._pth".format(*sys.version_info)).write_text("\n".join(map(str, lines)), encoding="utf-8")
    model = shutil.copy(models.tiny(), home)
    code = f"""
import sys
assert sys.flags.isolated
sys.path += {[str(ROOT), *sys.path]!a}
from llama_cpp import Llama
with Llama(sys.argv[1], isolated=True, verbose=False) as llm:
    print(llm("Hi", max_tokens=2)["usage"]["completion_tokens"])
"""
    path = os.pathsep.join([str(base / "Library" / "bin"), os.environ["PATH"]])
    options = {"env": os.environ | {"PATH": path}, "stdin": subprocess.DEVNULL, "errors": "replace", "timeout": 300}
    result = subprocess.run([home / name, "-s", "-c", code, model], capture_output=True, **options)
    assert (result.stdout, result.stderr) == ("2\n", "")
