"""The programs that a worker has to live with: terminals, scripts without a guard, embedded Pythons, the server."""

import itertools
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

from tests.isolation.support import KILL, KILLED, has_ended, posix_only, workers
from tests.media.samples import encoded, noise, part, user
from tests.safety.support import forked, in_child, same
from tests.server.conftest import ENDLESS, answered, error_of
from tests.support import models
from tests.support.llamas import complete, letters, load, say
from tests.support.process import ROOT, python_command, run_python
from tests.support.server import QUIET, serving, until

PROMPT = letters(60, 0)
BUSY = """
    import sys
    from tests.support.llamas import load, say

    llm = load(sys.argv[1], isolated=True, n_ctx=8192)
    pid, usual = llm.worker_pid, say(llm, "Hi", 2)
    try:
        say(llm, "one two " * 4000, on_progress=lambda *_: print(pid, flush=True))
    except KeyboardInterrupt:
        print("interrupted", llm.worker_pid == pid, say(llm, "Hi", 2) == usual)
"""


def start_busy():
    command = python_command(BUSY, models.smollm())
    caller = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True)
    return caller, psutil.Process(int(caller.stdout.readline()))


def test_a_worker_that_is_computing_ends_with_its_killed_parent():
    caller, worker = start_busy()
    with caller:
        caller.kill()
    until(lambda: has_ended(worker))


@posix_only
def test_ctrl_c_in_a_terminal_stops_the_call_and_spares_the_worker():
    caller, worker = start_busy()
    os.killpg(caller.pid, signal.SIGINT)
    assert caller.communicate(timeout=120)[0].splitlines()[-1] == "interrupted True True"
    assert has_ended(worker)


@posix_only
def test_a_daemon_without_standard_streams_that_raises_its_limit_of_files_late():
    code = """
        import os, resource, sys
        from tests.support.llamas import complete, load

        os.closerange(0, 3)
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, usual[1]))
        with load(sys.argv[1], isolated=True) as llm:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            streams = [complete(llm, "a", stream=True) for _ in range(24)]
            assert len(list(map(next, streams))) == 24
    """
    run_python(code, models.tiny())


def test_ctrl_c_while_the_worker_is_being_looked_at_does_not_hide_its_end():
    def interrupt_after_calls(n_calls):
        def count(frame, event, _):
            if event == "c_return" and not next(countdown):
                raise KeyboardInterrupt

        countdown = itertools.count(n_calls, -1)
        return count

    with load(isolated=True) as llm:
        pid = llm.worker_pid
        for n_calls in range(8):
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt_after_calls(n_calls))
                assert llm.worker_pid == pid
                sys.setprofile(None)
        os.kill(pid, KILL)
        until(lambda: llm.worker_pid is None, 10)


def test_a_script_needs_no_guard_and_the_working_directory_shadows_no_module(tmp_path):
    source = f"""
        from llama_cpp import Llama
        llm = Llama({models.tiny()!r}, isolated=True, verbose=False)
        print("ran", llm("Hi", max_tokens=2)["usage"]["completion_tokens"])
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(source), encoding="utf-8")
    (folder := tmp_path / "data").mkdir()
    (folder / "pickle.py").write_text("raise SystemExit(3)")
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("ran 2\n", "")


def test_a_host_that_embeds_python_is_not_started_again():
    code = """
        import os, signal, sys
        from tests.support.llamas import load, say

        sys.executable, sys.stdout, sys.stderr = "/bin/false", None, None
        del sys.modules["__main__"]
        if os.name == "posix":
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with load(isolated=True) as apart, load() as here:
            os.write(1, b"%d" % (say(apart, "Hi") == say(here, "Hi")))
    """
    assert run_python(code).stdout == "1"


@pytest.mark.parametrize("isolated", [False, True])
def test_an_exit_is_quiet_where_the_modules_are_emptied_before_the_model_goes(isolated):
    code = f"""
        import sys
        from tests.support.llamas import load

        closed, left_open = load(isolated={isolated}), load(isolated={isolated})
        closed.close()
        sys.kept = sys.modules.copy()  # a frozen program's modules outlive their table too
    """
    assert run_python(code).stderr == ""


@posix_only
@in_child
def test_a_forked_child_gets_a_worker_of_its_own_and_leaves_its_parents_alone():
    with load(isolated=True) as llm:
        usual, pid, stream = say(llm, PROMPT), llm.worker_pid, complete(llm, PROMPT, stream=True)
        next(stream)

        def child():
            same((say(llm, PROMPT), llm.worker_pid == pid), (usual, False))
            stream.close()
            llm.close()

        same(forked(child), 0)
        same((list(stream)[-1]["choices"][0]["finish_reason"], llm.worker_pid), ("length", pid))


def test_the_server_survives_its_worker_and_keeps_its_media_policy(tmp_path):
    (root := tmp_path / "root").mkdir()
    for folder in (root, tmp_path):
        (folder / "a.png").write_bytes(encoded(noise(0)))
    model, mmproj = models.tiny_vision()
    with serving("--isolated", model=model, mmproj_path=mmproj, media_root=root, **QUIET) as server:

        def look(path):
            return server.post("/v1/chat/completions", messages=user(part(str(path))), max_tokens=4, temperature=0)

        usual = answered(look(root / "a.png"))["choices"]
        assert "outside the media root" in error_of(look(tmp_path / "a.png"))["message"]
        (worker,) = workers(server.process.pid)
        with server.send("/v1/completions", **ENDLESS) as connection:
            server.wait_for(running=1)
            spent = worker.cpu_times().user
            until(lambda: worker.cpu_times().user > spent + 0.05)
            os.kill(worker.pid, KILL)
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 503")
        assert b"worker_died" in reply
        assert answered(look(root / "a.png"))["choices"] == usual
        assert KILLED in server.log
