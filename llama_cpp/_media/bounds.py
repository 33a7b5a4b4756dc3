"""Holds a request's media to `llama_cpp.limits`, in size and in time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._call import Call
from .._errors import MediaLimitError
from .._limits import limits
from .._pool import start


def exceeded(what: str, limit: str) -> MediaLimitError:
    return MediaLimitError(f"{what} exceeds llama_cpp.limits.{limit} = {getattr(limits, limit)}")


def check_file_size(size: int) -> None:
    if size > limits.media_bytes:
        raise exceeded("its size in bytes", "media_bytes")


def read_bounded(read: Callable[[int], bytes]) -> bytes:
    """Read to the end. A size that the source announces may be false, so the bytes are counted."""
    blocks, size = [], 0
    while block := read(2**20):
        size += len(block)
        check_file_size(size)
        blocks.append(block)
    return b"".join(blocks)


def check_dimensions(width: int, height: int) -> None:
    if width * height > limits.image_pixels:
        raise exceeded(f"its size, {width}x{height},", "image_pixels")
    # mtmd scales the short side of a sliver to nothing, or its long side to thousands of tokens.
    if max(width, height) > min(width, height) * limits.image_aspect_ratio:
        raise exceeded(f"its shape, {width}x{height},", "image_aspect_ratio")


class Budget:
    """The bytes that all the media of one request may take once decoded."""

    def __init__(self) -> None:
        self._spent = 0
        self._lock = threading.Lock()

    def spend(self, size: int) -> None:
        with self._lock:
            self._spent += size
            if self._spent > limits.decoded_bytes_per_request:
                raise exceeded("with it, the request's decoded media", "decoded_bytes_per_request")


@contextmanager
def deadline(
    call: Call, seconds: float, interrupt: Callable[[], None], overdue: Callable[[], Exception]
) -> Iterator[None]:
    """Call `interrupt` from another thread once the time is up or the call is cancelled, and then raise for that.

    Whatever the interrupted block returned or raised is beside the point: to it, a cut looks like an early end.
    """
    expired = threading.Event()

    def expire() -> None:
        expired.set()
        interrupt()

    def raise_if_interrupted() -> None:
        call.raise_if_cancelled()
        if expired.is_set():
            raise overdue() from None

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
    timer.daemon = True
    call.on_cancel.add(interrupt)
    try:
        call.raise_if_cancelled()
        start(timer)
        yield
    except Exception:
        raise_if_interrupted()
        raise
    else:
        raise_if_interrupted()
    finally:
        call.on_cancel.discard(interrupt)
        timer.cancel()
        if timer.is_alive():
            timer.join()
