"""Finding and ending workers, on each system."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from tests.support import models
from tests.support.server import until

posix_only = pytest.mark.skipif(psutil.WINDOWS, reason="is about forks, signals, limits or maps that Windows lacks")
windows_only = pytest.mark.skipif(not psutil.WINDOWS, reason="is about Windows")
# On Windows `os.kill` ends a process with this number as its status.
KILL = 1 if psutil.WINDOWS else signal.SIGKILL
KILLED = "exited with status 1" if psutil.WINDOWS else "SIGKILL"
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
    found = [
        child
        for child in psutil.Process(parent).children(recursive=True)
        if child.name().startswith("python") and any(word.endswith("_child.py") for word in child.cmdline())
    ]
    return [child for child in found if child.pid not in {other.ppid() for other in found}]


def in_the_worker(llm, function):
    """`llm` is the tiny model with eyes, and `function` gets its projector."""
    settings = {"use_gpu": False, "n_threads": 1, "flash_attn_type": 0}
    with closing(llm._backend.load_projector(models.tiny_vision().mmproj, **settings)) as projector:
        return projector.perform(function)


def n_open_files():
    return psutil.Process().num_handles() if psutil.WINDOWS else psutil.Process().num_fds()
