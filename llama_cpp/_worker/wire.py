"""What passes between a caller and its worker.

Each call has a `Line` of its own, so an interrupted call cannot garble another. One more channel, the control, hands
the worker its end of each line, and carries cancellations. `posix` and `windows` say what these are made of.
"""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from .._limits import Limits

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


class End(Protocol):
    """One side of a line. When the other side is gone, a read comes short or raises, as a write does."""

    def write(self, data: bytes) -> None: ...

    def read(self, length: int) -> bytes | bytearray: ...

    def hang_up(self, seconds: float) -> None:
        """Write no more, and wait until the other side closes or is silent for that long. May raise `OSError`."""

    def close(self) -> None: ...


class Line:
    def __init__(self, end: End) -> None:
        self.end = end

    def send(self, message: object) -> None:
        self.send_packed(pack(message))

    def send_packed(self, data: bytes) -> None:
        length = _LENGTH.pack(len(data))
        try:
            for part in (length + data,) if len(data) < _SMALL_MESSAGE else (length, data):
                self.end.write(part)
        except ConnectionError:
            raise LineClosed from None

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytes | bytearray:
        try:
            if len(data := self.end.read(length)) == length:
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
