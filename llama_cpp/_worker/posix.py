"""A worker on Linux and macOS. Each line is a pair of sockets, and the control socket carries the worker's end."""

# ruff: noqa: E402
import sys

assert sys.platform != "win32"  # elsewhere, type checkers stop here

import os
import resource
import signal
import socket
import struct
import subprocess
import weakref
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from .._locks import fork_safe_lock
from .._python import child_command, child_options

_ORDER = struct.Struct("=?Q")  # whether it opens the line or cancels its call, and the line's number
# A host that embeds Python may not ignore SIGPIPE.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_SECONDS_BETWEEN_CHECKS = 0.5
_children: "weakref.WeakSet[Child]" = weakref.WeakSet()


class SocketEnd:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever default timeout the program has set
        self._socket = end
        self._reader = open(end.fileno(), "rb", closefd=False)  # noqa: SIM115  the socket owns the descriptor

    def write(self, data: bytes) -> None:
        if self._socket.fileno() < 0:  # as in a forked child
            raise BrokenPipeError
        self._socket.sendall(data, _NO_SIGNAL)

    def read(self, length: int) -> bytes:
        return self._reader.read(length) if self._socket.fileno() >= 0 else b""

    def hang_up(self, seconds: float) -> None:
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(seconds)
        while self._socket.recv(2**16):
            pass

    def close(self) -> None:
        self._socket.close()


class Child:
    """The worker, as its caller holds it."""

    def __init__(self, output: IO[bytes], environment: dict[str, str]) -> None:
        self._ends: weakref.WeakSet[SocketEnd] = weakref.WeakSet()
        self._reaping = fork_safe_lock()
        self._control, theirs = socket.socketpair()
        with theirs:
            try:
                self._control.setblocking(True)
                command = child_command("worker", theirs.fileno(), os.getpid())
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    **child_options(command, environment),
                )
            except BaseException:
                self._control.close()
                raise
        self.pid = self._process.pid
        _children.add(self)

    def open(self, number: int) -> SocketEnd:
        """If the worker is dead, the first read finds the line closed."""
        ours, theirs = socket.socketpair()
        self._ends.add(end := SocketEnd(ours))
        try:
            with theirs, suppress(OSError):
                rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [theirs.fileno()])
                self._control.sendmsg([_ORDER.pack(True, number)], [rights], _NO_SIGNAL)
        except BaseException:
            end.close()
            raise
        return end

    def cancel(self, number: int) -> None:
        with suppress(OSError):
            self._control.send(_ORDER.pack(False, number), _NO_SIGNAL | socket.MSG_DONTWAIT)

    def has_ended(self) -> bool:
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

    def kill(self) -> None:
        with self._reaping, suppress(ProcessLookupError):
            if not self.has_ended():
                os.kill(self.pid, signal.SIGKILL)

    def ending(self) -> tuple[str, int | None]:
        """How it ended, in words, and the signal if it was one."""
        if (status := self._process.returncode or 0) >= 0:
            return f"exited with status {status}.", None
        name = next((known.name for known in signal.Signals if known == -status), -status)
        hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
        return f"was ended by {name}.{hint}", -status

    def close(self) -> None:
        self._control.close()

    def _disown(self) -> None:
        """In a forked child, whose copies of the sockets would keep the worker from seeing its caller hang up."""
        self._process.returncode = self._process.returncode or 0
        self._control.close()
        for end in self._ends:
            end.close()


def orders(control_fd: int, parent: int) -> Iterator[tuple[int, SocketEnd | None]]:
    """In the worker, while its caller lives: a line's number with its end, or with None to cancel its call."""
    # Each open call takes a descriptor, and the caller may raise its own limit later.
    with suppress(ValueError, OSError):  # macOS refuses an infinite one
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    control = socket.socket(fileno=control_fd)
    control.set_inheritable(False)
    control.settimeout(_SECONDS_BETWEEN_CHECKS)
    # The socket closes with the caller, unless a process that native code forked from it holds a copy.
    while os.getppid() == parent:
        try:
            message, ends, _, _ = socket.recv_fds(control, _ORDER.size, 1)
        except TimeoutError:
            continue
        if not message:
            break
        opens, number = _ORDER.unpack(message)
        yield number, SocketEnd(socket.socket(fileno=ends[0])) if opens else None


def leave(status: int) -> None:
    os._exit(status)


def _disown_all() -> None:
    for child in _children:
        child._disown()


os.register_at_fork(after_in_child=_disown_all)
