"""Locks that a forked child finds free. The thread that held one does not exist there, and would never let go."""

import functools
import os
import threading
import weakref
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(lock)
    return lock


class cached_property(functools.cached_property[_Value]):
    """Before Python 3.12, each has one lock for all instances."""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        self.lock = fork_safe_lock()


def _free_abandoned_locks() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_abandoned_locks)
