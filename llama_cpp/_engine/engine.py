"""Lets any number of threads share one model. There is no worker: whoever waits for a token runs the next step."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from collections.abc import Sequence as Listing
from queue import Empty
from typing import TypeVar

import numpy as np

from .._errors import ClosedError, ContextLengthError, EngineError, InvalidArgumentError
from .._limits import limits
from .._native.context import Context, Ids
from .._native.handle import closed_error
from .._native.process import dismiss_threads
from .._native.projector import Bitmap, Projector, Text
from .adapters import Adapters, AdapterShelf
from .prompt import MediaSpan, Prompt
from .request import Request
from .runner import Runner
from .scheduler import PATIENCE_SECONDS
from .scope import Scope, current_scope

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
        self._scopes: set[weakref.ref[Scope]] = set()
        _engines.add(self)

    @property
    def closed(self) -> bool:
        return self._stopped or self.context.handle.closed

    def media_prompt(self, projector: Projector, parts: Listing[Text | Bitmap], add_special: bool) -> Prompt:
        return Prompt.with_media(projector, parts, add_special)

    def begin_call(self) -> Scope:
        self.check_callable()
        return self.watch(current_scope())

    def watch(self, scope: Scope) -> Scope:
        """Let `abort` and `close` reach the scope."""
        self._scopes.add(weakref.ref(scope, self._scopes.discard))
        return scope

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

    def check_text_may_fit(self, length: int) -> None:
        """Tokenizing cannot be interrupted, and takes some 30 bytes of memory a character."""
        if length > self.runner.capacity * limits.prompt_characters_per_cell:
            raise ContextLengthError(
                f"Requested tokens (a text of {length} characters) exceed context window of {self.runner.capacity}. "
                "Shorten the prompt, or raise n_ctx or limits.prompt_characters_per_cell."
            )

    def new_request(self, prompt: Prompt, scope: Scope, adapters: Adapters) -> Request:
        """The request owns the prompt from here on, and must be passed to `run`."""
        self.check_callable()
        self.check_generates()
        if not prompt:
            raise InvalidArgumentError("The prompt is empty. Give at least one token.")
        spans = list(prompt.media) or self._spans_in_memory(prompt)
        for start, end in zip((0, *(s.end for s in spans)), (*(s.start for s in spans), len(prompt)), strict=True):
            self.model.checked_tokens(prompt[start:end])
        if len(prompt) > self.runner.capacity:
            raise self.runner.context_full(len(prompt))
        return Request(prompt, spans, self.runner.capacity, adapters, scope)

    def request_for_ids(self, ids: Ids, spans: list[MediaSpan], scope: Scope) -> Request:
        """For ids that are checked already. Unlike a list, an array costs next to nothing however long it is."""
        self.check_callable()
        self.check_generates()
        if len(ids) > self.runner.capacity:
            raise self.runner.context_full(len(ids))
        request = Request(Prompt(), spans, self.runner.capacity, self.adapters.mix(), scope)
        request.extend(ids)
        request.n_prompt, request.is_brief = request.n, True
        return request

    def run(
        self, request: Request, prepare: Callable[[], None] = lambda: None
    ) -> Generator[int, Iterable[int] | None, None]:
        """The request's tokens, after `prepare` has equipped it. Tokens sent in join its sequence."""
        stop = _stopper(self, request)
        try:
            prepare()
            request.scope.on_cancel.add(stop)
            self.scheduler.waiting.append(request)
            while (token := self._next_token(request)) is not None:
                if (sent := (yield token)) is not None:
                    self._insert(request, sent)
        finally:
            # No call comes before these, so that Ctrl-C cannot keep the request from being retired.
            request.report.finish = request.report.finish or "abort"
            self._untidy = True
            request.scope.on_cancel.discard(stop)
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
        for reference in tuple(self._scopes):
            if scope := reference():
                scope.cancel()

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

    def _stop_if_forked_mid_step(self) -> None:
        """The thread that was in the step does not exist in this process, and has left it half done."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._stopped, self._lock, self._lock_owner = True, threading.RLock(), None
        self._turnstile = threading.Lock()

    def _next_token(self, request: Request) -> int | None:
        self.check_callable()
        request.thread = threading.get_ident()
        try:
            request.wanted = not request.output
            while request.wanted and not request.served:
                request.standing_by = True
                if self._try_locked(request):
                    request.has_team = True
                else:
                    _leave_computing(request)
                    with contextlib.suppress(Empty):
                        request.wakeups.get(timeout=PATIENCE_SECONDS / 2)
                self.check_open()
        finally:
            request.paused_at, request.wanted = time.monotonic(), False
        # After an abort, tokens that were only being gathered still belong to the text so far.
        if request.scope.cancelled and not (request.portion > 1 and request.output):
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
        while (caller or self._untidy) and self._lock_owner != threading.get_ident() and not self._turnstile.locked():
            try:
                if not self._lock.acquire(blocking=False):
                    return progressed
                try:
                    self._lock_owner = threading.get_ident()
                    if caller:
                        caller.standing_by = False
                        if self._untidy:
                            self._tidy()
                        progressed = self.runner.step(caller)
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
        for request in self.scheduler.requests():
            if request.standing_by and request.wanted and not request.served:
                request.wake()
                break
        return progressed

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
        if ended and (next_up := next((request for request in tuple(self.scheduler.waiting) if request.wanted), None)):
            next_up.standing_by = True
        if closed:
            self.runner.encoder_cache.clear()
            self.runner.drop_scores()
            for sequence in self.scheduler.sequences:
                sequence.forget_from(0)

    def _insert(self, request: Request, tokens: Iterable[int]) -> None:
        ids = self.model.checked_tokens(tokens)
        if request.n + len(ids) > self.runner.capacity:
            raise self.runner.context_full(request.n + len(ids))
        request.extend(ids.tolist())

    def _spans_in_memory(self, prompt: Prompt) -> list[MediaSpan]:
        """The media of sequence 0 that a program has copied from `input_ids` into its prompt."""
        ids = self.sequence.ids
        return [s for s in tuple(self.sequence.spans) if np.array_equal(ids[s.start : s.end], prompt[s.start : s.end])]


def _leave_computing(request: Request) -> None:
    if request.has_team and not request.is_brief:
        request.has_team = False
        dismiss_threads()


def _stopper(engine: Engine, request: Request) -> Callable[[], None]:
    def stop() -> None:
        request.wake()
        engine.interrupt_if_unwanted()

    return stop


def _after_fork() -> None:
    for engine in _engines:
        engine._stop_if_forked_mid_step()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
