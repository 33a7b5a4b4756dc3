"""What passes between a caller and its worker.

Each call has a socket pair of its own, a `Line`, so an interrupted call cannot garble another. One more pair, the
control socket, hands the worker its end of each line, and carries cancellations.
"""

import pickle
import socket
import struct
from enum import Enum, auto
from typing import Any, NamedTuple

from .._limits import Limits

CONTROL = struct.Struct("=?Q")  # whether it opens the line or cancels its call, and the line's number
# A host that embeds Python may not ignore SIGPIPE.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_LENGTH = struct.Struct("=Q")
_SMALL_MESSAGE = 2**16


class Opening(NamedTuple):
    """The first message on a line: what to call, and the caller's settings that hold for a whole process."""

    method: str  # of the worker's `Service`, with dots
    arguments: tuple[Any, ...]
    thread: int
    is_cancelled: bool
    limits: Limits
    log_level: int
    log_filters: tuple[str, ...]


class Kind(Enum):
    """Of a message from the worker. The caller answers ITEM, to ask for the next, and CALLBACK."""

    RESULT = auto()
    ERROR = auto()
    ITEM = auto()
    CALLBACK = auto()
    LOG = auto()


class Callback(NamedTuple):
    """Stands for a function that stays in the caller's process."""

    name: str


class LineClosed(Exception):
    """The other side has hung up, or died."""


class Line:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        self.socket = end

    def send(self, message: object) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        length = _LENGTH.pack(len(data))
        try:
            for part in (length + data,) if len(data) < _SMALL_MESSAGE else (length, data):
                self.socket.sendall(part, NO_SIGNAL)
        except ConnectionError:
            raise LineClosed from None

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            try:
                count = self.socket.recv_into(rest)
            except ConnectionError:
                count = 0
            if not count:
                raise LineClosed
            rest = rest[count:]
        return data


def pack(message: object) -> bytes:
    """Arrays and pixels go as their bytes."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
