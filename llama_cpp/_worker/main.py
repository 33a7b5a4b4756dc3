"""The worker process: a thread for each call, for as long as its caller lives."""

import _thread
import logging
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import closing, suppress
from dataclasses import fields
from functools import partial
from operator import attrgetter
from types import GeneratorType
from typing import Any

from .._call import Call
from .._errors import CancelledError, EngineError, OutOfMemoryError
from .._limits import limits
from .._native import log
from .service import Caller, Service
from .wire import CONTROL, Kind, Line, LineClosed, Opening, pack

_SECONDS_BETWEEN_CHECKS = 0.5
_this_thread = threading.local()


def serve(control_fd: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Each open call takes a descriptor, and the caller may raise its own limit later.
    with suppress(ValueError, OSError):  # macOS refuses an infinite one
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    log.logger.addHandler(_LogToCaller())
    log.logger.propagate = False
    control, service = socket.socket(fileno=control_fd), Service()
    control.set_inheritable(False)
    control.settimeout(_SECONDS_BETWEEN_CHECKS)
    calls: dict[int, Call] = {}
    status = 0
    try:
        # The socket closes with the caller, unless a process that native code forked from it holds a copy.
        while os.getppid() == parent:
            try:
                message, ends, _, _ = socket.recv_fds(control, CONTROL.size, 1)
            except TimeoutError:
                continue
            if not message:
                break
            opens, number = CONTROL.unpack(message)
            if opens:
                _Answer(Line(socket.socket(fileno=ends[0])), service, calls, number).begin()
            elif call := calls.get(number):
                call.cancel()
    except BaseException as error:
        print(repr(error), file=sys.stderr, flush=True)
        status = 1
    finally:
        os._exit(status)  # without waiting for the threads that compute


class _Answer:
    """One call, from the worker's side."""

    def __init__(self, line: Line, service: Service, calls: dict[int, Call], number: int) -> None:
        self._line, self._service, self._calls, self._number = line, service, calls, number
        self._call = calls[number] = Call()
        # Whichever thread runs a step also runs its requests' callbacks, and so uses their lines.
        self._lock, self._is_listening = threading.RLock(), True

    def begin(self) -> None:
        try:
            # `Thread.start` would wait for ever if the thread dies for lack of memory. This way its line closes.
            _thread.start_new_thread(self._run, ())
        except RuntimeError as error:
            self._end("error", OutOfMemoryError(f"The worker cannot start a thread: {error}."))

    def _run(self) -> None:
        try:
            _this_thread.answer = self
            result = self._work(self._line.receive())
        except BaseException as error:
            self._end("error", error)
        else:
            self._end("result", result)

    def log(self, record: logging.LogRecord) -> None:
        with self._lock, suppress(LineClosed):
            if self._is_listening:
                self._line.send(("log", record.name, record.levelno, record.getMessage()))

    def _work(self, opening: Opening) -> Any:
        for field in fields(limits):
            setattr(limits, field.name, getattr(opening.limits, field.name))
        log.logger.setLevel(opening.log_level)
        log.set_filters(opening.log_filters)
        self._call.thread = -opening.thread  # unlike that of any thread here
        self._heed(opening.is_cancelled)
        caller = Caller(self._call, lambda callback: partial(self._call_back, callback.name))
        result = attrgetter(opening.method)(self._service)(caller, *opening.arguments)
        del opening  # with its pictures
        if not isinstance(result, GeneratorType):
            return result
        with closing(result):
            sent = None
            while True:
                try:
                    item = result.send(sent)
                except StopIteration as end:
                    return end.value
                with self._lock:
                    self._is_listening = False
                    sent = self._ask("item", item)
                    self._is_listening = True

    def _call_back(self, name: str, *arguments: object) -> Any:
        with self._lock:
            if not self._is_listening:
                raise CancelledError("The request was cancelled.")
            return self._ask("callback", name, arguments)

    def _ask(self, *message: object) -> Any:
        self._line.send(message)
        value, is_cancelled = self._line.receive()
        self._heed(is_cancelled)
        return value

    def _heed(self, is_cancelled: bool) -> None:
        if is_cancelled and not self._call.cancelled:
            self._call.cancel()

    def _end(self, kind: Kind, value: object) -> None:
        del self._calls[self._number]
        with self._lock, self._line.socket, suppress(LineClosed):
            self._is_listening = False
            try:
                data = pack((kind, value))
            except MemoryError:
                data = pack(("error", OutOfMemoryError("The worker has no memory left to send its result.")))
            except Exception as error:
                data = pack(("error", EngineError(f"The worker cannot send {value!r:.200}: {error}.")))
            self._line.send_packed(data)


class _LogToCaller(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock, so that a caller who is slow to read holds up no other."""
        if answer := getattr(_this_thread, "answer", None):
            answer.log(record)
        else:
            print(record.getMessage(), file=sys.stderr)
        return True
