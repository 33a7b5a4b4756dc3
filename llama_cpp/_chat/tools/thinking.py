"""The block in which a model thinks before it answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..._engine.text import before_stop
from .parsed import ParsedReply, Parser


@dataclass(frozen=True)
class Thinking:
    start: str
    ends: tuple[str, ...]  # any closes the block; a grammar or a budget writes the first
    opened: bool  # by the prompt

    @classmethod
    def of(cls, prompt: str, options: dict[str, Any]) -> "Thinking":
        """For a template of which nothing is known: the caller's tags, or the usual ones."""
        start, end = options.get("reasoning_start") or "<think>", options.get("reasoning_end") or "</think>"
        ends = end if isinstance(end, (list, tuple, set, frozenset)) else [end]
        opened = options.get("reasoning_start_in_prompt") or prompt.rstrip().endswith(str(start))
        return cls(str(start), tuple([str(tag) for tag in ends]), bool(opened))

    def sampler_options(self) -> dict[str, Any]:
        return {"reasoning_start": self.start, "reasoning_end": self.ends, "reasoning_start_in_prompt": self.opened}

    def split(self, text: str, final: bool) -> tuple[str, str]:
        """The thoughts, and the answer that follows them."""
        inside = text
        if not self.opened:
            inside = text.lstrip()
            if not inside.startswith(self.start):
                return "", "" if not final and self.start.startswith(inside) else text
            inside = inside[len(self.start) :]
        thoughts, _, answer = min((inside.partition(end) for end in self.ends), key=lambda parts: len(parts[0]))
        return thoughts if final else before_stop(inside, self.ends), answer.lstrip()

    def left_in_content(self, text: str, reply: ParsedReply) -> ParsedReply:
        """`reply` with its block back in front of the content, as the model wrote it."""
        thoughts = reply.reasoning.strip()
        opening = re.match(rf"\s*{re.escape(self.start)}", text)
        if not (thoughts or opening or self.opened):
            return reply
        cut = opening.end() if opening else 0
        found = text.find(thoughts, cut)
        cut = found + len(thoughts) if found >= 0 else max(*map(text.rfind, self.ends), 0)  # it thought more than once
        if closing := re.compile(rf"\s*(?:{'|'.join(map(re.escape, self.ends))})\s*").match(text, cut):
            cut = closing.end()
        return ParsedReply(text[:cut] + reply.content.lstrip(), "", reply.calls)

    def around(self, parse_answer: Parser | None, *, split: bool) -> Parser:
        """A parser that shows `parse_answer` only what follows the block."""

        def parse(text: str, tokens: Sequence[int], final: bool) -> ParsedReply:
            thoughts, answer = self.split(text, final)
            reply = parse_answer(answer, tokens, final) if parse_answer else ParsedReply(answer)
            reply = replace(reply, reasoning=thoughts)
            return reply if split else self.left_in_content(text, reply)

        return parse
