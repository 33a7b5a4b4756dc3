"""Tool calls written as a name between fixed markers and then JSON: their grammar and their parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..._engine.text import before_stop
from ..._native.grammar import Grammar
from ..request import ChatRequest, arguments_gbnf, gbnf_of
from . import gbnf
from .parsed import ParsedCall, ParsedReply, Parser
from .thinking import Thinking

_WORD_ENDS = r"(?=[^\w.-])"
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)|[][{}]', re.DOTALL)


@dataclass(frozen=True)
class Dialect:
    before_name: str
    after_name: str
    after_arguments: str = ""
    separator: str | None = "\n"  # between two calls; None if a reply has one at most
    opener: str = ""  # what an answer in words begins with
    switch: str = ""  # the marker that ends such an answer when calls follow it
    ending: str = ""  # a stop string that may follow the last call
    untrained: bool = False  # the model may not know that a reply ends with its calls

    def write(self, name: str, arguments: str) -> str:
        return self.before_name + name + self.after_name + arguments + self.after_arguments

    def begun_call(self, prefill: str) -> str:
        """The end of a prefill, from where it opens a call that it does not close."""
        _, marker, rest = prefill.rpartition(self.switch) if self.switch else ("", "", "")
        return marker + rest if marker and not rest.rstrip().endswith(self.after_arguments or "}") else ""

    def grammar(self, request: ChatRequest, thinking: Thinking | None = None) -> Grammar:
        """What `request` allows of calls and words. `thinking` is a block that may come first."""
        rules, calls = [], []
        for index, function in enumerate(request.callable):
            rules.append(gbnf.embedded(arguments_gbnf(function), f"arguments{index}"))
            calls.append(f"{gbnf.literal(function['name'])} {gbnf.loose(self.after_name)} arguments{index}")
        rules.append(f"call ::= {gbnf.loose(self.before_name)} ({' | '.join(calls)}) ")
        rules.append(f"{gbnf.loose(self.after_arguments)}\n")
        more = f"({gbnf.loose(self.separator)} call)*" if self.separator and request.parallel else ""
        ending = f"{gbnf.literal(self.ending)}?" if self.ending else ""
        if more and self.untrained:
            # It goes on to invent a result. If only a call could follow, it would make one that it never meant.
            ending = f"{gbnf.loose(' ')} ({gbnf.word_other_than(self.switch)})?"
        rules.append(f"calls ::= call {more} {ending}\n")

        replies = ["calls"]
        if request.choice == "auto":
            words = ".*"
            if request.schema is not None:
                words = "answer"
                rules.append(gbnf.embedded(gbnf_of(request.schema), "answer"))
            elif self.switch:
                words = f"words ({gbnf.loose((self.separator or '').lstrip())} calls)?"
                rules.append(gbnf.without(self.switch, "words"))
            replies.append(f"{gbnf.loose(self.opener)} {words}")
        block = ""
        if thinking:
            rules.append(gbnf.without(thinking.ends[0], "thoughts"))
            block = f"thoughts {gbnf.loose(thinking.ends[0] + ' ')}"
            block = block if thinking.opened else f"({gbnf.literal(thinking.start)} {block})?"
        return Grammar(f"root ::= {block} ({' | '.join(replies)})\n{''.join(rules)}")

    def parser(self, request: ChatRequest, begun: str = "") -> Parser:
        names = sorted((function["name"] for function in request.callable), key=len, reverse=True)
        name = f"({'|'.join(map(re.escape, names))}){_WORD_ENDS}"
        opening = re.compile(_loose(self.before_name) + name + _loose(self.after_name))
        opener = re.compile(
            _loose(self.opener)
            if not self.opener.rstrip()[-1:].isalpha()
            else rf"{re.escape(self.opener.rstrip())}{_WORD_ENDS}\s*"
        )
        answers_in_json = request.schema is not None and request.choice == "auto"

        def parse(text: str, _tokens: Sequence[int], final: bool) -> ParsedReply:
            text = begun + (text if request.prefill else text.lstrip())
            words = opener.match(text) if self.opener or not opening.match(text) else None
            start = words.end() if words else 0
            if words and (not self.switch or (answers_in_json and not self.switch.startswith(text[:1]))):
                return ParsedReply(text[start:])
            calls, position = [], start
            while found := opening.search(text, position):
                position = _end_of_json(text, found.end())
                calls.append(ParsedCall(found[1], text[found.end() : position].strip()))
            if final and not calls:
                return ParsedReply(text[start:])
            return ParsedReply(before_stop(text[start:], [self.switch]) if words else "", calls=calls)

        return parse


# The form that most open models have met in training.
GENERIC = Dialect(
    '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", switch="<tool_call>", untrained=True
)


def _loose(marker: str) -> str:
    """A pattern for the marker. Hugging Face tokenizers put a space after a special token."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", marker.replace("|>", "|> "))))


def _end_of_json(text: str, start: int) -> int:
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(text, start):
        depth += (match[0] in "[{") - (match[0] in "]}")
        if depth <= 0:
            return match.end()
    return len(text)
