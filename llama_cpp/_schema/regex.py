"""Reads the regular expressions of ECMA-262, by code points as under its flag `u`.

Schemas also come from Python, Rust and PCRE, so their spellings are read where ECMA-262 gives them no other use.
"""

import functools
import itertools
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart and inclusive
LAST = 0x10FFFF


@dataclass(frozen=True)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Ahead:
    item: "Node"
    negated: bool


@dataclass(frozen=True, eq=False)
class Behind:
    item: Chars
    negated: bool


Node = Chars | Sequence | Choice | Repeat | Ahead | Behind


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, LAST)) if start <= LAST else tuple(gaps)


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    return invert(invert(ranges))


def subtract(ranges: Ranges, others: Iterable[tuple[int, int]]) -> Ranges:
    return invert((*invert(ranges), *others))


def _spans(ends: str) -> Ranges:
    return union(zip(map(ord, ends[::2]), map(ord, ends[1::2]), strict=True))


ANY = Chars(((0, LAST),))
ANYTHING, NOTHING = Repeat(ANY, 0, None), Sequence(())
START, END = Behind(ANY, True), Ahead(ANY, True)

_WORD = Chars(_spans("09AZ__az"))
_LINE_ENDS = _spans("\n\n\r\r\u2028\u2029")
_SPACES = _spans("\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000\ufeff\ufeff")
_CLASSES = {"d": _spans("09"), "w": _WORD.ranges, "s": _SPACES}
_POSIX = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09",
    "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ",
    "word": "09AZ__az", "xdigit": "09AFaf",
}  # fmt: skip
_CONTROLS = dict(zip("abefnrtv", "\a\b\x1b\f\n\r\t\v", strict=True))
_ASSERTIONS: dict[str, Node] = {
    **dict.fromkeys(("^", r"\A"), START),
    **dict.fromkeys(("$", r"\Z", r"\z"), END),
    **{
        name: Choice(tuple(Sequence((Behind(_WORD, side), Ahead(_WORD, side != differ))) for side in (False, True)))
        for name, differ in ((r"\b", True), (r"\B", False))
    },
}
_PROPERTIES = {
    "letter": "L", "uppercaseletter": "Lu", "lowercaseletter": "Ll", "lc": "Lu Ll Lt", "mark": "M", "number": "N",
    "decimalnumber": "Nd", "digit": "Nd", "punctuation": "P", "punct": "P", "symbol": "S", "separator": "Z",
    "spaceseparator": "Zs", "control": "Cc", "cntrl": "Cc", "currencysymbol": "Sc", "other": "C",
}  # fmt: skip

_FEW, _TABLE_NODES = 64, 100  # characters that are looked up one by one; the cost of a pass over a Unicode table

_ASSERTION = re.compile(r"[$^]|\\[AZzbB]")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d+|(?=,\d))(,(\d*))?\})[?+]?", re.ASCII)
_GROUP = re.compile(r"\((?:\?(?:(?P<look><?[=!])|P?<(?P<name>[\w$]+)>|(?P<flags>[a-z]*)(?:-(?P<off>[a-z]+))?:|>))?")
_FLAGS = re.compile(r"\(\?([imsu]+)\)")
_REFERENCE = re.compile(r"\\(?![1-3][0-7]{2})([1-9]\d*)|\\k<([\w$]+)>|\(\?P=(\w+)\)")
_PROPERTY = re.compile(r"([pP])(?:\{(?:gc=|General_Category=)?([^}]*)\}|([CLMNPSZ]))")
_CODE = re.compile(r"[ux]\{([\da-fA-F]{1,6})\}|u([\da-fA-F]{4})|x([\da-fA-F]{2})", re.ASCII)
_PAIR = re.compile(r"u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})", re.ASCII | re.IGNORECASE)
_CONTROL = re.compile(r"c([A-Za-z])")
_OCTAL = re.compile(r"[0-3][0-7]{2}|[0-7]{1,2}")
_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)|\\.", re.DOTALL)
# Letters that mean nothing here, and one thing or another elsewhere: \h is a space in PCRE and a hex digit in Ruby.
_FOREIGN = re.compile(r"\\(?:[gNo]\{[^{}]*\}|g<\w+>|g\d+|[ghijlmoqyCE-OQRTUVXY]|c(?![A-Za-z]))", re.ASCII)
_NAMED_CLASS = re.compile(r"\[:(\^?)([a-z]+):\]")
_SET_OPERATION = re.compile(r"(?:&&|--)\[(?:\\.|[^\[\]\\])*\](?=\]|&&|--)|\[([.=])[^\[\]]+\1\](?=[^\[]*\])")
_LEADING_BRACKET = re.compile(r"\](?=(?:\\.|[^\[\]\\])*\])")  # as in []a], whose last bracket would else close nothing
_RANGE = re.compile(r"-(?=[^\]])")


