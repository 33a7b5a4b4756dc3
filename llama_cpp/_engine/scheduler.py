"""Decides which request gets which sequence, and what goes into the next batch. It does no native work."""

from collections import deque
from typing import NamedTuple

from .request import Request, State
from .sequence import Sequence, common_prefix

# A reader that has not asked for a token this long loses its sequence to a waiting request.
PATIENCE_SECONDS = 0.25
# Prompt tokens in a batch that also carries running streams.
_SHARED_PROMPT_SLICE = 256
_WORTH_SHARING = 8
_WORTH_WAITING_FOR = 32


class Placement(NamedTuple):
    request: Request
    sequence: Sequence
    donor: Sequence | None


class Plan(NamedTuple):
    tokens: list[tuple[Request, int]]
    media: Request | None


class Scheduler:
    def __init__(self, n_parallel: int, n_ctx: int, n_batch: int, *, shares_cells: bool) -> None:
        self.sequences = [Sequence(index, n_ctx) for index in range(n_parallel)]
        self.waiting: deque[Request] = deque()
        # In order of admission: the oldest is the last to be pre-empted.
        self.running: list[Request] = []
        self.holders: dict[Sequence, Request] = {}
        self._n_ctx, self._n_batch, self._shares_cells = n_ctx, n_batch, shares_cells
        self._crowded = False
        self._turn = 0
        # The request that found the model idle, and the seconds for which it goes ahead of the others' media.
        self._leader: Request | None = None
        self._head_start = 0.0

    def change_context(self, n_ctx: int, n_batch: int) -> None:
        self._n_ctx, self._n_batch = n_ctx, n_batch
        for sequence in self.sequences:
            sequence.change_context(n_ctx)

    def requests(self) -> tuple[Request, ...]:
        return (*self.running, *self.waiting)

    def next_placement(self, caller: Request, now: float) -> Placement | None:
        """The next waiting request that can start. Its sequence may first have to be taken from a paused one."""
        # The main thread picks only for its own call, so a paused request gets no further than its next logits.
        stalls = caller.reader.is_main_thread
        moving = [
            other for other in self.running if other.awaited or (other.active and not (stalls and other.can_pick))
        ]
        for request in tuple(self.waiting):
            if not (request.awaited if stalls else request.active) or self._prefix_is_coming(request):
                continue
            # Alone, a request runs on its reader's thread only, and so do its callbacks.
            if len(self.sequences) == 1 and request is not caller:
                return None
            sequence = self._sequence_for(request, moving, now)
            if sequence is None or not self._has_room(request, moving):
                return None
            return Placement(request, sequence, self._donor(request, sequence))
        return None

    def place(self, request: Request, sequence: Sequence) -> None:
        self.holders[sequence], request.sequence, request.state = request, sequence, State.RUNNING
        if not any(other.active for other in self.running):
            self._leader, self._head_start = request, 0.0
        self.running.append(request)
        self.waiting.remove(request)

    def suspend(self, request: Request) -> None:
        self.waiting.appendleft(request)
        self._vacate(request, State.SUSPENDED)

    def retire(self, request: Request, now: float) -> None:
        if request.sequence:
            request.sequence.last_used = now
            self._crowded = False
        self._vacate(request, State.RETIRED)
        while request in self.waiting:
            self.waiting.remove(request)

    def plan(self, caller: Request) -> Plan:
        ready = [request for request in self.running if request.active and not request.can_pick]
        if len(self.sequences) == 1 and caller not in ready:
            ready = []
        # A batch has one set of adapters, so the sets take turns.
        if len(tags := list(dict.fromkeys(request.adapters_now.weights for request in ready))) > 1:
            self._turn += 1
            ready = [request for request in ready if request.adapters_now.weights == tags[self._turn // 8 % len(tags)]]

        lengths = [(request, _text_ahead(request)) for request in ready]
        tokens = [(request, 1) for request, length in lengths if length == 1][: self._n_batch]
        budget = min(self._n_batch - len(tokens), _SHARED_PROMPT_SLICE if tokens else self._n_batch)
        for request, length in lengths:
            if length > 1 and budget > 0:
                tokens.append((request, min(length, budget)))
                budget -= length
        return Plan(tokens, self._next_media(lengths))

    def spent_on_text(self, seconds: float) -> None:
        self._head_start = max(self._head_start - seconds, 0.0)

    def spent_on_media(self, request: Request, seconds: float) -> None:
        """A chunk of media can take as long as a hundred tokens, so the leader shares time with it and not steps.

        It may answer undisturbed for as long as its own media took, and then for as long as each pause. If every
        request could, they would answer one by one, and not in batches.
        """
        self._head_start = self._head_start + seconds if request is self._leader else max(self._head_start, seconds)

    def victim(self) -> Sequence | None:
        """The sequence to empty when the cells run out: an idle one, else a paused request's, else the newest's."""
        if idle := self._stalest_idle(self.sequences):
            return idle
        if len(self.running) < 2:
            return None
        self._crowded = True
        return min(reversed(self.running), key=lambda request: request.active and not request.can_pick).sequence

    def in_the_way(self, target: Sequence, n_cells: int) -> Sequence | None:
        """An idle sequence to empty, if `target` might otherwise not find that many cells."""
        others = [sequence for sequence in self.sequences if sequence is not target]
        return self._stalest_idle(others) if sum(other.n for other in others) + n_cells >= self._n_ctx else None

    def _next_media(self, lengths: list[tuple[Request, int]]) -> Request | None:
        """Media goes in order of admission, also where text stands between a picture's tiles."""
        for request, length in lengths:
            if length == 0:
                return request
            has_more = request.sequence and request.next_span(request.sequence.n)
            if has_more or (request is self._leader and self._head_start):
                break
        return None

    def _stalest_idle(self, sequences: list[Sequence]) -> Sequence | None:
        idle = [sequence for sequence in sequences if sequence.n and sequence not in self.holders]
        return min(idle, key=lambda sequence: sequence.last_used, default=None)

    def _vacate(self, request: Request, state: State) -> None:
        if sequence := request.sequence:
            del self.holders[sequence]
        request.sequence, request.state = None, state
        if request is self._leader:
            self._leader = None
        if request in self.running:
            self.running.remove(request)

    def _sequence_for(self, request: Request, moving: list[Request], now: float) -> Sequence | None:
        # Sequence 0 would have to compute the rows of `scores` that another sequence did not keep.
        lacks_scores = request.swapped and request.swapped.scores is not None and not len(request.swapped.scores)
        allowed = self.sequences[:1] if request.policy.continues else self.sequences[bool(lacks_scores) :]
        if idle := [sequence for sequence in allowed if sequence not in self.holders]:
            best = max(idle, key=request.shared_with)
            if best.n and request.shared_with(best) * 2 >= best.n:
                return best
            # Most of what the best one holds is another conversation, which may come back.
            return min(idle, key=lambda sequence: (sequence.n > 0, sequence.last_used))
        for sequence in allowed:
            holder = self.holders[sequence]
            if holder not in moving and (
                holder.reader.thread == request.reader.thread or now - holder.reader.paused_at > PATIENCE_SECONDS
            ):
                return sequence
        return None

    def _has_room(self, request: Request, moving: list[Request]) -> bool:
        """A guess that counts shared cells once. When it errs, `victim` makes room."""
        if not moving:
            return True
        if self._crowded:
            return False
        first = moving[0].ids[: moving[0].n]
        others = (*moving[1:], request)
        shared = sum(common_prefix(first, other.ids[: other.n]) for other in others) if self._shares_cells else 0
        return len(first) + sum(other.n for other in others) - shared < self._n_ctx

    def _donor(self, request: Request, sequence: Sequence) -> Sequence | None:
        if not self._shares_cells or request.swapped or request.policy.continues:
            return None
        best = max(self.sequences, key=request.shared_with)
        return best if request.shared_with(best) >= request.shared_with(sequence) + _WORTH_SHARING else None

    def _prefix_is_coming(self, request: Request) -> bool:
        """Whether a running request is still evaluating a long prefix that this one can then share."""
        return self._shares_cells and any(
            other.sequence
            and other.active
            and other.adapters.tag == request.adapters.tag
            and common_prefix(other.ids[: other.n], request.ids[: request.reusable]) - other.sequence.n
            >= _WORTH_WAITING_FOR
            for other in self.running
        )


def _text_ahead(request: Request) -> int:
    """Tokens to evaluate before the next media chunk, checkpoint, change of adapters or the end."""
    done = request.sequence.n if request.sequence else 0
    span = request.next_span(done)
    stop = next((cell for cell in request.checkpoints_due if cell > done), request.n)
    if request.adapters.start > done:
        stop = min(stop, request.adapters.start)
    return min(stop, span.start if span else request.n) - done
