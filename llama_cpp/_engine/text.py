"""From tokens to text, piece by piece: whole characters only, and nothing that may become a stop string."""

import codecs
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import ArgumentTypeError


class Piece(NamedTuple):
    text: str
    tokens: tuple[int, ...]


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._unfinished = Piece("", ())
        self._held: list[Piece] = []

    def push(self, token: int, data: bytes) -> list[Piece]:
        """The pieces that this token releases."""
        piece = Piece(self._unfinished.text + self._decoder.decode(data), (*self._unfinished.tokens, token))
        inside_character = bool(self._decoder.getstate()[0])
        self._unfinished = piece if inside_character else Piece("", ())
        if not self._stops:
            return [] if inside_character else [piece]

        pieces = [*self._held, piece]
        text = "".join([held.text for held in pieces])
        if match := first_stop(text, self._stops):
            self.matched, self._held, self._unfinished = match[1], [], Piece("", ())
            return _cut(pieces, match[0])
        if inside_character:
            return []
        safe, count = len(before_stop(text, self._stops)), 0
        while count < len(pieces) and (safe := safe - len(pieces[count].text)) >= 0:
            count += 1
        self._held = pieces[count:]
        return pieces[:count]

    def flush(self) -> list[Piece]:
        pieces = [*self._held, self._unfinished] if self._unfinished.tokens else self._held
        self._held, self._unfinished = [], Piece("", ())
        return pieces


def checked_stops(stop: Any) -> list[str]:
    is_list = isinstance(stop, Iterable) and not isinstance(stop, (str, bytes, Mapping))
    stops = list(stop) if is_list else [] if stop is None else [stop]
    if not all(isinstance(text, str) for text in stops):
        raise ArgumentTypeError("stop must be a str or a list of str.")
    return stops


def first_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """Where the earliest of `stops` occurs, and which it is."""
    return min([(at, stop) for stop in stops if (at := text.find(stop)) >= 0], default=None)


def before_stop(text: str, stops: Sequence[str]) -> str:
    """The text up to the first of `stops`, or up to an ending that may become one."""
    return text[: min([at if (at := text.find(stop)) >= 0 else _open_match(text, stop) for stop in stops])]


def _open_match(text: str, stop: str) -> int:
    """Where the longest end of `text` begins that `stop` could continue; the text's length if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


def _cut(pieces: list[Piece], length: int) -> list[Piece]:
    kept = []
    for piece in pieces:
        kept.append(Piece(piece.text[:length], piece.tokens))
        length -= len(piece.text)
        if length <= 0:
            break
    return kept
