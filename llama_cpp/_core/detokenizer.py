"""A completion's tokens one by one, as bytes and as entries of its logprobs."""

import codecs
from collections import deque
from collections.abc import Container, Iterator, Sequence

from .._engine.logprobs import TokenScore
from .._engine.text import Piece
from .._native.model import Model
from .backend import Tokenizer
from .events import Event, Logprobs, Text, TokenLogprob

# A custom tokenizer spells a token by what precedes it. A few are enough, and keep the work per token constant.
_CONTEXT_TOKENS = 8
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()
_LONGEST_CHARACTER = 4


class Detokenizer:
    def __init__(
        self, model: Model, tokenizer: Tokenizer, prompt: Sequence[int] = (), visible: Container[int] = ()
    ) -> None:
        self._model, self._tokenizer, self._visible = model, tokenizer, visible
        self._before = deque((token for token in prompt[-_CONTEXT_TOKENS:] if token >= 0), _CONTEXT_TOKENS)
        self._pending: list[int] = []

    def push(self, token: int) -> bytes:
        """The bytes that the token adds."""
        # A stray byte at the start would spoil the whole run of byte tokens that follows it.
        while self._before and not self._pending and b"\x80" <= self._model.piece(self._before[0]) < b"\xc0":
            self._before.popleft()
        self._pending.append(token)
        data = self._tokenizer.detokenize(self._pending, prev_tokens=list(self._before), special=token in self._visible)
        # Tokenizers that decode to str show half a character as U+FFFD, so wait for the other half.
        is_half = data.endswith(_REPLACEMENT) and not self._model.piece(token).endswith(_REPLACEMENT)
        if is_half and len(self._pending) < _LONGEST_CHARACTER:
            return b""
        self._before.extend(self._pending)
        self._pending = []
        return data


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def add(self, data: bytes, score: TokenScore | None) -> TokenLogprob:
        text, offset = data.decode(errors="ignore"), self._offset
        self._offset += len(self._decoder.decode(data))
        if score is None:
            return TokenLogprob(text, offset, None, None, data)
        best = dict(score.top) | {score.token: score.logprob} if score.top else {}
        top = [(data if token == score.token else self._tokenizer.detokenize([token]), best[token]) for token in best]
        return TokenLogprob(text, offset, score.logprob, top, data)


def token_by_token(piece: Piece, entries: Sequence[TokenLogprob], stopped: bool) -> Iterator[Event]:
    """Each token of a piece behind its entry, which keeps only the bytes that reached the text.

    The text lacks a stop string, and bytes that make no character.
    """
    rest, decoder = piece.text.encode(), codecs.getincrementaldecoder("utf-8")()
    for token, entry in zip(piece.tokens, entries, strict=True):
        count = 0
        for byte in entry.data or b"":
            count += count < len(rest) and rest[count] == byte
        data, rest = rest[:count], rest[count:]
        yield Logprobs([entry._replace(data=None if stopped and not (data or rest) else data)])
        yield Text(decoder.decode(data), (token,))
