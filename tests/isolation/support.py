"""Finding and ending workers, on each system."""

import ctypes
import os
import signal
from contextlib import closing, suppress

import psutil
import pytest

from tests.support import models
from tests.support.server import until

posix_only = pytest.mark.skipif(psutil.WINDOWS, reason="is about forks, signals, limits or maps that Windows lacks")
windows_only = pytest.mark.skipif(not psutil.WINDOWS, reason="is about Windows")
# On Windows `os.kill` ends a process with this number as its status.
KILL = signal.SIGTERM if psutil.WINDOWS else signal.SIGKILL
KILLED = "exited with status 15" if psutil.WINDOWS else "SIGKILL"
ABORTED = r"abort\(\)" if psutil.WINDOWS else "SIGABRT"


def kill(llm):
    os.kill(llm.worker_pid, KILL)
    until(lambda: llm.worker_pid is None)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()  # an orphan is not ours to reap
    except psutil.NoSuchProcess:
        return True


def workers(parent=None):
    """Their interpreters, without the launchers of a venv on Windows."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * any(word.endswith("_child.py") for word in child.cmdline())
    return [child for child in found if child.pid not in {other.ppid() for other in found}]


def in_the_worker(llm, function):
    """`llm` is the tiny model with eyes, and `function` gets its projector."""
    settings = {"use_gpu": False, "n_threads": 1, "flash_attn_type": 0}
    with closing(llm._backend.load_projector(models.tiny_vision().mmproj, **settings)) as projector:
        return projector.perform(function)


def n_open_files():
    if not psutil.WINDOWS:
        return psutil.Process().num_fds()
    # Asked one by one, since Wine's count is always 0. Each lock of Python's has a semaphore, which is no file.
    count, info = 0, (ctypes.c_void_p * 128)()
    for handle in range(4, 2**12, 4):
        if ctypes.windll.ntdll.NtQueryObject(ctypes.c_void_p(handle), 2, info, ctypes.sizeof(info), None) == 0:
            count += ctypes.wstring_at(info[1]) in ("File", "Process", "Job", "Event")
    return count
