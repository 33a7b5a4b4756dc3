"""What the adapters that stand for a native object have in common."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from .._locks import cached_property
from .._native.handle import Handle

_Result = TypeVar("_Result")


class Owner:
    _handle: Handle

    @cached_property
    def _exit_stack(self) -> ExitStack:
        """Programs close it, or add callbacks that must run before the object is freed."""
        stack = ExitStack()
        stack.callback(self._handle.close)
        return stack

    def close(self) -> None:
        self._exit_stack.close()

    @property
    def _address(self) -> int | None:
        """None once closed, which is what programs test for."""
        return None if self._handle.closed else self._handle.pointer

    def _call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        with self._handle.lock:
            return function(self._handle.pointer, *arguments)
