"""Speculation: what a drafter is, and which of its guesses are worth a place in the batch.

The runner is the one verifier. It evaluates a draft behind the request's own tokens, then picks each token from the
model's logits as usual, and goes on for as long as the picks agree with the draft. So no drafter can change the output.
"""

from collections.abc import Sequence as Listing
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from .. import llama_cpp as raw
from .._native.context import Ids
from .._native.model import Model
from .sequence import Sequence, common_prefix

NO_TOKENS: Ids = np.empty(0, np.intc)
_LONGEST_REST = 32
# A draft that promises this many tokens is used without running a drafter that costs time.
_GOOD_ENOUGH = 3.0
_SURE, _CONFIDENT, _HOPELESS = 0.9, 0.7, 0.02
# How much of a drafter's record is left after each draft, and how many tokens its own estimates count for.
_MEMORY, _PRIOR_WEIGHT = 0.9, 0.75
# Saving a recurrent state, and replaying the accepted tokens after a miss, in steps of one token.
_CHECKPOINT_COST = 0.5


class Draft(NamedTuple):
    tokens: Ids
    # For each token, the chance that it is right if those before it are. None if the drafter cannot tell.
    chances: Listing[float] | None = None


class Drafter:
    """A source of guesses for one request. Only `draft` has to be implemented."""

    longest = 31
    usual_chance = 0.8
    # What making one token of a draft costs, in steps of the model.
    token_cost = 0.0
    # Whether it may guess before the model has said anything.
    drafts_with_prompt = False

    def begin(self, prompt: Ids) -> None:
        """The request starts. Media cells hold negative ids, here and in `draft`."""

    def observe(self, tokens: Ids) -> None:
        """These have joined the text, whoever guessed them."""

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        """What may follow `ids`. Tokens beyond `limit` are ignored."""
        raise NotImplementedError

    def accept(self, n_accepted: int, n_checked: int) -> None:
        """The model has checked the first `n_checked` tokens of the last draft."""

    def close(self) -> None:
        """The request has ended."""


class BatchCost(NamedTuple):
    """What each further token adds to a step of one token."""

    # While reading the weights hides most of the arithmetic, and once it no longer does.
    at_first: float
    later: float

    @classmethod
    def of(cls, model: Model) -> "BatchCost":
        if model.params.n_gpu_layers and raw.llama_supports_gpu_offload():
            return cls(0.1, 0.1) if model.has_experts else cls(0.03, 0.03)
        # Each token of a mixture reads experts of its own.
        return cls(0.4, 0.4) if model.has_experts else cls(0.15, 0.18)


class StepCost(NamedTuple):
    """What a request's part of a batch costs, in steps of one token."""

    batch: BatchCost
    # The request's own tokens, which come before the draft.
    n_pending: int
    n_requests: int
    # A longer draft can only be taken back from a checkpoint.
    n_revocable: int

    def of(self, n_own: int, n_drafted: int) -> float:
        n = (n_own + n_drafted) * self.n_requests
        batch = max(1 + self.batch.at_first * (n - 1), 0.5 + self.batch.later * n)
        return batch / self.n_requests + _CHECKPOINT_COST * (n_drafted > self.n_revocable)


def best_length(chances: Listing[float], cost: StepCost, token_cost: float = 0.0) -> int:
    """How many of the guesses to check now, so that the expected cost of getting past all of them is least.

    It assumes that after a wrong guess the later ones can be made again, as holds for the keys of a schema.
    """
    n = len(chances)
    later_steps = [cost.of(1, length) + token_cost * length for length in range(n + 1)]
    this_step = [cost.of(cost.n_pending, length) + token_cost * length for length in range(n + 1)]
    # The expected cost from where this many of the tokens are known.
    remaining = [0.0] * (n + 2)
    best = 0
    for known in range(n, -1, -1):
        steps = later_steps if known else this_step
        best, least = 0, steps[0] + remaining[known + 1]
        all_right, after_misses = 1.0, 0.0
        for length, chance in enumerate(chances[known:], 1):
            after_misses += all_right * (1 - chance) * remaining[known + length]
            if (all_right := all_right * chance) < _HOPELESS:
                break
            if (total := steps[length] + after_misses + all_right * remaining[known + length + 1]) < least:
                best, least = length, total
        remaining[known] = least
    return best


@dataclass
class DraftCounts:
    drafts: int = 0
    accepted_drafts: int = 0
    tokens: int = 0
    accepted_tokens: int = 0

    def summary(self) -> dict[str, float]:
        return {
            "drafted": self.tokens,
            "accepted_draft_tokens": self.accepted_tokens,
            "draft_token_acceptance_rate": self.accepted_tokens / max(self.tokens, 1),
            "generated_drafts": self.drafts,
            "accepted_drafts": self.accepted_drafts,
            "draft_batch_acceptance_rate": self.accepted_drafts / max(self.drafts, 1),
            "mean_accepted_length": 1 + self.accepted_tokens / self.drafts if self.drafts else 0.0,
        }


