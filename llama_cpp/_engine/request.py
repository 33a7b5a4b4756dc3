"""One generation: its tokens, where it is in its life, who reads it, and all that it has allocated."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from .._call import Call
from .._native.context import Floats, Ids
from .adapters import Adapters
from .drafts import Speculation
from .logprobs import TokenScore
from .picker import Picker
from .prompt import MediaSpan, Prompt
from .sequence import Sequence


class State(Enum):
    """Only the scheduler changes it: QUEUED, RUNNING, any number of times SUSPENDED and RUNNING, and RETIRED."""

    QUEUED = "has never had a sequence"
    RUNNING = "holds a sequence"
    SUSPENDED = "gave its sequence to another request"
    RETIRED = "has ended, and holds nothing"


class Reading(Enum):
    PAUSED = "is not waiting for a token"
    STANDING_BY = "waits for a token, and is woken to run a step when nobody else does"
    STEPPING = "waits for a token, and runs a step or found nothing to do in its last"


@dataclass(eq=False)
class Reader:
    """The thread that takes a request's tokens."""

    thread: int = field(default_factory=threading.get_ident)
    state: Reading = Reading.PAUSED
    paused_at: float = field(default_factory=time.monotonic)
    wakeups: SimpleQueue[None] = field(default_factory=SimpleQueue)
    # It has computed since it last waited, and so has a team of OpenMP threads to dismiss.
    has_team: bool = False

    @property
    def is_main_thread(self) -> bool:
        return self.thread == threading.main_thread().ident

    def wake(self) -> None:
        if self.wakeups.empty():
            self.wakeups.put(None)


@dataclass
class Policy:
    """How a request is to be run."""

    max_tokens: int | None = None
    # How many tokens may be made before the reader asks for them.
    lookahead: int = 0
    # How many to gather before waking the reader. Each wake-up may hand the next step to another thread.
    portion: int = 1
    # It goes on from what sequence 0 holds, as `eval` does.
    continues: bool = False
    # `eval` on an embedding context leaves embeddings for the raw API to read.
    wants_embeddings: bool = False
    # Another request follows at once on the same thread, so its compute threads stay.
    keeps_team: bool = False


class Swapped(NamedTuple):
    """The sequence of a suspended request, so that it resumes exactly and at once."""

    state: bytes
    n: int
    logits: Floats | None
    # With `logits_all`: the sequence's rows of `scores`, which are none for any sequence but 0.
    scores: Floats | None


class Effort(NamedTuple):
    """What a request has cost up to some token."""

    seconds: float = 0.0
    n_drafted: int = 0
    n_accepted: int = 0


@dataclass(eq=False)
class Report:
    """What a request tells beside its tokens."""

    # Set once, from any thread. The next step then retires the request.
    finish: str | None = None
    cached_tokens: int = 0
    scores: deque[TokenScore] = field(default_factory=deque)
    # One for each prompt token after the first; None unless they were asked for.
    prompt_scores: list[TokenScore] | None = None
    # Of the steps in which it was running. A wait for a sequence or for its reader is not among them.
    seconds: float = 0.0
    # The effort up to each pick. The request may have run ahead of its reader, and beyond a stop string.
    efforts: list[Effort] = field(default_factory=list)


class Request:
    def __init__(
        self, ids: Ids, spans: list[MediaSpan], capacity: int, adapters: Adapters, call: Call, policy: Policy
    ) -> None:
        self.spans, self.adapters, self.call, self.policy = spans, adapters.for_prompt(ids), call, policy
        self.state, self.reader, self.report = State.QUEUED, Reader(), Report()
        self.ids: Ids = np.empty(capacity + 1, np.intc)
        self.n = self.n_prompt = len(ids)
        self.ids[: self.n] = ids
        self.output: deque[int] = deque()
        self.error: BaseException | None = None

        self.sequence: Sequence | None = None  # while RUNNING
        self.swapped: Swapped | None = None  # while SUSPENDED, if it is within `limits.swap_bytes`
        self.checkpoints_due: list[int] = []
        self.timed_since: float | None = None  # during a step that may work on it
        self.on_progress: Callable[[int, int], object] | None = None  # until it has been told of the whole prompt
        self.n_told = -1

        # What `release` frees. Without a picker the request ends once its prompt is evaluated.
        self.prompt = Prompt([])
        self.picker: Picker | None = None
        self.speculation: Speculation | None = None

    @property
    def ended(self) -> bool:
        return self.report.finish is not None or self.call.cancelled

    @property
    def served(self) -> bool:
        return len(self.output) >= self.policy.portion or self.ended

    @property
    def awaited(self) -> bool:
        return self.reader.state is not Reading.PAUSED and not self.served

    @property
    def active(self) -> bool:
        return not self.ended and len(self.output) < max(self.policy.lookahead, self.reader.state is not Reading.PAUSED)

    @property
    def can_pick(self) -> bool:
        """Whether the logits for its next token are at hand."""
        if not (sequence := self.sequence):
            return False
        return bool(sequence.ahead) if sequence.n < self.n else sequence.logits is not None

    @property
    def adapters_now(self) -> Adapters:
        """Those for the next cell to evaluate."""
        return self.adapters.at(self.sequence.n if self.sequence else 0)

    @property
    def tokens_left(self) -> int | None:
        return self.policy.max_tokens and self.n_prompt + self.policy.max_tokens - self.n

    @property
    def reusable(self) -> int:
        """A prompt token that is still to be scored has to be evaluated again."""
        scores = self.report.prompt_scores
        return self.n if scores is None or len(scores) >= self.n_prompt - 1 else len(scores)

    def shared_with(self, sequence: Sequence) -> int:
        """How many of the sequence's leading cells it could take over."""
        return sequence.shared_with(self.ids[: self.reusable], self.adapters.tag)

    def next_span(self, cell: int) -> MediaSpan | None:
        if self.spans and cell < self.spans[-1].end:
            return next(span for span in self.spans if span.end > cell)
        return None

    @property
    def n_evaluated(self) -> int:
        """Of its prompt. It falls when the request is suspended."""
        if self.n > self.n_prompt or self.report.finish == "stop":
            return self.n_prompt
        return min(sequence.n, self.n_prompt - 1) if (sequence := self.sequence) else 0

    def count_time(self) -> None:
        if (since := self.timed_since) is not None and self.state is State.RUNNING:
            self.timed_since = now = time.perf_counter()
            self.report.seconds += now - since

    def extend(self, picked: list[int]) -> None:
        self.insert(picked)
        self.report.efforts += [self.effort()] * len(picked)

    def effort(self) -> Effort:
        self.count_time()
        drafts = self.speculation.tally(self.ids[: self.n]) if self.speculation else (0, 0)
        return Effort(self.report.seconds, *drafts)

    def insert(self, tokens: list[int]) -> None:
        self.ids[self.n : self.n + len(tokens)] = tokens
        self.n += len(tokens)

    def end(self, reason: str, error: BaseException | None = None) -> None:
        if self.report.finish is None:
            self.count_time()
            self.error, self.report.finish = error, reason
        self.reader.wake()

    def take_error(self) -> BaseException | None:
        """Its traceback refers to this request, so the request must not keep it."""
        error, self.error = self.error, None
        return error

    def release(self) -> None:
        """Free all that the request holds. Every ending comes through here."""
        self.end("abort")
        if self.picker:
            self.picker.close()
        if self.speculation:
            self.speculation.close(self.ids[: self.n])
        self.prompt.close()
        self.picker = self.speculation = self.swapped = None
