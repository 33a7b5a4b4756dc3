"""One generation: its tokens, how the next is picked, and all that it has allocated."""

import threading
import time
from collections import deque
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from .._native.context import Floats, Ids
from .adapters import Adapters
from .drafts import Speculation
from .logprobs import TokenScore
from .picker import Picker
from .prompt import MediaSpan, Prompt
from .scope import Scope
from .sequence import Sequence


class Swapped(NamedTuple):
    """The sequence of a request that had to give way, so that it resumes exactly and at once."""

    state: bytes
    n: int
    logits: Floats | None


@dataclass(eq=False)
class Report:
    """What a completion learns from its request beside the tokens, which alone pass through `Llama.generate`."""

    finish: str | None = None
    cached_tokens: int | None = None
    scores: deque[TokenScore] = field(default_factory=deque)
    # One for each prompt token after the first; None unless they were asked for.
    prompt_scores: list[TokenScore] | None = None


class Request:
    def __init__(self, prompt: Prompt, spans: list[MediaSpan], capacity: int, adapters: Adapters, scope: Scope) -> None:
        self.prompt, self.spans, self.adapters, self.scope = prompt, spans, adapters, scope
        self.ids: Ids = np.empty(max(capacity, len(prompt)) + 1, np.intc)
        self.n = self.n_prompt = len(prompt)
        self.ids[: self.n] = prompt
        # Without a picker the request ends once its prompt is evaluated.
        self.picker: Picker | None = None
        self.speculation: Speculation | None = None
        self.ends_at: int | None = None
        # How many tokens may be made before the consumer asks for them.
        self.lookahead = 0
        # How many to gather before waking the consumer. Each wake-up may hand the next step to another thread.
        self.portion = 1
        self.on_sequence_zero = False
        self.keeps_adapters = False
        # `eval` on an embedding context leaves embeddings for the raw API to read.
        self.wants_embeddings = False
        self.report = Report()

        self.sequence: Sequence | None = None
        self.swapped: Swapped | None = None
        self.checkpoints_due: list[int] = []
        self.is_picking = False

        self.output: deque[int] = deque()
        self.error: BaseException | None = None
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self.wanted = False
        self.standing_by = False
        # Whether its thread has computed since it last waited, and whether another such request follows at once.
        self.has_team = self.is_brief = False
        self.thread = threading.get_ident()
        self.paused_at = time.monotonic()

    @property
    def ended(self) -> bool:
        return self.report.finish is not None or self.scope.cancelled

    @property
    def served(self) -> bool:
        return len(self.output) >= self.portion or self.ended

    @property
    def active(self) -> bool:
        return not self.ended and len(self.output) < max(self.lookahead, self.wanted)

    @property
    def reusable(self) -> int:
        """A prompt token that is still to be scored has to be evaluated again."""
        scores = self.report.prompt_scores
        return self.n if scores is None or len(scores) >= self.n_prompt - 1 else len(scores)

    def next_span(self, cell: int) -> MediaSpan | None:
        if self.spans and cell < self.spans[-1].end:
            return next(span for span in self.spans if span.end > cell)
        return None

    def extend(self, tokens: "Ids | list[int]") -> None:
        self.ids[self.n : self.n + len(tokens)] = tokens
        self.n += len(tokens)

    def wake(self) -> None:
        if self.wakeups.empty():
            self.wakeups.put(None)

    def end(self, reason: str, error: BaseException | None = None) -> None:
        if self.report.finish is None:
            self.error, self.report.finish = error, reason
        self.wake()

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