class _Record:
    """How a drafter has done in this request, compared with the chances that it gave."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.rest = self._failures = 0
        self._hits = self._misses = self._expected_hits = self._expected_misses = 0.0

    def corrected(self, chances: Listing[float]) -> list[float]:
        hits = (self._hits + _PRIOR_WEIGHT) / (self._expected_hits + _PRIOR_WEIGHT)
        misses = (self._misses + _PRIOR_WEIGHT) / (self._expected_misses + _PRIOR_WEIGHT)
        return [chance * hits / (chance * hits + (1 - chance) * misses) for chance in chances]

    def fade(self) -> None:
        self._hits *= _MEMORY
        self._misses *= _MEMORY
        self._expected_hits *= _MEMORY
        self._expected_misses *= _MEMORY

    def add(self, chances: Listing[float], n_accepted: int) -> None:
        checked = chances[: n_accepted + 1]
        self.fade()
        self._hits += n_accepted
        self._misses += len(checked) - n_accepted
        self._expected_hits += sum(checked)
        self._expected_misses += len(checked) - sum(checked)
        if n_accepted:
            self._failures = 0
        elif chances[0] >= _CONFIDENT:
            # Even a draft of one token costs a little, so a drafter that keeps failing is asked less and less often.
            self.rest = min(2**self._failures // 4, _LONGEST_REST)
            self._failures += 1


class _Offer(NamedTuple):
    record: _Record
    tokens: Ids
    chances: Listing[float]
    expected_tokens: float


class Speculation:
    """The drafters of one request. For each step it takes the most promising draft, cut to the length that pays."""

    def __init__(self, prompt: Ids, counts: DraftCounts) -> None:
        self._prompt, self._counts = prompt, counts
        self._records: list[_Record] = []
        self._n_seen = len(prompt)
        self._unreviewed: _Offer | None = None

    def __bool__(self) -> bool:
        return bool(self._records)

    def add(self, drafter: Drafter) -> None:
        self._records.append(_Record(drafter))
        drafter.begin(self._prompt)

    def draft(self, ids: Ids, sequence: Sequence, room: int, cost: StepCost) -> Ids:
        if reviewed := self._review(ids):
            offer, n_accepted = reviewed
            offer.record.drafter.accept(n_accepted, len(offer.tokens))
        new, self._n_seen = ids[self._n_seen :], len(ids)
        for record in self._records if len(new) else ():
            record.drafter.observe(new)

        best = None
        for record in self._records:
            if record.rest:
                record.rest -= 1
            elif len(ids) > len(self._prompt) or record.drafter.drafts_with_prompt:
                if best and best.expected_tokens >= _GOOD_ENOUGH and record.drafter.token_cost:
                    continue
                offer = _ask(record, ids, sequence, room, cost)
                if len(offer.tokens) and (not best or _is_better(offer, best)):
                    best = offer
        self._unreviewed = best
        return best.tokens if best else NO_TOKENS

    def tally(self, ids: Ids) -> tuple[int, int]:
        """The drafted and the accepted tokens so far, with those of the draft that is being checked."""
        open_draft = self._unreviewed.tokens if self._unreviewed else NO_TOKENS
        n_accepted = common_prefix(open_draft, ids[self._n_seen :]) if len(open_draft) else 0
        return self._counts.tokens + len(open_draft), self._counts.accepted_tokens + n_accepted

    def close(self, ids: Ids) -> None:
        self._review(ids)
        for record in self._records:
            record.drafter.close()

    def _review(self, ids: Ids) -> tuple[_Offer, int] | None:
        offer, self._unreviewed = self._unreviewed, None
        if not offer or len(ids) == self._n_seen:
            return None  # the step was interrupted, or found no room
        n_accepted = common_prefix(offer.tokens, ids[self._n_seen :])
        offer.record.add(offer.chances, n_accepted)
        self._counts.drafts += 1
        self._counts.accepted_drafts += n_accepted > 0
        self._counts.tokens += len(offer.tokens)
        self._counts.accepted_tokens += n_accepted
        return offer, n_accepted


def _ask(record: _Record, ids: Ids, sequence: Sequence, room: int, cost: StepCost) -> _Offer:
    drafter = record.drafter
    limit = min(room, drafter.longest)
    if drafter.token_cost and limit > 0:
        # At least one, or a drafter that has done badly could never show that it does better.
        limit = max(best_length(record.corrected([drafter.usual_chance] * limit), cost, drafter.token_cost), 1)
    tokens, given = drafter.draft(ids, sequence, limit) if limit > 0 else Draft(NO_TOKENS)
    if not len(tokens):
        return _Offer(record, tokens, (), 0.0)
    chances = ([drafter.usual_chance] * len(tokens) if given is None else given)[:limit]
    corrected = record.corrected(chances)
    if not (length := best_length(corrected, cost)):
        record.fade()  # or a bad record would keep its drafter from ever being checked again
    return _Offer(record, tokens[:length].copy(), chances[:length], sum(accumulate(corrected[:length], mul)))


def _is_better(offer: _Offer, best: _Offer) -> bool:
    """A longer draft is no use if it contradicts tokens that are all but certain, such as a grammar's."""
    shared = common_prefix(offer.tokens, best.tokens)
    contradicts = shared < min(len(offer.tokens), len(best.tokens)) and min(best.chances[: shared + 1]) >= _SURE
    return offer.expected_tokens > best.expected_tokens and not contradicts
