"""What passes between a caller and its worker.

Each call has a socket pair of its own, a `Line`, so an interrupted call cannot garble another. One more pair, the
control socket, hands the worker its end of each line, and carries cancellations.
"""

import pickle
import socket
import struct
from typing import Any, Literal, NamedTuple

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


# Of a message from the worker. The caller answers "item", to ask for the next, and "callback".
Kind = Literal["result", "error", "item", "callback", "log"]


class Callback(NamedTuple):
    """Stands for a function that stays in the caller's process."""

    name: str


class LineClosed(Exception):
    """The other side has hung up, or died."""


class Line:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        self.socket = end
        self._reader = open(end.fileno(), "rb", closefd=False)  # noqa: SIM115  the socket owns the descriptor

    def send(self, message: object) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        if self.socket.fileno() < 0:  # as in a forked child
            raise LineClosed
        length = _LENGTH.pack(len(data))
        try:
            for part in (length + data,) if len(data) < _SMALL_MESSAGE else (length, data):
                self.socket.sendall(part, NO_SIGNAL)
        except ConnectionError:
            raise LineClosed from None

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytes:
        try:
            if self.socket.fileno() >= 0 and len(data := self._reader.read(length)) == length:
                return data
        except ConnectionError:
            pass
        raise LineClosed


def pack(message: object) -> bytes:
    """Arrays and pixels go as their bytes."""
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
