"""Draft models, which guess the next tokens so that the model can check several in one step."""

import abc
from typing import Any

import numpy as np

from ._native.context import Ids

__all__ = ["LlamaDraftModel", "LlamaPromptLookupDecoding"]

_LONGEST_COMPARED = 12
_LEAST_CONVINCING = 3


class LlamaDraftModel(abc.ABC):
    @abc.abstractmethod
    def __call__(self, input_ids: Ids, /, **kwargs: Any) -> Ids:
        """The tokens that may follow `input_ids`; empty for no guess."""


class LlamaPromptLookupDecoding(LlamaDraftModel):
    """Guesses that the text goes on as it did after an earlier occurrence of its last tokens."""

    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        self.max_ngram_size = max_ngram_size
        self.num_pred_tokens = num_pred_tokens

    @staticmethod
    def find_candidate_pred_tokens(input_ids: Ids, max_ngram_size: int, num_pred_tokens: int) -> Ids:
        ends, _ = _longest_matches(input_ids, max_ngram_size)
        start = ends[0] + 1 if len(ends) else len(input_ids)
        return input_ids[start : start + max(num_pred_tokens, 0)]

    def __call__(self, input_ids: Ids, /, **kwargs: Any) -> Ids:
        return self.find_candidate_pred_tokens(input_ids, self.max_ngram_size, self.num_pred_tokens)

    def _propose(self, ids: Ids, limit: int) -> Ids:
        """What the engine asks instead: the latest of the longest matches, and a draft as long as it deserves."""
        ends, length = _longest_matches(ids, max(self.max_ngram_size, _LONGEST_COMPARED))
        if length < _LEAST_CONVINCING or self.num_pred_tokens < 1:
            return ids[:0]
        if length < _LONGEST_COMPARED:
            limit = min(limit, self.num_pred_tokens)
        # A match close to the end means that the text repeats with that period.
        return np.resize(ids[ends[-1] + 1 :][:limit], limit)


def _longest_matches(ids: Ids, most: int) -> tuple[Any, int]:
    """Where the longest earlier repeats of the text's end, up to `most` tokens, end; and their length."""
    best, candidates = np.empty(0, np.intp), np.flatnonzero(ids[:-1] == ids[-1:])
    length = 0
    while len(candidates) and length < most:
        best, length = candidates, length + 1
        candidates = best[best >= length]
        candidates = candidates[ids[candidates - length] == ids[-1 - length]]
    return best, length
