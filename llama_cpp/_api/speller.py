"""Spells a completion's tokens, as text and as entries of its `logprobs`."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from .._engine.logprobs import TokenScore
from .._engine.prompt import Prompt

if TYPE_CHECKING:
    from ..llama_types import CompletionLogprobs
    from .stateful import Stateful

# A custom tokenizer spells a token by what precedes it. A few are enough, and keep the work per token constant.
_CONTEXT_TOKENS = 8
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()
_LONGEST_CHARACTER = 4


class Speller:
    def __init__(self, llama: Stateful, prompt: Prompt) -> None:
        self._llama, self._preserved = llama, prompt.preserved_tokens
        self._before = deque((token for token in prompt[-_CONTEXT_TOKENS:] if token >= 0), _CONTEXT_TOKENS)
        self._pending: list[int] = []

    def push(self, token: int) -> bytes:
        """The bytes that the token adds."""
        # A stray byte at the start would spoil the whole run of byte tokens that follows it.
        while self._before and not self._pending and self._starts_inside_character(self._before[0]):
            self._before.popleft()
        self._pending.append(token)
        data = self._llama.detokenize(self._pending, prev_tokens=list(self._before), special=token in self._preserved)
        # Tokenizers that decode to str show half a character as U+FFFD, so wait for the other half.
        if data.endswith(_REPLACEMENT) and len(self._pending) < _LONGEST_CHARACTER and self._is_half(token):
            return b""
        self._before.extend(self._pending)
        self._pending = []
        return data

    def _starts_inside_character(self, token: int) -> bool:
        return b"\x80" <= self._llama._engine.model.piece(token) < b"\xc0"

    def _is_half(self, token: int) -> bool:
        return not self._llama._engine.model.piece(token).endswith(_REPLACEMENT)


class Entry(NamedTuple):
    token: str
    offset: int
    logprob: float | None
    top: dict[str, float] | None


class LogprobEntries:
    def __init__(self, llama: Stateful, offset: int) -> None:
        self._llama, self._offset = llama, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def add(self, data: bytes, score: TokenScore | None) -> Entry:
        text, offset = data.decode(errors="ignore"), self._offset
        self._offset += len(self._decoder.decode(data))
        if score is None:
            return Entry(text, offset, None, None)
        top: dict[str, float] = {}
        for other, logprob in score.top:
            top.setdefault(self._llama.detokenize([other]).decode(errors="ignore"), logprob)
        return Entry(text, offset, score.logprob, top | {text: score.logprob})


def as_logprobs(entries: Iterable[Entry]) -> CompletionLogprobs:
    rows = list(entries)
    return {
        "tokens": [row.token for row in rows],
        "text_offset": [row.offset for row in rows],
        "token_logprobs": [row.logprob for row in rows],
        "top_logprobs": [row.top for row in rows],
    }
