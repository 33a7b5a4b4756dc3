"""Lets any number of threads share one model. There is no worker: whoever waits for a token runs the next step."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from queue import Empty
from typing import TypeVar

import numpy as np

from .._call import Call
from .._errors import ClosedError, EngineError, InvalidArgumentError
from .._native.context import Context, Ids
from .._native.handle import closed_error
from .._native.process import dismiss_threads
from .adapters import Adapters, AdapterShelf
from .prompt import MediaSpan, Prompt
from .request import Policy, Reading, Request
from .runner import Runner
from .scheduler import PATIENCE_SECONDS

_Result = TypeVar("_Result")
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    def __init__(self, context: Context, n_parallel: int = 1, logits_all: bool = False) -> None:
        self.context, self.model, self.n_parallel = context, context.model, n_parallel
        self.runner = Runner(context, n_parallel, logits_all)
        self.scheduler = self.runner.scheduler
        self.sequence = self.scheduler.sequences[0]
        self.adapters = AdapterShelf(self.model)
        self._lock = threading.RLock()
        self._turnstile = threading.Lock()
        self._lock_owner: int | None = None
        self._untidy = self._stopped = False
        self._calls: set[weakref.ref[Call]] = set()
        _engines.add(self)

    @property
    def closed(self) -> bool:
        return self._stopped or self.context.handle.closed

    def watch(self, call: Call) -> Call:
        """Let `abort` and `close` reach the call."""
        self._calls.add(weakref.ref(call, self._calls.discard))
        return call

    def check_callable(self) -> None:
        self.check_open()
        if self._lock_owner == threading.get_ident():
            raise EngineError("A callback cannot run or change the model that is calling it. Use another instance.")

    def check_has_weights(self) -> None:
        if self.model.vocab_only:
            raise EngineError("This model was loaded with vocab_only=True, so it can only tokenize.")

    def check_generates(self) -> None:
        self.check_has_weights()
        if not (self.context.has_memory and self.context.is_causal) or self.model.has_encoder:
            raise EngineError("This is an embedding or encoder model, and cannot generate text. Use embed().")

    def new_request(self, prompt: Prompt, call: Call, adapters: Adapters, policy: Policy) -> Request:
        """The request takes over the prompt's media, and must be passed to `run`."""
        self.check_callable()
        self.check_generates()
        if not (ids := prompt.ids):
            raise InvalidArgumentError("The prompt is empty. Give at least one token.")
        spans = list(prompt.media) or self._spans_in_memory(ids)
        for start, end in zip((0, *(s.end for s in spans)), (*(s.start for s in spans), len(ids)), strict=True):
            self.model.checked_tokens(ids[start:end])
        request = self.request_for_ids(np.array(ids, np.intc), spans, call, adapters, policy)
        request.prompt = prompt.take()
        return request

    def request_for_ids(
        self, ids: Ids, spans: list[MediaSpan], call: Call, adapters: Adapters, policy: Policy
    ) -> Request:
        """For ids that are checked already. Unlike a list, an array costs next to nothing however long it is."""
        self.check_callable()
        self.check_generates()
        if len(ids) > self.runner.capacity:
            raise self.runner.context_full(len(ids))
        return Request(ids, spans, self.runner.capacity, adapters, call, policy)

    def run(
        self, request: Request, prepare: Callable[[], None] = lambda: None
    ) -> Generator[int, Iterable[int] | None, None]:
        """The request's tokens, after `prepare` has equipped it. Tokens sent in join its sequence."""
        stop = _stopper(self, request)
        try:
            prepare()
            request.call.on_cancel.add(stop)
            self.scheduler.waiting.append(request)
            while (token := self._next_token(request)) is not None:
                if (sent := (yield token)) is not None:
                    self._insert(request, sent)
        finally:
            # No call comes before these, so that Ctrl-C cannot keep the request from being retired.
            request.report.finish = request.report.finish or "abort"
            self._untidy = True
            request.call.on_cancel.discard(stop)
            request.take_error()
            if request in self.scheduler.requests():
                self.interrupt_if_unwanted()
                self._try_locked(None)
            else:
                request.release()
            _leave_computing(request)

    def exclusively(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        """Call `work` between two steps. It is no context manager, since Ctrl-C could leave one holding the locks."""
        self.check_callable()
        try:
            with self._turnstile, self._lock:
                try:
                    self._lock_owner = threading.get_ident()
                    self.check_open()
                    return work(*arguments)
                finally:
                    self._lock_owner = None
        finally:
            self._try_locked(None)

    def check_open(self) -> None:
        if self.closed:
            raise closed_error("model")

    def vacate(self, *, keep_sequence_zero: bool = False) -> None:
        """Within `exclusively`: swap out every running request, and empty the sequences."""
        for sequence in self.scheduler.sequences[keep_sequence_zero:]:
            self.runner.suspend(sequence)
            self.runner.memory.clear(sequence)

    def abort(self) -> None:
        for reference in tuple(self._calls):
            if call := reference():
                call.cancel()

    def interrupt_if_unwanted(self) -> None:
        in_flight = self.runner.in_flight
        if in_flight and all(request.ended for request in in_flight):
            self.context.cancel.set()

    def stop(self) -> None:
        """Make the calls in flight, and all later ones, raise."""
        self._stopped = True
        self.abort()

    def close(self) -> None:
        self.stop()
        self.model.close()
        self._untidy = True
        self._try_locked(None)

    def _after_fork(self) -> None:
        """Only the thread that forked exists in this process. Another may have left a step half done."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._stopped, self._lock, self._lock_owner = True, threading.RLock(), None
        self._turnstile = threading.Lock()
        for request in self.scheduler.requests():
            if request.reader.state is not Reading.PAUSED and request.reader.thread != threading.get_ident():
                request.report.finish, self._untidy = "abort", True

    def _next_token(self, request: Request) -> int | None:
        self.check_callable()
        reader = request.reader
        reader.thread = request.call.thread or threading.get_ident()
        try:
            needs_more = not request.output
            while needs_more and not request.served:
                if request.on_progress is not None and _tell_progress(request):
                    continue
                reader.state = Reading.STANDING_BY
                if self._try_locked(request):
                    reader.has_team = True
                else:
                    _leave_computing(request)
                    with contextlib.suppress(Empty):
                        reader.wakeups.get(timeout=PATIENCE_SECONDS / 2)
                self.check_open()
        finally:
            reader.paused_at, reader.state = time.monotonic(), Reading.PAUSED
        if request.on_progress is not None and _tell_progress(request):
            self.check_open()
        # After an abort, tokens that were only being gathered still belong to the text so far.
        if request.call.cancelled and not (request.policy.portion > 1 and request.output):
            self.check_open()
            request.report.finish = "abort"
        elif request.output:
            return request.output.popleft()
        elif request.error:
            raise request.take_error() or EngineError()
        return None

    def _try_locked(self, caller: Request | None) -> bool:
        """Run a step for `caller`, and retire ended requests, unless someone else is at it. True if a step ran.

        It never waits, because the cycle collector may get here from anywhere, by finalizing a stream.
        """
        progressed = False
        defers = bool(caller and caller.reader.is_main_thread and self._other_steppers())
        caller = None if defers else caller
        while (caller or self._untidy) and self._lock_owner != threading.get_ident() and not self._turnstile.locked():
            try:
                if not self._lock.acquire(blocking=False):
                    return progressed
                try:
                    self._lock_owner = threading.get_ident()
                    if caller:
                        caller.reader.state = Reading.STEPPING
                        if self._untidy:
                            self._tidy()
                        progressed = self._timed_step(caller)
                finally:
                    try:
                        self._tidy()
                    finally:
                        self._lock_owner = None
            finally:
                # An interrupt may come right after acquire(), so release on every path.
                try:  # noqa: SIM105
                    self._lock.release()
                except RuntimeError:
                    pass
            caller = None
        for request in self._other_steppers() or self.scheduler.requests():
            if request.awaited and (defers or request.reader.state is Reading.STANDING_BY):
                request.reader.wake()
                break
        return progressed

    def _timed_step(self, caller: Request) -> bool:
        requests, now = self.scheduler.requests(), time.perf_counter()
        for request in requests:
            request.timed_since = now if request.active else None
        try:
            return self.runner.step(caller)
        finally:
            for request in requests:
                request.count_time()
                request.timed_since = None

    def _other_steppers(self) -> list[Request]:
        """The main thread picks only its own tokens (see `Runner`), so it leaves the steps to these threads."""
        requests = self.scheduler.requests() if self.n_parallel > 1 else ()
        return [request for request in requests if request.awaited and not request.reader.is_main_thread]

    def _tidy(self) -> None:
        self._untidy = False
        closed = self.closed
        ended = [request for request in self.scheduler.requests() if request.ended or closed]
        for request in ended:
            request.release()
            sequence = request.sequence
            self.scheduler.retire(request, time.monotonic())
            if sequence:
                with contextlib.suppress(ClosedError):
                    self.runner.memory.drop_draft(sequence)
        if ended and (next_up := next((request for request in tuple(self.scheduler.waiting) if request.awaited), None)):
            next_up.reader.wake()
        if closed:
            self.runner.encoder_cache.clear()
            self.runner.drop_scores()
            for sequence in self.scheduler.sequences:
                sequence.forget_from(0)

    def _insert(self, request: Request, tokens: Iterable[int]) -> None:
        ids = self.model.checked_tokens(tokens)
        if request.n + len(ids) > self.runner.capacity:
            raise self.runner.context_full(request.n + len(ids))
        request.insert(ids.tolist())

    def _spans_in_memory(self, prompt: list[int]) -> list[MediaSpan]:
        """The media of sequence 0 that a program has copied from `input_ids` into its prompt."""
        ids = self.sequence.ids
        return [s for s in tuple(self.sequence.spans) if np.array_equal(ids[s.start : s.end], prompt[s.start : s.end])]


def _tell_progress(request: Request) -> bool:
    """On the reader's thread and between steps, so that the callback may do all that a reader of a stream may."""
    done, tell = request.n_evaluated, request.on_progress
    if tell is None or done <= request.n_told or request.call.cancelled:
        return False
    request.n_told, request.on_progress = done, tell if done < request.n_prompt else None
    request.reader.paused_at, request.reader.state = time.monotonic(), Reading.PAUSED
    tell(done, request.n_prompt)
    return True


def _leave_computing(request: Request) -> None:
    if request.reader.has_team and not request.policy.keeps_team:
        request.reader.has_team = False
        dismiss_threads()


def _stopper(engine: Engine, request: Request) -> Callable[[], None]:
    def stop() -> None:
        request.reader.wake()
        engine.interrupt_if_unwanted()

    return stop


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
