"""What would end a process ends only the worker. These run in the tests' own process, which is the point."""

import ctypes
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from llama_cpp import AdapterLoadError, ModelLoadError, WorkerError
from llama_cpp._library import library_folder
from llama_cpp._native.handle import call_native
from llama_cpp.server._failures import as_failure
from tests.distributed.test_rpc import needs_rpc
from tests.isolation.support import ABORTED, KILL, KILLED, in_the_worker, kill, posix_only
from tests.media import chatting
from tests.media.samples import part, user
from tests.memory.test_many_pictures import photo
from tests.safety.support import about_pictures
from tests.support import models, tiny_projectors
from tests.support.llamas import complete, letters, load, say
from tests.support.ports import free_port, wait_for_port

PROMPT = letters(60, 0)


def read_from_nowhere(_):
    call_native(ctypes.string_at, (8,))


def test_all_calls_in_flight_learn_the_signal_and_the_next_has_the_same_adapters():
    with load(isolated=True, n_parallel=2) as llm, ThreadPoolExecutor(2) as pool:
        llm.load_lora("style", models.tiny_lora(), 1)
        usual, pid = say(llm, PROMPT), llm.worker_pid
        streams = [complete(llm, prompt, 200, stream=True) for prompt in ("a", "b")]
        list(map(next, streams))
        kill(llm)
        for error in [pool.submit(list, stream).exception(60) for stream in streams]:
            assert (type(error), error.signal) == (WorkerError, None if psutil.WINDOWS else KILL)
            assert KILLED in str(error)
        assert not psutil.pid_exists(pid)
        assert say(llm, PROMPT) == usual != say(llm, PROMPT, lora=[])


def test_an_adapter_that_has_changed_is_refused_and_can_be_given_up(tmp_path):
    with load(isolated=True, lora_path=(path := shutil.copy(models.tiny_lora(), tmp_path))) as llm:
        bare = say(llm, PROMPT, lora=[])
        kill(llm)
        shutil.copy(models.tiny_lora(1), path)
        with pytest.raises(AdapterLoadError, match="has changed"):
            say(llm, PROMPT)
        llm.unload_lora("default")
        assert say(llm, PROMPT) == bare


@posix_only
def test_an_abort_in_the_middle_of_a_prompt():
    with load(isolated=True, n_batch=8) as llm:
        usual, pid = say(llm, "a"), llm.worker_pid
        with pytest.raises(WorkerError, match="SIGABRT"):
            say(llm, PROMPT, on_progress=lambda done, _: done > 8 and os.kill(pid, signal.SIGABRT))
        assert say(llm, "a") == usual


def test_a_bad_pointer_ends_the_worker_though_ctypes_on_windows_would_go_on():
    cause = r"0xC0000005 \(STATUS_ACCESS_VIOLATION\)" if psutil.WINDOWS else "SIGSEGV"
    with chatting.load(isolated=True) as llm:
        usual, pid = say(llm, "a"), llm.worker_pid
        with pytest.raises(WorkerError, match=cause):
            in_the_worker(llm, read_from_nowhere)
        assert (say(llm, "a"), psutil.pid_exists(pid)) == (usual, False)


def test_a_death_between_calls_is_told_only_to_a_call_that_builds_on_what_was_lost():
    with load(isolated=True) as llm:
        usual = say(llm, PROMPT)
        kill(llm)
        assert say(llm, PROMPT) == usual
        for goes_on in (lambda: llm.eval([70]), llm.save_state, lambda: next(llm.generate([70], reset=False))):
            llm.eval([71, 72])
            kill(llm)
            with pytest.raises(WorkerError, match="evaluated is lost"):
                goes_on()
            assert llm.n_tokens == 0


@posix_only
def test_a_mapped_file_that_is_cut_short(tmp_path):
    with load(path := shutil.copy(models.tiny(), tmp_path), isolated=True) as llm:
        usual = say(llm, PROMPT)
        os.truncate(path, 4096)
        with pytest.raises(WorkerError, match="SIGBUS"):
            say(llm, PROMPT)
        with pytest.raises(ModelLoadError):
            say(llm, PROMPT)
        shutil.copy(models.tiny_hybrid(), path)
        with pytest.raises(ModelLoadError, match="has changed"):
            say(llm, PROMPT)
        shutil.copy(models.tiny(), path)
        assert say(llm, PROMPT) == usual


@needs_rpc
def test_a_lost_rpc_worker():
    port = free_port()
    command = [shutil.which("ggml-rpc-server", path=library_folder()), "--port", str(port), "--device", "CPU"]

    def start():
        wait_for_port(port, server := subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        return server

    server = start()
    try:
        with load(isolated=True, rpc_servers=f"127.0.0.1:{port}", n_gpu_layers=-1) as llm:
            usual = say(llm, PROMPT)
            server.kill()
            server.wait()
            with pytest.raises(WorkerError, match="RPC"):
                say(llm, PROMPT)
            server = start()
            assert say(llm, PROMPT) == usual
    finally:
        server.kill()
        server.wait()


@pytest.mark.skipif(not psutil.LINUX, reason="sets another process's limit")
def test_under_a_memory_cap_a_call_answers_or_raises_and_the_next_answers():
    messages, outcomes = user(part(photo(0, (1024, 1024)))), set()
    with chatting.load(isolated=True, n_threads_batch=4) as llm:
        usual = chatting.chat(llm, messages)["choices"]
        for room in (0, 1, 4, 9, 16, 32, 2048):
            worker = psutil.Process(llm.worker_pid)
            free = worker.rlimit(psutil.RLIMIT_AS)
            worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + room * 2**20, free[1]))
            try:
                outcomes.add(chatting.chat(llm, messages)["choices"] == usual)
            except (WorkerError, MemoryError):
                outcomes.add("raised")
            if llm.worker_pid == worker.pid:
                worker.rlimit(psutil.RLIMIT_AS, free)
            assert chatting.chat(llm, messages)["choices"] == usual
    assert outcomes == {True, "raised"}


def test_a_projector_that_contradicts_its_tensors_kills_five_workers_and_no_more(tmp_path):
    tiny_projectors.write_variable_non_causal(path := tmp_path / "mmproj.gguf", 0, n_positions=2)
    with chatting.load(models.tiny_variable_non_causal()._replace(mmproj=path), isolated=True) as llm:
        usual = say(llm, PROMPT)
        for _ in range(5):
            with pytest.raises(WorkerError, match=ABORTED) as caught:
                chatting.chat(llm, about_pictures(0))
            assert "GGML_ASSERT" in caught.value.log
            assert caught.value.log in str(caught.value)
        with pytest.raises(WorkerError, match="5 workers died in a row") as caught:
            say(llm, PROMPT)
        assert as_failure(caught.value).code == "worker_keeps_dying"
        assert llm.worker_pid is None
        llm.wake()
        assert say(llm, PROMPT) == usual
