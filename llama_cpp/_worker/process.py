"""The caller's hold on one worker process: starting it, talking to it, and learning how it died."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from .._call import Call
from .._errors import ArgumentTypeError, EngineError, WorkerError
from .._limits import limits
from .._locks import fork_safe_lock
from .._native import log
from .wire import CONTROL, NO_SIGNAL, Line, LineClosed, Opening, pack_arguments

# It runs none of the program's own code, so that needs no `__main__` guard.
_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from llama_cpp._worker.main import serve; serve(*map(int, sys.argv[1:3]))"
)
# ggml would attach a debugger to print a backtrace, which buries its message.
_ENVIRONMENT = {"GGML_NO_BACKTRACE": "1"}
_LOG_LINES, _LOG_BYTES = 20, 4096
_SECONDS_TO_UNWIND, _SECONDS_TO_EXIT = 5, 60
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01
_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    def __init__(self) -> None:
        if os.name != "posix":
            raise EngineError("isolated=True needs Linux or macOS.")
        self.is_mourned = False  # a call has raised for its death
        self._numbers, self._logged = itertools.count(), deque[str](maxlen=_LOG_LINES)
        self._lines: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._last_words: str | None = None
        self._reaping = fork_safe_lock()
        with _standard_streams_taken():
            # A file, since a pipe would need a thread to empty it.
            self._output = _nameless_file()
            self._control, theirs = socket.socketpair()
        with theirs:
            try:
                self._control.setblocking(True)
                self._process = subprocess.Popen(
                    [_python(), "-c", _START, str(theirs.fileno()), str(os.getpid()), *_search_path()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    env=_ENVIRONMENT | dict(os.environ),
                    start_new_session=True,  # a terminal's Ctrl-C is for the caller to act on
                )
            except BaseException as error:
                self._control.close()
                self._output.close()
                if isinstance(error, OSError):
                    raise WorkerError(f"The worker process cannot be started: {error}.") from None
                raise
        self.pid = self._process.pid
        _workers.add(self)

    @property
    def is_alive(self) -> bool:
        return not self.is_mourned and not self._has_ended()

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
        ours, theirs = socket.socketpair()
        self._lines.add(ours)
        number = next(self._numbers)
        exchange = Exchange(self, Line(ours), partial(self._cancel, number), call, callbacks)
        try:
            # If the worker is dead, the first `receive` reports it.
            with theirs, suppress(OSError):
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [theirs.fileno()])
                self._control.sendmsg([CONTROL.pack(True, number)], [rights], NO_SIGNAL)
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
        status, words = self._process.returncode or 0, self._last_words or ""
        number = -status if status < 0 else None
        if number is None:
            cause = f"exited with status {status}"
        else:
            cause = f"was ended by {next((known.name for known in signal.Signals if known == number), number)}"
        hint = " The system may have run out of memory." if number == signal.SIGKILL else ""
        ending = f" Its log ends:\n{words}" if words else ""
        error = WorkerError(f"The model's worker process {cause}.{hint}{ending}")
        return error._with(signal=number, log=words)

    def kill(self) -> None:
        """End and reap it. It holds nothing that the system does not take back."""
        with self._reaping, suppress(ProcessLookupError):
            if not self._has_ended():
                os.kill(self.pid, signal.SIGKILL)
        deadline, pause = time.monotonic() + _SECONDS_TO_EXIT, _FIRST_PAUSE
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        with suppress(OSError, ValueError):  # another thread has been here
            output = self._output.fileno()
            tail = os.pread(output, _LOG_BYTES, max(os.fstat(output).st_size - _LOG_BYTES, 0))
            lines = [*self._logged, *log.printable(tail.decode(errors="replace")).splitlines()]
            self._last_words = self._last_words or "\n".join(lines[-_LOG_LINES:])
        self._output.close()
        self._control.close()

    def _has_ended(self) -> bool:
        """Not `Popen.poll`, whose lock Ctrl-C can leave held. It would then never see the process end."""
        with self._reaping:
            if self._process.returncode is None:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                except ChildProcessError:  # the host reaps its children itself
                    pid, status = self.pid, 0
                if pid:
                    self._process.returncode = os.waitstatus_to_exitcode(status)
            return self._process.returncode is not None

    def _cancel(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(CONTROL.pack(False, number), NO_SIGNAL | socket.MSG_DONTWAIT)

    def _disown(self) -> None:
        """In a forked child, whose copies of the sockets would keep the worker from seeing its caller hang up."""
        self._process.returncode = self._process.returncode or 0
        for end in (self._control, *self._lines):
            end.close()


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
        with self.line.socket as end, suppress(OSError):
            if not self._is_over:
                self._is_over = True
                self.cancel()
                end.shutdown(socket.SHUT_WR)
                end.settimeout(_SECONDS_TO_UNWIND)
                while end.recv(2**16):
                    pass


@contextmanager
def _standard_streams_taken() -> Iterator[None]:
    """A daemon may have closed its own, and a socket with one of their numbers would not reach the worker."""
    with ExitStack() as stack:
        while stack.enter_context(open(os.devnull, "rb", buffering=0)).fileno() <= 2:
            pass
        yield


def _nameless_file() -> IO[bytes]:
    with suppress(AttributeError, OSError):  # this one needs no writable folder
        return open(os.memfd_create("llama-worker"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _python() -> str:
    """In an embedded Python `sys.executable` may be the host, which must not be started again."""
    chosen = getattr(sys.modules.get("multiprocessing.spawn"), "get_executable", lambda: None)()
    if chosen and os.fsdecode(chosen) != sys.executable:
        return os.fsdecode(chosen)
    if Path(sys.executable or "").name.lower().startswith("python") and not getattr(sys, "frozen", False):
        return sys.executable
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    for prefix in (sys.exec_prefix, sys.base_exec_prefix):
        if os.access(program := Path(prefix, "bin", name), os.X_OK):
            return str(program)
    raise WorkerError(f"isolated=True finds no {name} to run its worker. Name one with multiprocessing.set_executable.")


def _search_path() -> list[str]:
    """The caller's, and the folder of this package, which a host may have taken off it since the import."""
    entries, home = [entry for entry in sys.path if entry and isinstance(entry, str)], str(Path(__file__).parents[2])
    return entries if home in entries else [home, *entries]


def _disown_all() -> None:
    for worker in _workers:
        worker._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
