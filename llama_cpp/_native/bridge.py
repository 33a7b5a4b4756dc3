"""Declaring and calling the shim's functions. The C++ side of these conventions is shim/shim.h.

Every function returns an int64: its result, or a negative status that becomes an exception here.
"""

import ctypes
import functools
import os
import threading
from array import array
from typing import Any

from .. import _library
from .._backends import same_commit, text_of
from .._errors import (
    EngineError,
    GrammarError,
    InvalidArgumentError,
    InvalidTokenError,
    ModelLoadError,
    OutOfMemoryError,
)
from .._locks import cached_property
from . import log
from .handle import call_native, finish_postponed_closes, postponed_closes


class Interrupted(EngineError):
    """A watched call stopped early, for its flag or for a signal whose handler did not raise."""


class NoRoom(EngineError):
    """The context has no free cells for the batch. Nothing of the batch was kept."""


_ERRORS: dict[int, type[Exception]] = {
    -1: EngineError,
    -2: InvalidArgumentError,
    -3: OutOfMemoryError,
    -4: InvalidTokenError,
    -5: GrammarError,
    -6: Interrupted,
    -7: NoRoom,
}


@functools.cache
def shim() -> ctypes.CDLL:
    """The shim, loaded at first use so that the raw bindings work without it."""
    llama = _library.load("llama")
    _library.load("mtmd")
    try:
        library = _library.load("llama-shim")
    except (OSError, RuntimeError) as error:
        raise ModelLoadError(f"The package's native shim cannot be loaded; reinstall the package. {error}") from None
    if not _matches(library, llama):
        raise ModelLoadError(
            "LLAMA_CPP_LIB_PATH names another llama.cpp than this package was built with. Unset it, or rebuild "
            "the package against that checkout with CMAKE_ARGS=-DLLAMA_CPP_SOURCE_DIR=..."
        )
    library.shim_last_failure.restype = ctypes.c_char_p
    log.attach(library.shim_log_route)
    library.shim_log_route_main_thread(log.main_thread_callback)
    library.shim_set_main_thread.argtypes, library.shim_set_main_thread.restype = [ctypes.c_uint64], None
    library.shim_set_main_thread(threading.main_thread().ident)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: library.shim_set_main_thread(threading.get_ident()))
    return library


def _matches(shim: ctypes.CDLL, llama: ctypes.CDLL) -> bool:
    # Only ggml records its commit, which says nothing of a libllama that came without it.
    if not hasattr(shim, "shim_built_for") or _library.folder_of("llama") != _library.folder_of("ggml-base"):
        return False
    ggml = _library.load("ggml-base")
    is_linked = shim.shim_is_linked_to(llama.llama_version, ggml.ggml_commit)
    return bool(is_linked) and same_commit(text_of(shim, "shim_built_for"), text_of(ggml, "ggml_commit"))


class Function:
    """One exported function. Declare a `Handle` argument as `c_void_p`, and hold its lock around the call."""

    def __init__(self, name: str, *argtypes: Any) -> None:
        self.name = name
        self._argtypes = argtypes

    @cached_property
    def _native(self) -> Any:
        function = shim()[self.name]
        function.argtypes, function.restype = self._argtypes, ctypes.c_int64
        return function

    def __call__(self, *arguments: Any) -> int:
        try:
            result = call_native(self._native, arguments)
            if result < 0:
                raise _ERRORS[result](shim().shim_last_failure().decode(errors="replace"))
            return result
        finally:
            if postponed_closes:
                finish_postponed_closes()
            if log.interruptions and threading.current_thread() is threading.main_thread():
                del log.interruptions[1:]
                raise log.interruptions.pop()


_take_text = Function("shim_take_text", ctypes.c_void_p, ctypes.c_int64)


def take_text(size: int) -> bytes:
    """What the last call passed to `shim::return_text`; `size` is that call's result."""
    buffer = array("B", bytes(size))  # a ctypes array would make a new, cyclic type for each size
    _take_text(*buffer.buffer_info())
    return buffer.tobytes()


class Flag:
    """Set from any thread to stop the native calls that watch it."""

    def __init__(self) -> None:
        self._cell = ctypes.c_int32()

    def __bool__(self) -> bool:
        return bool(self._cell.value)

    def set(self) -> None:
        self._cell.value = 1

    def clear(self) -> None:
        self._cell.value = 0

    @property
    def address(self) -> int:
        """The argument of a `shim::Watch`."""
        return ctypes.addressof(self._cell)
