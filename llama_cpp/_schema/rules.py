"""The text of a grammar in the making, and the rules that all JSON shares."""

import json
import re
from itertools import groupby
from os.path import commonprefix
from typing import Any

from .._limits import limits
from .algebra import TooCostly

# A number ends somewhere, since a small model may repeat a digit for ever. This many hold a 256-bit integer.
DIGITS, PLACES = 78, 24

# Where a rule has two bodies, the second is for llama.cpp's matcher, which knows no guards.
_SHARED: dict[str, str | tuple[str, str]] = {
    "comma": '"," sp',
    "colon": '":" sp',
    "hex": "[0-9A-Fa-f]",
    # Half of a surrogate pair is no character.
    "pair": r'[Dd] [89ABab] hex{2} "\\u" [Dd] [C-Fc-f] hex{2}',
    "character": r'[^\x00-\x1F"\\] | [\\] (["/\\nrtbf] | "u" ([0-9A-CEFa-cef] hex{3} | [Dd] [0-7] hex{2} | pair))',
    "digits": f'"0" | [1-9] [0-9]{{0,{DIGITS - 1}}}',
    "string": '["] character* ["] after',
    "integer": '"-"? digits after',
    "number": f'"-"? digits ("." [0-9]{{1,{PLACES}}})? ([Ee] [+-]? [0-9]{{1,3}})? after',
    "boolean": '("false" | "true") after',
    "null": '"null" after',
    "array": '"[" sp (any (comma any)*)? margin "]" after',
    "entry": ("{begin} string {end} colon any", "string colon any"),
    "object": (
        '{open 0 0 0} "{" sp (entry (comma entry)*)? margin "}" after',
        '"{" sp (entry (comma entry)*)? margin "}" after',
    ),
    "any": "null | boolean | number | string | array | object",
}
# White space: `sp` follows punctuation, `after` follows a value, and `margin` precedes a closing bracket.
COMPACT = {"sp": '" "?', "after": '" "?', "margin": '""'}
# llama.cpp's parsers of tool calls expect a value to end with its last character.
INDENTED = {"sp": r'(" " | "\n"{1,2} [ \t]{0,20})?', "after": '""', "margin": "sp"}

_NAME = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[^}]*\}|([a-z][a-z0-9]*)')
_COUNTS = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
_FEW = 32
_SPECIAL = re.compile(r"[\x00-\x1F]")


def literal(text: str) -> str:
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + _SPECIAL.sub(lambda match: f"\\x{ord(match[0]):02X}", escaped) + '"'


def spelled(value: Any, bare: bool = False) -> str:
    # Only a lone surrogate needs an escape that JSON would not write anyway.
    text: str = value if bare else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


def constant(value: Any, bare: bool = False) -> str:
    return literal(spelled(value, bare))


def constants(texts: list[str], depth: int = 0) -> list[str]:
    """Alternatives for the texts. Many are grouped by how they begin, so that the matcher follows few at a time."""
    if len(texts) <= _FEW or depth == _FEW:
        return list(map(literal, texts))
    options = []
    for _, grouped in groupby(sorted(set(texts)), lambda text: text[:1]):
        start = commonprefix(group := list(grouped))  # noqa: RUF071 - these are no paths
        rests = constants([text[len(start) :] for text in group], depth + 1)
        options.append(literal(start) + f" {either(rests)}" * (len(group) > 1))
    return options


def repeat(item: str, least: int, most: int | None) -> str:
    return item + _COUNTS.get((least, most), f"{{{least},{'' if most is None else most}}}")


def either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"({' | '.join(options)})"


def guard(word: str, *numbers: int | None, used: tuple[str, ...] = ()) -> str:
    """See shim/guards.h. Only the last numbers may be None, for no bound."""
    texts = (constant(text).replace("}", r"\x7D") for text in used)
    return "{" + " ".join([word, *(str(number) for number in numbers if number is not None), *texts]) + "}"


class Rules:
    def __init__(self, spacing: dict[str, str], portable: bool) -> None:
        self.portable = portable  # whether llama.cpp's own matcher must be able to read the text
        self._bodies: dict[str, tuple[str, str]] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._reserved = self._size = 0
        for name, body in {**_SHARED, **spacing}.items():
            self._bodies[name] = (body, body) if isinstance(body, str) else body

    def reserve(self) -> str:
        self._reserved += 1
        return f"r{self._reserved}"

    def define(self, name: str, body: str, plain: str | None = None) -> str:
        """If `body` has guards, `plain` does without them as well as it can."""
        self._bodies[name] = body, plain or body
        self._size += len(body)
        if self._size > limits.grammar_bytes:
            raise TooCostly(f"its grammar is longer than llama_cpp.limits.grammar_bytes, {limits.grammar_bytes}")
        return name

    def add(self, body: str, plain: str | None = None) -> str:
        if (key := (body, plain or body)) not in self._names:
            self._names[key] = self.define(self.reserve(), body, plain)
        return self._names[key]

    def text(self, roots: dict[str, str]) -> str:
        """The roots, and the rules that they reach. To llama.cpp, a line that begins with `#::` is a comment."""
        lines = [f"{name} ::= {body}" for name, body in roots.items()]
        exact = self._reached(roots, 0)
        plain = self._reached(roots, 1) if self.portable else exact
        lines += (f"{name} ::= {body}" for name, body in plain.items())
        lines += (f"#::{name} ::= {body}" for name, body in exact.items() if plain.get(name) != body)
        return "\n".join(lines) + "\n"

    def _reached(self, roots: dict[str, str], side: int) -> dict[str, str]:
        found: dict[str, str] = {}
        for name in (todo := list(roots.values())):
            if name not in found:
                found[name] = self._bodies[name][side]
                todo += filter(None, _NAME.findall(found[name]))
        return found
