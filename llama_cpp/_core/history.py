"""Sequence 0, as the token-level methods of `Llama` read and change it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._call import Call
from .._engine.adapters import Adapters
from .._engine.engine import Engine
from .._engine.request import Policy
from .._engine.sequence import common_prefix
from .._engine.shifting import cells_to_drop
from .._errors import CancelledError, InvalidArgumentError, NoLogitsError
from .._native.context import Floats, Ids
from .._native.log import warn_of_loss
from .._native.params import whole_number


class History:
    """Only methods, whose arguments and results can be pickled, so that a worker can answer for it."""

    def __init__(self, engine: Engine, is_for_embedding: bool) -> None:
        self._engine, self._is_for_embedding = engine, is_for_embedding

    def length(self) -> int:
        return self._engine.sequence.n

    def ids(self) -> Ids:
        return self._engine.sequence.ids

    def scores(self) -> Floats:
        self._engine.check_open()
        return self._engine.runner.scores

    def written_scores(self) -> Floats:
        return self.scores()[: self.length() if self.keeps_all_logits() else 0]

    def keeps_all_logits(self) -> bool:
        return self._engine.runner.logits_all

    def keep_all_logits(self, wanted: bool) -> None:
        self._engine.exclusively(self._engine.runner.keep_all_logits, wanted)

    def shared_with(self, ids: Sequence[int]) -> int:
        return common_prefix(self.ids()[: self.length()], ids)

    def set_length(self, n: int) -> None:
        self._edit(self._engine.sequence.set_length, n)

    def set_ids(self, ids: Ids) -> None:
        self._edit(self._engine.sequence.set_ids, ids)

    def set_scores(self, rows: Floats) -> None:
        self._engine.check_open()
        self._engine.runner.take_scores(rows)

    def reset(self) -> None:
        self._engine.exclusively(self._engine.vacate)

    def extend(self, added: Sequence[int], call: Call) -> None:
        context = self._engine.context
        if context.params.embeddings and not self._is_for_embedding and len(added) > context.longest_batch:
            warn_of_loss(
                "eval got more than %d tokens, and keeps the embeddings of its last batch only.", context.longest_batch
            )
        self._evaluate(self._after_shifting(added), call)

    def trim(self) -> None:
        """Make the context hold no more than the sequence."""
        engine = self._engine
        self.take_back_draft()
        engine.exclusively(engine.runner.memory.rewind, engine.sequence, engine.sequence.n)

    def continued_by(self, tokens: Sequence[int]) -> list[int]:
        """The prompt of a generation that goes on from here."""
        tokens = self._after_shifting(tokens)
        self.adopt_logits()
        return [*self.ids()[: self.length()].tolist(), *tokens]

    def to_sample_from(self, index: int | None, call: Call) -> tuple[Ids, Floats, int]:
        """The ids up to that cell, by default the last; the logits that follow it; and its place from the end."""
        self._engine.check_callable()
        if not (n_tokens := self.length()):
            raise NoLogitsError("There is nothing to sample from. Call eval() first.")
        cell = n_tokens - 1 if index is None else whole_number("idx", index, 0, n_tokens - 1)
        if cell != n_tokens - 1 and not self.keeps_all_logits():
            raise InvalidArgumentError("Only the last token's logits are kept. Pass logits_all=True to sample others.")
        logits = self.last_logits(call) if cell == n_tokens - 1 else self.scores()[cell]
        return self.ids()[: cell + 1], logits, cell - n_tokens

    def last_logits(self, call: Call) -> Floats:
        self.adopt_logits()
        if self._engine.sequence.ended_in_draft:
            self.take_back_draft()
        while (logits := self._engine.sequence.logits) is None:
            self._evaluate((), call)
        return logits

    def adopt_logits(self) -> None:
        engine = self._engine
        if engine.sequence.filled_by_user and engine.n_parallel == 1:
            engine.exclusively(engine.runner.memory.adopt_logits, engine.sequence)

    def tidy_up(self) -> None:
        """After a completion programs go on through the raw API, unless another call is about to take the context."""
        engine = self._engine
        if engine.n_parallel == 1 and engine.sequence.ended_in_draft and not engine.scheduler.requests():
            self.take_back_draft()

    def take_back_draft(self) -> None:
        """Make the context end with the last token, by evaluating that again, or all since a checkpoint."""
        engine, sequence, adapters = self._engine, self._engine.sequence, self._engine.runner.adapters
        at_risk = sequence.holds_draft and engine.runner.memory.may_lose_cells
        is_free = engine.n_parallel == 1 or sequence not in engine.scheduler.holders
        if (
            (at_risk or sequence.ended_in_draft)
            and adapters
            and adapters.tag == sequence.adapters
            and is_free
            and sequence.n
        ):
            self._evaluate((), Call(), adapters)

    def _evaluate(self, added: Sequence[int], call: Call, adapters: Adapters | None = None) -> None:
        """With nothing added, evaluate the last token again, for the logits."""
        engine, sequence = self._engine, self._engine.sequence
        ids = np.concatenate((sequence.ids[: sequence.n], np.array(added, np.intc)))
        spans = [span for span in sequence.spans if span.end <= sequence.n]
        policy = Policy(
            continues=True, wants_embeddings=bool(added) and engine.context.params.embeddings, keeps_team=True
        )
        request = engine.request_for_ids(ids, spans, engine.watch(call), adapters or engine.adapters.mix(), policy)
        for _ in engine.run(request):
            pass
        if request.report.finish == "abort":
            raise CancelledError("The evaluation was aborted. n_tokens says how far it got.")

    def _after_shifting(self, added: Sequence[int]) -> Sequence[int]:
        """With `n_keep`, make room. What is to be evaluated then begins with the old tokens that stay."""
        engine = self._engine
        sequence, n_keep = engine.sequence, engine.runner.n_keep
        if n_keep is None or not 0 < (n_excess := sequence.n + len(added) - engine.runner.capacity) <= sequence.n:
            return added
        gap = cells_to_drop(sequence.n, n_excess, n_keep, sequence.spans)
        tokens = [*sequence.ids[gap.stop : sequence.n].tolist(), *engine.model.checked_tokens(added)]
        self.set_length(gap.start)
        return tokens

    def _edit(self, edit: Callable[[Any], None], value: object) -> None:
        """A paused stream that holds the sequence steps aside first, and resumes unharmed."""
        engine = self._engine

        def apply() -> None:
            engine.runner.suspend(engine.sequence)
            edit(value)

        if engine.sequence in engine.scheduler.holders:
            self.take_back_draft()
        engine.exclusively(apply)
