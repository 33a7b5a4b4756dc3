"""What passes between a caller and its worker.

Each call has a socket pair of its own, a `Line`, so an interrupted call cannot garble another. One more pair, the
control socket, hands the worker its end of each line, and carries cancellations.
"""

import io
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .._limits import Limits

CONTROL = struct.Struct("=?Q")  # whether it opens the line or cancels its call, and the line's number
# A host that embeds Python may not ignore SIGPIPE.
NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_LENGTH = struct.Struct("=Q")
_SMALL_MESSAGE = 2**16
_PACKAGE = __name__.partition(".")[0]
# Each gives an instance of exactly its type, whatever a subclass overrides.
_PLAIN: dict[type, Callable[[Any], object]] = {
    **{str: str.__str__, int: int.__int__, float: float.__float__},
    **{kind: kind for kind in (list, tuple, dict, set)},
}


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


def pack_arguments(opening: Opening) -> bytes:
    """`pack`, for what may hold objects of the program's own classes, such as the members of its enums."""
    _PlainPickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(opening)
    return data.getvalue()


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if (module := type(value).__module__.partition(".")[0]) not in (_PACKAGE, "builtins", "numpy"):
            for kind, plain in _PLAIN.items():
                if isinstance(value, kind):
                    return kind, (plain(value),)
            if module == "__main__":
                raise pickle.PicklingError(f"it runs none of the program's code, and knows no {type(value).__name__}")
        return NotImplemented
