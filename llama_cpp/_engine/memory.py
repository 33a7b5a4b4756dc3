"""Keeps the context's memory in step with the sequences: prefix reuse, checkpoints, drafts and swapping."""

from contextlib import suppress

from .._errors import EngineError
from .._limits import limits
from .._native.context import Context, Floats
from .._native.heads import Heads
from .request import Request, State, Swapped
from .sequence import Sequence

MOST_CHECKPOINTS = 8
_CHECKPOINT_INTERVAL = 4096
# Templates often rewrite the last few tokens of a prompt, such as an opening think tag, in the next turn.
_CHECKPOINT_MARGIN = 4
# A miss sends a sequence back to its checkpoint, and what it then replays would grow with every miss in a row.
_MOST_REPLAYED = 8
# In a batch of more sequences llama.cpp may move a recurrent state, and leave its snapshots behind.
_MOST_SEQUENCES_WITH_SNAPSHOTS = 2


class Memory:
    def __init__(self, context: Context, most_checkpoints: int = MOST_CHECKPOINTS) -> None:
        self._context, self.most_checkpoints = context, most_checkpoints
        self._model = model = context.model
        self.shares_cells = not model.is_recurrent and not model.n_swa
        self.needs_checkpoints = model.is_recurrent or bool(model.n_swa and not context.made_with.swa_full)
        self.heads: Heads | None = None
        self._cuts_anywhere = not model.is_recurrent
        # The sequences whose last tokens llama.cpp can still take back from their recurrent state, given `n_rs_seq`.
        self._with_snapshots: set[Sequence] = set()

    @property
    def may_lose_cells(self) -> bool:
        """Whether `rewind` may end up before the cell that it is asked for."""
        return self.needs_checkpoints or not self._cuts_anywhere

    def clear(self, sequence: Sequence) -> None:
        sequence.move_to(0)
        sequence.needs_trim = True
        self._with_snapshots.discard(sequence)
        self._context.truncate(sequence.index, 0)
        if self.heads:
            self.heads.forget(sequence.index)
        sequence.forget_from(0)

    def rewind(self, sequence: Sequence, n: int) -> None:
        """Make memory end at cell `n` or, if it cannot, at the nearest cell before it."""
        # Programs also edit memory through the raw API, so ask it what it holds.
        held = self._context.positions(sequence.index)
        if not sequence.filled_by_user or not held:
            n = min(n, sequence.cells_below(held.stop))
        n = sequence.whole(n)
        end = sequence.position(n)
        sequence.needs_trim = True
        sequence.move_to(n)
        if n and (held.stop > end or sequence.decode_failed) and not self._cut(sequence, held, end):
            n = self._restore_checkpoint(sequence, n)
        if n:
            sequence.forget_from(n)
        else:
            self.clear(sequence)

    def adopt_logits(self, sequence: Sequence) -> None:
        """Take the logits of a program's own decode. The ids of its cells may be unknown, so it cannot be repeated."""
        if sequence.logits is not None or not sequence.filled_by_user:
            return
        if self._context.positions(sequence.index).stop == sequence.position(sequence.n):
            with suppress(EngineError):  # it asked for none
                sequence.logits = self._context.logits(-1, 1)[0]

    def prepare(self, request: Request, sequence: Sequence, donor: Sequence | None) -> None:
        """Give the sequence as much of the request's tokens as is already computed."""
        if request.swapped:
            self._swap_in(request, request.swapped, sequence)
        elif donor:
            self._borrow(sequence, donor, request)
        elif request.policy.continues and request.state is State.QUEUED and request.adapters.earlier is None:
            sequence.adapters = request.adapters.tag  # `eval` goes on from a loaded state, whichever adapters made it
        shared = request.shared_with(sequence)
        has_logits = shared == sequence.n and sequence.logits is not None
        self.rewind(sequence, shared if shared < request.n or has_logits else shared - 1)
        sequence.adapters = request.adapters.tag
        if request.state is State.QUEUED:
            request.report.cached_tokens = sequence.n
            if self.needs_checkpoints and self.most_checkpoints and request.picker:
                # Where this prompt left the last one is where the next is likely to leave it too.
                due = {shared, request.n - _CHECKPOINT_MARGIN, *range(0, request.n, _CHECKPOINT_INTERVAL)}
                inside_media = {cell for cell in due for span in request.spans if span.start < cell <= span.end}
                request.checkpoints_due = sorted(cell for cell in due - inside_media if cell > 0)

    def checkpoint_if_due(self, request: Request, sequence: Sequence) -> None:
        checkpoints = sequence.checkpoints
        if sequence.n in request.checkpoints_due and sequence.n not in checkpoints:
            state = checkpoints[sequence.n] = self._context.read_checkpoint(sequence.index)
            while len(checkpoints) > min(self.most_checkpoints, limits.checkpoint_bytes // len(state)):
                # The earliest usually ends a system prompt, so the second goes first.
                del checkpoints[sorted(checkpoints)[:2][-1]]

    def draft_limits(self, sequence: Sequence, n_pending: int, n_sequences: int) -> tuple[int, int]:
        """How long a draft behind `n_pending` tokens may be without a checkpoint, and how long with one."""
        context = self._context
        if self._cuts_anywhere:
            return context.n_batch, context.n_batch
        revocable = max(context.n_rs_seq + 1 - n_pending, 0) if n_sequences <= _MOST_SEQUENCES_WITH_SNAPSHOTS else 0
        # As in `prepare`, no checkpoint lies at the end of media.
        if n_pending > _MOST_REPLAYED or (sequence.spans and sequence.spans[-1].end == sequence.n):
            return revocable, revocable
        fits = context.state_size(sequence.index, partial=True) <= limits.checkpoint_bytes
        return revocable, context.n_batch if fits else revocable

    def checkpoint_for_draft(self, sequence: Sequence) -> None:
        if sequence.n and sequence.n not in sequence.checkpoints:
            spare = sequence.checkpoints.pop(sequence.draft_checkpoint or 0, None)
            sequence.draft_checkpoint = sequence.n
            sequence.checkpoints[sequence.n] = self._context.read_checkpoint(sequence.index, spare)

    def before_batch(self, sequences: list[Sequence]) -> None:
        """Take back the drafts of other sequences while their snapshots last."""
        if not self._context.n_rs_seq:
            return
        if len(sequences) > 1:
            for other in self._with_snapshots.difference(sequences):
                if other.holds_draft:
                    self.rewind(other, other.n)
            self._with_snapshots.clear()
        if len(sequences) <= _MOST_SEQUENCES_WITH_SNAPSHOTS:
            self._with_snapshots.update(sequences)

    def drop_draft(self, sequence: Sequence) -> None:
        """For a request that has ended. Where that could cost cells, the sequence's next use does it."""
        sequence.ahead.clear()
        if sequence.holds_draft and self._context.positions(sequence.index).stop > sequence.position(sequence.n):
            if not self.may_lose_cells:
                self.rewind(sequence, sequence.n)
            sequence.logits, sequence.ended_in_draft = None, True

    def swap_out(self, request: Request, sequence: Sequence, scores: Floats | None) -> None:
        self.rewind(sequence, sequence.n)
        rows = None if scores is None else scores[: sequence.n]
        if sequence.n and self._context.state_size(sequence.index) + getattr(rows, "nbytes", 0) <= limits.swap_bytes:
            state = self._context.read_state(sequence.index)
            request.swapped = Swapped(state, sequence.n, sequence.logits, None if rows is None else rows.copy())

    def _swap_in(self, request: Request, swapped: Swapped, sequence: Sequence) -> None:
        request.swapped = None
        if request.shared_with(sequence) == swapped.n == sequence.n:
            return
        self.clear(sequence)
        try:
            self._context.write_state(sequence.index, swapped.state)
        except EngineError:
            self.clear(sequence)  # no room for it: the request resumes from its tokens
        else:
            sequence.take_over(request.ids[: swapped.n], request.spans, request.adapters.tag)
            sequence.logits = swapped.logits

    def _borrow(self, sequence: Sequence, donor: Sequence, request: Request) -> None:
        n = request.shared_with(donor)
        self.clear(sequence)
        self._context.share(donor.index, sequence.index, donor.position(n))
        sequence.take_over(donor.ids[:n], donor.spans, donor.adapters)
        sequence.logits = donor.logits if n == donor.n else None

    def _cut(self, sequence: Sequence, held: range, end: int) -> bool:
        if self._model.is_recurrent and (sequence.decode_failed or sequence not in self._with_snapshots):
            return False  # the state is half updated, or there is none to go back to
        if self._model.n_swa and held.start > max(end - self._model.n_swa, 0):
            return False  # the window before `end` has been overwritten
        if self._context.truncate(sequence.index, end):
            return True
        self._cuts_anywhere = False  # some compressed caches cannot either, and only this tells
        return False

    def _restore_checkpoint(self, sequence: Sequence, n: int) -> int:
        cells = max((cells for cells in sequence.checkpoints if cells <= n), default=0)
        if not cells:
            return 0
        sequence.decode_failed = True
        self._with_snapshots.discard(sequence)
        try:
            self._context.write_checkpoint(sequence.index, sequence.checkpoints[cells])
        except EngineError:
            return 0
        return cells if self._context.truncate(sequence.index, sequence.position(cells)) else 0
