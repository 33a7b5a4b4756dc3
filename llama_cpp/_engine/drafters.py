"""The drafters that a program chooses: prompt lookup, its own function, and those of llama.cpp."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._native.context import Ids
from .._native.heads import Heads
from .._native.model import Model
from .._native.ngrams import Ngrams
from .drafts import NO_TOKENS, Draft, Drafter
from .sequence import Sequence, common_prefix

_SHORTEST_MATCH, _LONG_MATCH, _LONGEST_MEASURED = 2, 12, 256


class PromptLookup(Drafter):
    """Goes on as the text did after the latest of the longest repeats of its end."""

    def __init__(self, max_ngram_size: int, num_pred_tokens: int) -> None:
        self._max_ngram_size, self._num_pred_tokens = max_ngram_size, num_pred_tokens

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        ends, length = longest_matches(ids, max(self._max_ngram_size, _LONG_MATCH))
        if length < _SHORTEST_MATCH or self._num_pred_tokens < 1:
            return Draft(NO_TOKENS)
        start = ends[-1] + 1
        if length < _LONG_MATCH:
            limit = min(limit, self._num_pred_tokens)
        else:
            length = common_prefix(ids[:start][::-1], ids[::-1][:_LONGEST_MEASURED])
        # A match close to the end means that the text repeats with that period.
        tokens = np.resize(ids[start : start + limit], limit)
        tokens = tokens[: common_prefix(tokens, np.abs(tokens))]  # up to any media
        # The longer a text has been repeating, the likelier it goes on.
        return Draft(tokens, [matched / (matched + 2) for matched in range(length, length + len(tokens))])


def longest_matches(ids: Ids, most: int) -> tuple[Any, int]:
    """Where the longest earlier repeats of the text's end, up to `most` tokens, end; and their length."""
    best, candidates = np.empty(0, np.intp), np.flatnonzero(ids[:-1] == ids[-1:])
    length = 0
    while len(candidates) and length < most:
        best, length = candidates, length + 1
        candidates = best[best >= length]
        candidates = candidates[ids[candidates - length] == ids[-1 - length]]
    return best, length


class FunctionDrafter(Drafter):
    """A `LlamaDraftModel`, or any function like it."""

    def __init__(self, model: Model, function: Callable[[Ids], Any]) -> None:
        self._model, self._function = model, function

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        return Draft(np.array(self._model.checked_tokens(self._function(np.maximum(ids, 0)))[:limit], np.intc))


class NgramDrafter(Drafter):
    usual_chance = 0.9

    def __init__(self, ngrams: Ngrams, longest: int) -> None:
        self._ngrams, self.longest = ngrams, longest

    def begin(self, prompt: Ids) -> None:
        self._ngrams.observe(np.maximum(prompt, 0))

    def observe(self, tokens: Ids) -> None:
        self._ngrams.observe(tokens)

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        return Draft(self._ngrams.draft(limit))

    def accept(self, n_accepted: int, n_checked: int) -> None:
        self._ngrams.accept(n_accepted, n_checked)

    def close(self) -> None:
        self._ngrams.close()


class HeadDrafter(Drafter):
    """The heads serve all requests. They observe whole batches, which the runner shows them."""

    token_cost = 0.02

    def __init__(self, heads: Heads) -> None:
        self._heads, self.longest = heads, heads.n_max

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        if sequence.n != len(ids) - 1:
            return Draft(NO_TOKENS)  # they go on from the hidden state of the last token but one
        return Draft(self._heads.draft(sequence.index, sequence.position(sequence.n), int(ids[-1]), limit))
