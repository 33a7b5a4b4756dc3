"""The caller's hold on one worker process: starting it, talking to it, and learning how it died."""

import itertools
import os
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import IO, Any

from .._call import Call
from .._errors import ArgumentTypeError, WorkerError
from .._limits import limits
from .._locks import fork_safe_lock
from .._native import log
from .wire import Line, LineClosed, Opening, pack_arguments

if sys.platform == "win32":
    from .windows import Child
else:
    from .posix import Child

# ggml would attach a debugger to print a backtrace, which buries its message.
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1"}
_LOG_LINES, _LOG_BYTES = 20, 4096
_SECONDS_TO_UNWIND, _SECONDS_TO_EXIT = 5, 60
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01


class Worker:
    def __init__(self) -> None:
        self.is_mourned = False  # a call has raised for its death
        self._numbers, self._logged = itertools.count(), deque[str](maxlen=_LOG_LINES)
        self._last_words, self._reading = "", fork_safe_lock()
        with _standard_streams_taken(), ExitStack() as stack:
            try:
                # A file, since a pipe would need a thread to empty it.
                self._output = stack.enter_context(_nameless_file())
                self._child = Child(self._output, _ENVIRONMENT | dict(os.environ))
            except OSError as error:
                raise WorkerError(f"The worker process cannot be started: {str(error).rstrip('.')}.") from None
            stack.pop_all()
        self.pid, self._caller = self._child.pid, os.getpid()

    @property
    def is_alive(self) -> bool:
        return not self.is_mourned and not self._child.has_ended()

    def open(
        self, method: str, arguments: tuple[Any, ...], call: Call, callbacks: Mapping[str, Callable[..., Any]]
    ) -> "Exchange":
        """Start a call. The exchange has to be closed."""
        thread, level = threading.get_ident(), log.logger.getEffectiveLevel()
        try:
            opening = pack_arguments(
                Opening(method, arguments, thread, call.cancelled, limits, level, log.get_filters())
            )
        except MemoryError:
            raise
        except Exception as error:
            raise ArgumentTypeError(f"An argument cannot be sent to the worker process: {error}.") from None
        number = next(self._numbers)
        exchange = Exchange(self, Line(self._child.open(number)), partial(self._child.cancel, number), call, callbacks)
        try:
            call.on_cancel.add(exchange.cancel)
            if call.cancelled:
                exchange.cancel()
            with suppress(LineClosed):
                exchange.line.send_packed(opening)
        except BaseException:
            exchange.close()
            raise
        return exchange

    def log(self, name: str, level: int, text: str) -> None:
        self._logged.append(text)
        log.relay(name, level, text)

    def death(self) -> WorkerError:
        """For a worker that has exited or has hung up. One that is already dying keeps its own status."""
        self.kill()
        (cause, number), words = self._child.ending(), self._last_words
        ending = f" Its log ends:\n{words}" if words else ""
        return WorkerError(f"The model's worker process {cause}{ending}")._with(signal=number, log=words)

    def kill(self) -> None:
        """End and reap it. It holds nothing that the system does not take back."""
        self._child.kill()
        deadline, pause = time.monotonic() + _SECONDS_TO_EXIT, _FIRST_PAUSE
        while not self._child.has_ended() and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        with self._reading, suppress(OSError, ValueError), self._output as output:  # a second time it is closed
            if os.getpid() == self._caller:  # a forked child shares the position with a worker that still writes
                output.seek(max(output.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
                tail = log.printable(output.read().decode(errors="replace").replace("\r\n", "\n"))
                self._last_words = "\n".join([*self._logged, *tail.splitlines()][-_LOG_LINES:])
        self._child.close()


class Exchange:
    """One call, from the caller's side."""

    def __init__(
        self, worker: Worker, line: Line, cancel: Callable[[], None], call: Call,
        callbacks: Mapping[str, Callable[..., Any]],
    ) -> None:  # fmt: skip
        self.worker, self.line, self.cancel, self._call, self._callbacks = worker, line, cancel, call, callbacks
        self._is_over = False

    def receive(self) -> tuple[bool, Any]:
        """Whether the call has ended, and its result or its next item. Callbacks run here, on the calling thread."""
        while True:
            kind, *content = self.line.receive()
            if kind == "log":
                self.worker.log(*content)
            elif kind == "callback":
                self.answer(self._callbacks[content[0]](*content[1]))
            else:
                self._is_over = kind != "item"
                if kind == "error":
                    raise content.pop()  # in no variable, or frame and exception would keep each other alive
                return self._is_over, content[0]

    def answer(self, value: object) -> None:
        # A cancellation on the control socket might be overtaken.
        self.line.send((value, self._call.cancelled))

    def close(self) -> None:
        """Stop the call if it still runs, and wait until the worker has let go of what it held."""
        self._call.on_cancel.discard(self.cancel)
        with closing(self.line.end) as end, suppress(OSError):
            if not self._is_over:
                self._is_over = True
                self.cancel()
                end.hang_up(_SECONDS_TO_UNWIND)


@contextmanager
def _standard_streams_taken() -> Iterator[None]:
    """A daemon may have closed its own, and a socket with one of their numbers would not reach the worker."""
    with ExitStack() as stack:
        while stack.enter_context(open(os.devnull, "rb", buffering=0)).fileno() <= 2:
            pass
        yield


def _nameless_file() -> IO[bytes]:
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # this one needs no writable folder
            return open(os.memfd_create("llama-worker"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
