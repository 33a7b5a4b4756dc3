"""What the sampler looks for in the text as it grows: the trigger of a lazy grammar, and reasoning blocks."""

import re
from collections import deque
from collections.abc import Sequence

from .._errors import GrammarError
from .grammar import Grammar

# A trigger must fit in this many bytes, so the work for a token does not grow with the text.
_TRIGGER_WINDOW = 4096


class Trigger:
    def __init__(self, grammar: Grammar) -> None:
        self._tokens = frozenset(grammar.trigger_tokens)
        try:
            self._patterns = [re.compile(pattern.encode()) for pattern in grammar.trigger_patterns]
        except re.error as error:
            raise GrammarError(f"The grammar's trigger {error.pattern!r} is not a valid pattern: {error}") from None
        self._text = bytearray()
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=_TRIGGER_WINDOW)

    def see(self, token: int, piece: bytes) -> list[tuple[int, bytes]]:
        """Once it fires: the tokens from the trigger on, each with as much of its text as belongs to the grammar."""
        if token in self._tokens:
            return [(token, piece)]
        if not piece:
            return []
        earliest = max(0, len(self._text) - _TRIGGER_WINDOW + 1)
        self._text += piece
        self._recent.append((token, piece))
        for pattern in self._patterns:
            match = pattern.search(self._text, earliest)
            # As in llama.cpp, an anchored pattern stands for all of the text; Python's $ forgives a last newline.
            if match and not (
                pattern.pattern.endswith(b"$") and pattern.pattern.startswith(b"^") and match.end() < len(self._text)
            ):
                group = next((index for index, text in enumerate(match.groups(), 1) if text), 0)
                return self._tail(len(self._text) - match.start(group))
        return []

    def _tail(self, size: int) -> list[tuple[int, bytes]]:
        tail = []
        while size > 0:
            token, piece = self._recent.pop()
            tail.append((token, piece[-size:]))
            size -= len(piece)
        return tail[::-1]


class Reasoning:
    """Finds the tags in the text, so it does not matter how the model splits them into tokens."""

    def __init__(self, start: str, ends: Sequence[str], budget: int, inside: bool) -> None:
        self._start = start.encode()
        self._ends = [end.encode() for end in ends]
        self._overlap = max(map(len, (self._start, *self._ends))) + 3
        self._budget = self._left = budget
        self._text = b""
        self.inside = inside

    @property
    def over_budget(self) -> bool:
        """Waits for the end of a character, but not for ever."""
        if not self.inside or self._budget < 0 or self._left > 0:
            return False
        return self._left <= -3 or not self._text[-4:].decode(errors="replace").endswith("\ufffd")

    def see(self, piece: bytes, cost: int = 1) -> bytes:
        """If this piece ends a block: the text from the closing tag on."""
        self._text = self._text[-self._overlap :] + piece
        self._left -= cost
        closing = b""
        while True:
            tags = self._ends if self.inside else [self._start]
            found = [(self._text.find(tag), tag) for tag in tags if tag and tag in self._text]
            if not found:
                return closing
            place, tag = min(found)
            closing = self._text[place:] if self.inside else b""
            self._text = self._text[place + len(tag) :]
            self.inside = not self.inside
            self._left = self._budget
