"""Ownership of native pointers: each has one `Handle`, and handles form a tree that closes from the leaves."""

import atexit
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._errors import ClosedError

_KINDS = ("model", "context", "batch", "lora", "sampler", "drafter", "projector", "bitmap", "chunks")
# A worker process adds its own end.
on_fault: list[Callable[[OSError], object]] = []


class _Node:
    """What outlives a dropped `Handle` for long enough to free its pointer."""

    __slots__ = ("children", "closed", "free", "interrupt", "kind", "lock", "parent", "slot", "watcher")

    def __init__(self, kind: str, free: Callable[[Any], object], parent: "_Node | None") -> None:
        self.kind, self.free, self.parent = kind, free, parent
        self.slot = ctypes.c_void_p()
        self.children: dict[_Node, None] = {}
        self.lock: Any = threading.RLock()
        self.closed = False
        self.interrupt: Callable[[], None] | None = None
        self.watcher: weakref.ref[Handle] | None = None

    def tree(self) -> list["_Node"]:
        return [self, *[node for child in tuple(self.children) for node in child.tree()]]

    def stop_calls(self) -> None:
        self.closed = True
        if self.interrupt:
            self.interrupt()
        for child in tuple(self.children):
            child.stop_calls()

    def close(self, _dropped: object = None) -> None:
        self.stop_calls()
        # A signal handler or a log handler may get here in the middle of its own thread's call, and cannot wait.
        if any(node.lock._is_owned() for node in self.tree()) and _inside_native_call():
            postponed_closes.setdefault(threading.get_ident(), []).append(self)
            return
        # Taking the lock waits for a child in the making. It is not held over the children's own locks.
        with self.lock:
            children = tuple(self.children)
        for child in reversed(children):
            child.close()
        with self.lock:
            pointer, self.slot.value = self.slot.value, None
            if pointer:
                self.free(pointer)
            (self.parent or _root).children.pop(self, None)
            self.watcher = None


_root = _Node("process", id, None)
postponed_closes: dict[int, list[_Node]] = {}


class Handle:
    """Owns one pointer, and frees it on `close()`, when its parent closes, or when the last reference goes.

    Hold `lock` around each native call that uses `pointer`: a close from another thread waits for it.
    """

    __slots__ = ("__weakref__", "_node", "_parent", "lock")

    def __init__(
        self, kind: str, pointer: int | None, free: Callable[[Any], object], parent: "Handle | None" = None
    ) -> None:
        """Take over `pointer`. With a parent, make the pointer and its handle under the parent's lock."""
        node = _Node(kind, free, parent._node if parent else None)
        self._parent = parent
        self._node: _Node = node
        self.lock = node.lock
        node.slot.value = pointer
        node.watcher = weakref.ref(self, node.close)
        (node.parent or _root).children[node] = None
        if (node.parent or _root).closed:
            node.close()
            raise closed_error(parent._node.kind if parent else kind)

    @classmethod
    def create(
        cls,
        kind: str,
        make: Callable[..., object],
        *arguments: object,
        free: Callable[[Any], object],
        parent: "Handle | None" = None,
        interrupt: Callable[[], None] | None = None,
    ) -> "Handle":
        """Call `make(out, *arguments)`, which stores a new pointer in `*out`.

        The handle exists first, so not even a KeyboardInterrupt finds the pointer without an owner.
        `interrupt` is called when a close begins, to end the calls in flight.
        """
        with parent.lock if parent else threading.Lock():
            handle = cls(kind, None, free, parent)
            handle._node.interrupt = interrupt
            try:
                with handle.lock:
                    handle.check_open()
                    make(ctypes.addressof(handle._node.slot), *arguments)
            except BaseException:
                handle.close()
                raise
        return handle

    @property
    def closed(self) -> bool:
        return self._node.closed

    def check_open(self) -> None:
        if self._node.closed:
            raise closed_error(self._node.kind)

    @property
    def pointer(self) -> int:
        node = self._node
        if node.closed or not (pointer := node.slot.value):
            raise closed_error(node.kind)
        return pointer

    def owns(self, pointer: int) -> bool:
        """Itself, or through a child."""
        return any(node.slot.value == pointer for node in self._node.tree())

    def close(self) -> None:
        self._node.close()

    def disown(self) -> int | None:
        """Close without freeing, and return the pointer, which is now the caller's."""
        with self.lock:
            pointer, self._node.slot.value = self._node.slot.value, None
            self._node.closed = True
        self.close()
        return pointer


def call_native(function: Callable[..., int], arguments: tuple[Any, ...]) -> int:
    """Call with each `Handle`'s pointer. Follow it with `finish_postponed_closes`."""
    try:
        return function(*[value.pointer if type(value) is Handle else value for value in arguments])
    except OSError as fault:  # what ctypes makes of a crash on Windows
        for react in on_fault:
            react(fault)
        raise


def finish_postponed_closes() -> None:
    for node in postponed_closes.pop(threading.get_ident(), ()):
        node.close()


def _inside_native_call() -> bool:
    """Read from the stack, so that calls pay nothing for it and no interrupt leaves a mark behind."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not call_native.__code__:
        frame = frame.f_back
    return frame is not None


def _abandon_busy_handles() -> None:
    """In a forked child: what another thread was using is half updated, and that thread is gone."""
    for node in _root.tree():
        if node.lock.acquire(blocking=False):
            node.lock.release()
            continue
        node.lock._at_fork_reinit()
        for lost in node.tree() if node is not _root else ():
            lost.closed, lost.slot.value = True, None


def closed_error(kind: str) -> BaseException:
    if _root.closed and threading.current_thread() is not threading.main_thread():
        return SystemExit()  # the interpreter is leaving, and this ends a daemon thread silently
    owner = "" if kind == "model" else ", or the model that it belongs to,"
    return ClosedError(f"The {kind}{owner} is closed. Load the model again to use it.")


def live_handles() -> dict[str, int]:
    """How many native objects of each kind are alive in this process."""
    counts = dict.fromkeys(_KINDS, 0)
    for node in _root.tree()[1:]:
        counts[node.kind] = counts.get(node.kind, 0) + 1
    return counts


# Threads must leave native code before the interpreter goes, and Metal aborts on buffers that outlive it.
atexit.register(_root.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_busy_handles)
