"""The scope of one call by the user: whether its caller still wants it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .._errors import CancelledError


class Scope:
    """Reaches a request through chat handlers and patched methods, which pass on no argument of ours."""

    def __init__(self) -> None:
        self.cancelled = False
        self.on_cancel: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        """Stop the call's native work. Any thread may call this; it does not wait."""
        self.cancelled = True
        for callback in tuple(self.on_cancel):
            callback()

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledError("The request was cancelled.")

    @contextmanager
    def child(self) -> Iterator["Scope"]:
        """A scope that is cancelled with this one, and can be cancelled alone."""
        child = Scope()
        try:
            self.on_cancel.add(child.cancel)
            child.cancelled |= self.cancelled
            yield child
        finally:
            self.on_cancel.discard(child.cancel)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's current scope. Never hold it across a `yield`."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    """The scope of the call in progress, or a new one."""
    return _current.get() or Scope()
