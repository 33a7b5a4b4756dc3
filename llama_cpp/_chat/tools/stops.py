"""Stop strings in a reply that may call tools: they end its words, and never a call."""

import codecs
import re
from collections.abc import Callable, Sequence
from typing import Any

from ..._engine.text import before_stop, first_stop
from .parsed import ParsedReply, Parser, worth_parsing

_TAG = re.compile(r"[<\[].+[>\]]\s*")


def ends_turn(stop: str) -> bool:
    """Tells a format's closing tag, which may follow a call, from a stop such as "User", which may occur in one."""
    return bool(_TAG.fullmatch(stop))


class WordStops:
    """A stopping criterion, and the parser that cuts the reply where it stopped."""

    def __init__(self, stops: Sequence[str], parse: Parser, spell: Callable[[int], bytes]) -> None:
        self._stops, self._parse, self._spell = stops, parse, spell
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._n_prompt: int | None = None
        self._tokens: list[int] = []
        self._text = self._unread = ""
        self.matched: str | None = None

    def __call__(self, ids: Any, _logits: Any) -> bool:
        if self._n_prompt is None:
            self._n_prompt = len(ids)
        new = ids[self._n_prompt + len(self._tokens) :].tolist()
        self._tokens += new
        self._unread += self._decoder.decode(b"".join(map(self._spell, new)))
        if not worth_parsing(self._text, self._unread):
            return False
        self._text, self._unread = self._text + self._unread, ""
        return self._cut(self._parse(self._text, self._tokens, False), settled=False) is not None

    def parse(self, text: str, tokens: Sequence[int], final: bool) -> ParsedReply:
        reply = self._parse(text, tokens, final)
        cut = self._cut(reply, settled=final and not reply.calls)
        if cut or final:
            return cut or reply
        return ParsedReply(
            before_stop(reply.content, self._stops), before_stop(reply.reasoning, self._stops), reply.calls
        )

    def _cut(self, reply: ParsedReply, settled: bool) -> ParsedReply | None:
        """None if there is no stop. White space at the end may be the layout before a call, until that is `settled`."""
        if (thoughts := self._before_stop(reply.reasoning.strip())) is not None:
            return ParsedReply(reasoning=thoughts)
        words = self._before_stop(reply.content if settled else reply.content.rstrip())
        return None if words is None else ParsedReply(words, reply.reasoning)

    def _before_stop(self, text: str) -> str | None:
        at, self.matched = first_stop(text, self._stops) or (0, None)
        return None if self.matched is None else text[:at]
