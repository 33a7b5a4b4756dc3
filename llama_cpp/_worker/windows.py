"""A worker on Windows. Each line is two pipes, whose far ends the caller puts into the worker's table of handles.

The control pipe is the worker's standard input, because a launcher such as a venv's python.exe passes that on.
"""

# ruff: noqa: E402
import sys

assert sys.platform == "win32"  # elsewhere, type checkers stop here

import _winapi
import msvcrt
import os
import struct
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any

from .._native.windows import end_this_process, tie_to_handle
from .._python import child_command, child_options
from .pipes import Handle, PipeEnd, pipe, read, write

_PID = struct.Struct("=I")
_ORDER = struct.Struct("=QQQ")  # a line's number, and the handles of its pipes. Zeros cancel its call
_KILLED = 1  # what the Task Manager gives too
_SECONDS_FOR_A_LAUNCHER = 5
_CAUSES = {
    3: "abort()",
    0xC0000005: "STATUS_ACCESS_VIOLATION",
    0xC0000006: "STATUS_IN_PAGE_ERROR: a mapped file could not be read",
    0xC0000017: "STATUS_NO_MEMORY",
    0xC000001D: "STATUS_ILLEGAL_INSTRUCTION",
    0xC0000094: "STATUS_INTEGER_DIVIDE_BY_ZERO",
    0xC00000FD: "STATUS_STACK_OVERFLOW",
    0xC000012D: "STATUS_COMMITMENT_LIMIT: the system has run out of memory",
    0xC0000135: "STATUS_DLL_NOT_FOUND",
    0xC0000139: "STATUS_ENTRYPOINT_NOT_FOUND",
    0xC000013A: "STATUS_CONTROL_C_EXIT",
    0xC0000142: "STATUS_DLL_INIT_FAILED",
    0xC0000144: "STATUS_UNHANDLED_EXCEPTION",
    0xC0000374: "STATUS_HEAP_CORRUPTION",
    0xC0000409: "STATUS_STACK_BUFFER_OVERRUN, which is also how abort() ends a process",
    0xE06D7363: "an uncaught C++ exception",
}

leave = end_this_process


class Child:
    """The worker, as its caller holds it."""

    def __init__(self, output: IO[bytes], environment: dict[str, str]) -> None:
        # Windows gives a closed handle's number to the next object, so none is used or closed without this.
        self._lock = threading.RLock()
        self._status: int | None = None
        command = child_command("worker")
        with ExitStack() as stack:
            self._control, theirs = pipe()
            stack.callback(self._control.Close)
            with open(msvcrt.open_osfhandle(theirs.Detach(), 0), "rb", buffering=0) as stdin:
                options = child_options(command, environment)
                started = subprocess.Popen(command, stdin=stdin, stdout=output, stderr=output, **options)
            stack.callback(_finish, started)
            self.pid, self._process = started.pid, vars(started)["_handle"]
            # What was started may be a launcher. If no interpreter reports, its status is the one to tell.
            with suppress(OSError):
                (pid,) = _PID.unpack(read(self._control, _PID.size))
                self.pid, self._process = pid, Handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, pid))
                stack.callback(self._process.Close)
                stack.callback(Handle(tie_to_handle(self._process)).Close)
            self._held = stack.pop_all()

    def open(self, number: int) -> PipeEnd:
        """If the worker is dead, the first read finds the line closed."""
        (incoming, their_outgoing), (outgoing, their_incoming) = pipe(), pipe()
        try:
            with self._lock, suppress(OSError):
                if not self.has_ended():
                    write(self._control, _ORDER.pack(number, self._give(their_incoming), self._give(their_outgoing)))
        except BaseException:
            PipeEnd(incoming, outgoing).close()
            raise
        finally:
            PipeEnd(their_incoming, their_outgoing).close()
        return PipeEnd(incoming, outgoing)

    def cancel(self, number: int) -> None:
        with self._lock, suppress(OSError):
            write(self._control, _ORDER.pack(number, 0, 0))

    def has_ended(self) -> bool:
        with self._lock:
            if self._status is None and _winapi.WaitForSingleObject(self._process, 0) != _winapi.WAIT_TIMEOUT:
                self._status = _winapi.GetExitCodeProcess(self._process)
            return self._status is not None

    def kill(self) -> None:
        with self._lock, suppress(PermissionError):  # it is ending already
            if not self.has_ended():
                _winapi.TerminateProcess(self._process, _KILLED)

    def ending(self) -> tuple[str, int | None]:
        """How it ended, in words. Windows has no signals."""
        status = self._status or 0
        code = f"0x{status:08X}" if status >= 2**16 else status
        return f"exited with status {code}" + (f" ({_CAUSES[status]})." if status in _CAUSES else "."), None

    def close(self) -> None:
        with self._lock:
            if not self.has_ended():
                self._status = _KILLED
            self._held.close()

    def _give(self, handle: Any) -> int:
        here = _winapi.GetCurrentProcess()
        return _winapi.DuplicateHandle(here, handle, self._process, 0, False, _winapi.DUPLICATE_SAME_ACCESS)


def _finish(started: "subprocess.Popen[bytes]") -> None:
    """Killing a venv's launcher kills its interpreter too."""
    started.kill()
    with suppress(subprocess.TimeoutExpired):
        started.wait(_SECONDS_FOR_A_LAUNCHER)
        vars(started)["_handle"].Close()


def orders() -> Iterator[tuple[int, PipeEnd | None]]:
    """In the worker, while its caller lives: a line's number with its end, or with None to cancel its call."""
    here, stdin = _winapi.GetCurrentProcess(), _winapi.GetStdHandle(_winapi.STD_INPUT_HANDLE)
    control = Handle(_winapi.DuplicateHandle(here, stdin, here, 0, False, _winapi.DUPLICATE_SAME_ACCESS))
    with suppress(ConnectionError):
        write(control, _PID.pack(os.getpid()))
        while True:
            number, incoming, outgoing = _ORDER.unpack(read(control, _ORDER.size))
            yield number, PipeEnd(Handle(incoming), Handle(outgoing)) if incoming else None
