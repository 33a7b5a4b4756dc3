"""The worker process: a thread for each call, for as long as its caller lives."""

import _thread
import logging
import signal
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
from .wire import Kind, Line, LineClosed, Opening, pack

if sys.platform == "win32":
    from .windows import leave, orders
else:
    from .posix import leave, orders

_this_thread = threading.local()


def serve(*control: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.logger.addHandler(_LogToCaller())
    log.logger.propagate = False
    service, calls, status = Service(), dict[int, Call](), 0
    try:
        for number, end in orders(*control):
            if end:
                _Answer(Line(end), service, calls, number).begin()
            elif call := calls.get(number):
                call.cancel()
            del end  # the line must close if its thread dies
    except BaseException as error:
        print(repr(error), file=sys.stderr, flush=True)
        status = 1
    finally:
        leave(status)  # without waiting for the threads that compute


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
        with self._lock, closing(self._line.end), suppress(LineClosed):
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