@functools.cache
def _categories() -> dict[str, list[tuple[int, int]]]:
    found: dict[str, list[tuple[int, int]]] = {}
    start = 0
    for name, run in itertools.groupby(map(unicodedata.category, map(chr, range(LAST + 1)))):
        found.setdefault(name, []).append((start, (start := start + len(list(run))) - 1))
    return found


@functools.cache
def _other_cases() -> dict[int, int]:
    cased = (chr(code) for name in ("Lu", "Ll") for low, high in _categories()[name] for code in range(low, high + 1))
    pairs = ((letter, letter.swapcase()) for letter in cased)
    return {ord(letter): ord(other) for letter, other in pairs if len(other) == 1 and other.swapcase() == letter}


def _property(name: str) -> Ranges | None:
    plain = name.replace("_", "").lower()
    if plain in ("any", "ascii"):
        return ((0, LAST if plain == "any" else 0x7F),)
    wanted = tuple(_PROPERTIES.get(plain, name).split())
    return union(span for known, spans in _categories().items() if known.startswith(wanted) for span in spans) or None


@functools.cache
def _unicode_class(letter: str) -> Ranges:
    """As Python and Rust have it, which the flag `(?u)` asks for."""
    if letter == "s":
        return union((*subtract(_SPACES, ((0xFEFF, 0xFEFF),)), (0x85, 0x85)))
    return _property("Nd" if letter == "d" else "L M Nd Nl Pc") or ()


def exactly(texts: Iterable[str]) -> str:
    """The pattern that matches these texts and no others."""
    return f"^(?:{'|'.join(map(re.escape, texts))})$"


def parse(pattern: str, loosened: set[str], count: Callable[[int], None] = lambda nodes: None) -> Node:
    """Raises `re.error` if it is broken. What no automaton can follow matches more, and is named in `loosened`.

    `count` is told of work beyond the pattern's length.
    """
    pattern = _QUOTED.sub(_unquoted, pattern)
    parser = _Parser(pattern, loosened, count)
    node = parser.choice()
    if parser.at < len(pattern):
        raise parser.error("unbalanced parenthesis")
    return node


def _unquoted(match: re.Match[str]) -> str:
    return match[0] if match[1] is None else "".join(f"\\u{{{ord(letter):x}}}" for letter in match[1])


