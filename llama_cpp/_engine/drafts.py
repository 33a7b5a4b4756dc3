"""Speculation: how many tokens to draft, and when to stop trying."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._native.context import Ids
from .._native.model import Model
from .sequence import common_prefix

NO_DRAFT: Ids = np.empty(0, np.intc)
# A CPU evaluates 2 to 4 tokens hardly faster than one by one, so drafts are long or there are none.
_SHORTEST, _FIRST, _LONGEST = 7, 15, 31
_LONGEST_REST = 32


class Drafter:
    """One request's use of a draft model. `propose(ids, limit)` may return more than `limit` tokens."""

    def __init__(self, model: Model, propose: Callable[[Ids, int], Any]) -> None:
        self._model, self._propose = model, propose
        self._length = _FIRST
        self._misses = self._rest = 0
        self._last, self._last_start = NO_DRAFT, 0

    def draft(self, ids: Ids, room: int) -> Ids:
        self._review(ids)
        limit = min(self._length, room)
        if self._rest or limit < 1:
            self._rest = max(self._rest - 1, 0)
            return NO_DRAFT
        proposal = self._model.checked_tokens(self._propose(np.maximum(ids, 0), limit))
        self._last, self._last_start = np.array(proposal[:limit], np.intc), len(ids)
        return self._last

    def _review(self, ids: Ids) -> None:
        drafted, self._last = self._last, NO_DRAFT
        if not len(drafted):
            return
        accepted = common_prefix(drafted, ids[self._last_start :])
        if accepted == len(drafted):
            self._length, self._misses = min(self._length * 2 + 1, _LONGEST), 0
            return
        self._length = max(self._length // 2, _SHORTEST)
        if accepted * 2 >= min(len(drafted), _SHORTEST):
            self._misses = 0
        else:
            self._rest = min(2**self._misses, _LONGEST_REST)
            self._misses += 1
