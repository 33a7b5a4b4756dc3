"""Windows pipes whose waits give way to Ctrl-C.

Not those of `multiprocessing`: they lose a message to a signal handler that returns, and hold none of 4 GB or more.
"""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"  # elsewhere, type checkers stop here

import _winapi
import math
import os
import subprocess
import threading
import time
from typing import Any

# An int that closes its handle once, at the latest when it is dropped.
Handle: Any = vars(subprocess)["Handle"]
_REJECT_REMOTE_CLIENTS = 8
_BUFFER, _PIECE = 2**16, 2**20
# Python runs its signal handlers only between two waits.
_MILLISECONDS_BETWEEN_SIGNALS = 50


def pipe() -> tuple[Any, Any]:
    """The two ends of a pipe. Only a named pipe can be waited on with a timeout.

    It has one instance, and we are its one client. Had another process come first, this would raise.
    """
    name = rf"\\.\pipe\llama-cpp-{os.urandom(16).hex()}"
    mode = _winapi.PIPE_ACCESS_DUPLEX | _winapi.FILE_FLAG_OVERLAPPED | _winapi.FILE_FLAG_FIRST_PIPE_INSTANCE
    server = Handle(_winapi.CreateNamedPipe(name, mode, _REJECT_REMOTE_CLIENTS, 1, _BUFFER, _BUFFER, 0, 0))
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    client = _winapi.CreateFile(name, access, 0, 0, _winapi.OPEN_EXISTING, _winapi.FILE_FLAG_OVERLAPPED, 0)
    return server, Handle(client)


def write(handle: Any, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[_transfer(_winapi.WriteFile, handle, rest[:_PIECE]).GetOverlappedResult(False)[0] :]


def read(handle: Any, length: int) -> bytes | bytearray:
    """Raises `BrokenPipeError` if the other end closes first."""
    data, n_read = bytearray(length), 0
    while n_read < length:
        piece = _transfer(_winapi.ReadFile, handle, min(length - n_read, _PIECE)).getbuffer()
        data[n_read : n_read + len(piece)] = piece
        n_read += len(piece)
    return data


class PipeEnd:
    """A pipe for each direction, since one pipe cannot be half closed."""

    def __init__(self, incoming: Any, outgoing: Any) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def write(self, data: bytes) -> None:
        write(self._outgoing, data)

    def read(self, length: int) -> bytes | bytearray:
        return read(self._incoming, length)

    def hang_up(self, seconds: float) -> None:
        self._outgoing.Close()
        while True:
            _transfer(_winapi.ReadFile, self._incoming, _BUFFER, time.monotonic() + seconds)

    def close(self) -> None:
        self._outgoing.Close()
        self._incoming.Close()


def _transfer(start: Any, handle: Any, what: memoryview | int, deadline: float = math.inf) -> Any:
    """A finished read or write."""
    if handle.closed:
        raise BrokenPipeError
    must_wake = deadline < math.inf or threading.get_ident() == threading.main_thread().ident
    pause = _MILLISECONDS_BETWEEN_SIGNALS if must_wake else _winapi.INFINITE
    operation, _ = start(handle, what, overlapped=True)
    try:
        while _winapi.WaitForSingleObject(operation.event, pause) == _winapi.WAIT_TIMEOUT:
            if time.monotonic() > deadline:
                raise TimeoutError
    except BaseException:
        operation.cancel()
        raise
    if operation.GetOverlappedResult(True)[1]:  # it was aborted
        raise BrokenPipeError
    return operation