class _Parser:
    def __init__(self, text: str, loosened: set[str], count: Callable[[int], None]) -> None:
        self.at = 0
        self._text, self._loosened, self._count = text, loosened, count
        self._flags: set[str] = set()
        self._groups: dict[str, Node] = {}
        self._n_groups = self._guesses = 0

    def error(self, reason: str) -> re.error:
        return re.error(f"{reason} at position {self.at}")

    def choice(self) -> Node:
        options = [self._sequence()]
        while self._take("|"):
            options.append(self._sequence())
        return Choice(tuple(options)) if len(options) > 1 else options[0]

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self.at)
        self.at += found * len(text)
        return found

    def _match(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if match := form.match(self._text, self.at):
            self.at = match.end()
        return match

    def _loosen(self, what: str) -> None:
        self._loosened.add(f"{what} in a pattern")
        self._guesses += 1

    def _sequence(self) -> Node:
        items: list[Node] = []
        while self._text[self.at : self.at + 1] not in "|)":
            item = self._atom()
            if count := self._match(_QUANTIFIER):
                least = int(count[2] or count[1] == "+")
                most = 1 if count[1] == "?" else int(count[4]) if count[4] else None if count[1] or count[3] else least
                if most is not None and most < least:
                    raise self.error("a repetition runs backwards")
                item = Repeat(item, least, most)
            items += item.items if isinstance(item, Sequence) else [item]
        return items[0] if len(items) == 1 else Sequence(tuple(items))

    def _atom(self) -> Node:
        if match := self._match(_ASSERTION):
            if "m" in self._flags and match[0] in "^$":
                return (Behind if match[0] == "^" else Ahead)(Chars(invert(_LINE_ENDS)), True)
            return _ASSERTIONS[match[0]]
        if match := self._match(_FLAGS):
            self._flags = self._flags | set(match[1])
            return NOTHING
        if match := self._match(_REFERENCE):
            self._loosen("a back-reference")
            group = self._groups.get(match[match.lastindex or 0])
            return group if isinstance(group, Chars) else ANYTHING
        if match := self._match(_FOREIGN):
            self._loosen(match[0][:40])
            return ANYTHING
        if match := self._match(_GROUP):
            return self._group(match)
        if self._match(_QUANTIFIER):
            raise self.error("nothing to repeat")
        if self._take("."):
            return ANY if "s" in self._flags else Chars(invert(_LINE_ENDS))
        if not self._take("["):
            return Chars(self._either_case(self._character()))

        guesses, negated = self._guesses, self._take("^")
        members: list[tuple[int, int]] = [(93, 93)] if self._match(_LEADING_BRACKET) else []
        while not self._take("]"):
            first = self._member()
            if not self._match(_RANGE):
                members += first
            elif len(ends := {*first, *(last := self._member())}) > 2 or any(low < high for low, high in ends):
                members += [*first, (45, 45), *last]  # as in [\w-.]
            elif first > last:
                raise self.error("a range runs backwards")
            else:
                members.append((first[0][0], last[0][0]))
        ranges = self._either_case(union(members))
        return ANY if self._guesses > guesses else Chars(invert(ranges) if negated else ranges)

    def _group(self, opening: re.Match[str]) -> Node:
        captures = bool(opening[0] == "(" or opening["name"])
        self._n_groups += captures
        number, guesses, flags = self._n_groups, self._guesses, self._flags
        self._flags = (flags | set(opening["flags"] or "")) - set(opening["off"] or "")
        inner = self.choice()
        self._flags = flags
        if not self._take(")"):
            raise self.error("missing )")
        if captures:
            self._groups[str(number)] = self._groups[opening["name"]] = inner
        if not (look := opening["look"]):
            return inner
        if self._guesses > guesses:
            return NOTHING  # to negate a guess would forbid too much
        if look[0] != "<":
            return Ahead(inner, look == "!")
        if isinstance(inner, Chars):
            return Behind(inner, look == "<!")
        self._loosen("a look-behind of several characters")
        return NOTHING

    def _either_case(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        cases = _other_cases()
        if sum(high - low for low, high in ranges) < _FEW:
            others = [cases[code] for low, high in ranges for code in range(low, high + 1) if code in cases]
        else:
            self._count(_TABLE_NODES)
            starts = [low for low, _ in ranges]
            others = [cases[code] for code in cases if starts[0] <= code <= ranges[bisect_right(starts, code) - 1][1]]
        return union((*ranges, *zip(others, others, strict=True)))

    def _member(self) -> Ranges:
        """Of a class."""
        if (match := self._match(_NAMED_CLASS)) and match[2] in _POSIX:
            return invert(_spans(_POSIX[match[2]])) if match[1] else _spans(_POSIX[match[2]])
        if match := match or self._match(_FOREIGN) or self._match(_SET_OPERATION):
            self._loosen(match[0][:40])
            return ANY.ranges
        return self._character()

    def _character(self) -> Ranges:
        escaped = self._take("\\")
        if self.at == len(self._text):
            raise self.error("the pattern ends too soon")
        if escaped and (match := self._match(_PROPERTY)):
            self._count(_TABLE_NODES)
            if ranges := _property(match[2] or match[3] or "?"):
                return invert(ranges) if match[1] == "P" else ranges
            self._loosen(f"\\{match[0][:40]}")
            return ANY.ranges
        if escaped and (match := self._match(_PAIR)):
            code = ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        elif escaped and (match := self._match(_CODE)):
            code = min(int(match[match.lastindex or 0], 16), LAST)
        elif escaped and (match := self._match(_OCTAL)):
            code = int(match[0], 8)
        elif escaped and (match := self._match(_CONTROL)):
            code = ord(match[1]) % 32
        else:
            letter = self._text[self.at]
            self.at += 1
            if escaped and letter in "dwsDWS":
                ranges = _CLASSES[letter.lower()]
                if "u" in self._flags:
                    self._count(_TABLE_NODES)
                    ranges = _unicode_class(letter.lower())
                return ranges if letter.islower() else invert(ranges)
            code = ord(_CONTROLS.get(letter, letter) if escaped else letter)
        return ((code, code),)
