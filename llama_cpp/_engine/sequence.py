"""What the engine knows of one sequence in the context's memory. No native work happens here."""

from collections import deque
from collections.abc import Sequence as Listing

import numpy as np

from .._native.context import Checkpoint, Floats, Ids
from .adapters import cells_alike
from .prompt import MediaSpan


def common_prefix(a: Ids | Listing[int], b: Ids | Listing[int]) -> int:
    length = min(len(a), len(b))
    differs = np.not_equal(a[:length], b[:length])
    return int(differs.argmax()) if differs.any() else length


class Sequence:
    def __init__(self, index: int, n_ctx: int) -> None:
        self.index = index
        self.ids: Ids = np.zeros(n_ctx, np.intc)
        self.n = 0
        self.spans: list[MediaSpan] = []
        self.adapters = ""
        self.last_used = 0.0
        # What follows cell n - 1, if that is known.
        self.logits: Floats | None = None
        # Drafted tokens that lie in memory after cell n - 1, each with the logits that follow it.
        self.ahead: deque[tuple[int, Floats]] = deque()
        # The state at a cell count, of the part of memory that cannot be cut.
        self.checkpoints: dict[int, Checkpoint] = {}
        # The checkpoint that was taken only to take back a draft. The next such one replaces it.
        self.draft_checkpoint: int | None = None
        self.holds_draft = False
        # The context's last logits follow a drafted token that the text never reached.
        self.ended_in_draft = False
        self.needs_trim = False
        self.decode_failed = False
        self.filled_by_user = False

    def shared_with(self, ids: Ids, adapters: str) -> int:
        """How many leading cells hold `ids` as those adapters make them."""
        return self.whole(common_prefix(self.ids[: cells_alike(adapters, self.adapters, self.n)], ids))

    def whole(self, n: int) -> int:
        """`n`, or less so as not to cut through media."""
        return next((span.start for span in self.spans if span.start < n < span.end), n)

    def position(self, n: int) -> int:
        return n - sum(span.n_cells - span.n_positions for span in self.spans if span.end <= n)

    def cells_below(self, position: int) -> int:
        """How many cells a memory holds whose highest position is `position - 1`."""
        cells = position
        for span in self.spans:
            if span.start < cells and span.n_cells != span.n_positions:
                # All cells of such a picture report the position of its first.
                cells = max(cells + span.n_cells - span.n_positions, span.end)
        return cells

    def move_to(self, n: int) -> None:
        if n != self.n:
            self.logits, self.ended_in_draft = None, False
        self.ahead.clear()
        self.n = n

    def set_length(self, n: int) -> None:
        """A program's `n_tokens = n`. If that is more, it has filled the cells through the raw API."""
        if n > self.n:
            self.filled_by_user, self.holds_draft = True, False
            self._drop_checkpoints_after(self.n)
            # Handlers mark the cells of a picture with negative ids, and have counted them in positions.
            unclaimed = max([self.n, *(span.end for span in self.spans)])
            edges = unclaimed + np.flatnonzero(np.diff(self.ids[unclaimed:n] < 0, prepend=False, append=False))
            self.spans += [MediaSpan(start, end - start, end - start) for start, end in edges.reshape(-1, 2).tolist()]
        self.needs_trim = True
        self.move_to(n)

    def set_ids(self, ids: Ids) -> None:
        self._drop_checkpoints_after(common_prefix(self.ids, ids))
        if not np.may_share_memory(self.ids, ids):
            self.ids = self.ids.copy()  # the program may have kept the old array, to assign it again
        self.ids[: len(ids)], self.logits = ids, None

    def change_context(self, n_ctx: int) -> None:
        """It now lies in another context, which `Memory.rewind` will ask how many of its cells it holds."""
        self.forget_from(self.n if self.n <= n_ctx else 0)
        self._drop_checkpoints_after(0)
        self.logits, self.ended_in_draft, self.needs_trim = None, False, True
        if n_ctx != len(self.ids):
            self.ids = np.pad(self.ids[:n_ctx], (0, max(n_ctx - len(self.ids), 0)))

    def forget_from(self, n: int) -> None:
        """Memory now ends at cell `n`."""
        self.move_to(n)
        for span in self.spans:
            if span.end > n:
                self.ids[span.start : span.end] = 0  # programs that fill media cells themselves read these as tokens
        self.spans = [span for span in self.spans if span.end <= n]
        self._drop_checkpoints_after(n)
        self.needs_trim = self.decode_failed = self.filled_by_user = self.holds_draft = False

    def take_over(self, ids: Ids, spans: list[MediaSpan], adapters: str) -> None:
        """Memory, empty before, now holds these."""
        self.ids[: len(ids)] = ids
        self.n, self.adapters = len(ids), adapters
        self.spans = [span for span in spans if span.end <= len(ids)]

    def append(self, ids: Ids, logits: Floats | None = None) -> None:
        self.logits, self.ended_in_draft = None, False
        self.ids[self.n : self.n + len(ids)] = ids
        self.n += len(ids)
        self.logits = logits

    def _drop_checkpoints_after(self, n: int) -> None:
        self.checkpoints = {cells: state for cells, state in self.checkpoints.items() if cells <= n}
        if self.draft_checkpoint not in self.checkpoints:
            self.draft_checkpoint = None
