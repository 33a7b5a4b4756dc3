"""What belongs to the whole process: the backends, the CPUs that it may use, and its heap."""

import functools
import math
import os
import sys
from ctypes import c_int32
from pathlib import Path

from .. import _pool
from .. import llama_cpp as raw
from .bridge import Function, shim

_return_free_memory = Function("shim_return_free_memory", c_int32)
_dismiss_threads = Function("shim_dismiss_threads")


def return_free_memory() -> None:
    n_threads, _pool.most_at_once = _pool.most_at_once, 0
    # A thread keeps its arena for a moment after it has been joined, so its successor may get a further one.
    _return_free_memory(min(2 * n_threads, 64))


def dismiss_threads() -> None:
    """End the calling thread's team of compute threads, for when another thread may compute next.

    GNU OpenMP keeps a team for each caller. Once they outnumber the CPUs it stops spinning at barriers, even though
    all teams but one are idle, and a step takes twice as long.
    """
    # It looks for the CPU backend, which would start all the others in a process that has only isolated models.
    if sys.platform != "win32" and start_backend.cache_info().currsize:
        _dismiss_threads()


@functools.cache
def start_backend() -> None:
    shim()
    raw.llama_backend_init()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_dismiss_threads)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask, capped by the cgroup's quota."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return max(1, min(physical_cores(cpus, root), cpu_quota(root) or len(cpus)))


def physical_cores(cpus: set[int], root: Path) -> int:
    if not sys.platform.startswith("linux"):
        return Function("shim_physical_cores")()
    folder = root / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def cpu_quota(root: Path) -> int | None:
    """Whole CPUs allowed by the tightest cgroup, of version 1 or 2, from this process's own up to the root."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            text = _read(folder / "cpu.max") or " ".join(_read(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period"))
            quota, _, period = text.partition(" ")
            if quota.isdecimal() and period.isdecimal():
                # Rounded down: threads that spin at a barrier suffer badly from throttling.
                quotas.append(max(1, math.floor(int(quota) / int(period))))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
