"""GBNF for the inside of a JSON string whose value matches a regular expression."""

import importlib
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

# The standard library has a parser for these, under a name that changed once.
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

_Ranges = list[tuple[int, int]]

_LAST = 0x10FFFF
_SPACES = [(9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F),
           (0x205F, 0x205F), (0x3000, 0x3000)]  # fmt: skip
# Dialects of regular expressions differ on these classes, so each holds only what all of them agree on.
_NOT_ASCII = (0x80, _LAST)
_WORD = [(48, 57), (65, 90), (95, 95), (97, 122)]
_DOUBTFUL = {
    "DIGIT": [(0x660, 0x1FFF), (0xA620, 0xABFF), (0xFF10, 0xFF19), (0x104A0, 0x1E959), (0x1FBF0, 0x1FBF9)],
    "WORD": [_NOT_ASCII],
    "SPACE": [(0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF)],
}
_CERTAIN = {"DIGIT": [(48, 57)], "WORD": _WORD, "SPACE": _SPACES}
_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_NEVER_RAW = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")


def repeat(item: str, least: int, most: int | None) -> str:
    return f"{item}{{{least},{'' if most is None else most}}}"


def _invert(ranges: _Ranges) -> _Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, _LAST)] if start <= _LAST else gaps


def _spell(code: int) -> str:
    if code < 0x7F and chr(code).isalnum():
        return chr(code)
    return f"\\x{code:02X}" if code < 0x100 else f"\\U{code:08X}"


def one_character(ranges: _Ranges) -> str:
    """One character of the set, as JSON writes it."""
    raw = _invert(_invert(ranges) + _NEVER_RAW)
    spans = "".join(_spell(low) + (f"-{_spell(high)}" if high > low else "") for low, high in raw)
    letters = "".join(
        _spell(ord(letter))
        for character, letter in _ESCAPES.items()
        if any(low <= ord(character) <= high for low, high in ranges)
    )
    options = ([f"[{spans}]"] if spans else []) + ([f"[\\\\] [{letters}]"] if letters else [])
    if not ranges:
        raise re.error("a class matches nothing")
    if not options:
        options = [f'"\\\\u{code:04x}"' for low, high in ranges for code in range(low, high + 1)]
    return options[0] if spans and not letters else f"({' | '.join(options)})"


def character_except(characters: Iterable[str]) -> str:
    return one_character(_invert([(ord(character), ord(character)) for character in characters]))


def _class(members: list[tuple[Any, Any]]) -> _Ranges:
    negated = str(members[0][0]) == "NEGATE"
    ranges: _Ranges = []
    for operation, value in members[negated:]:
        if str(operation) == "CATEGORY":
            name, inverse = str(value).rpartition("_")[2], "_NOT_" in str(value)
            category = _CERTAIN[name] + (_DOUBTFUL[name] if inverse != negated else [])
            ranges += _invert(category) if inverse else category
        else:
            ranges.append(value if str(operation) == "RANGE" else (value, value))
    return _invert(ranges) if negated else ranges


class Pattern:
    """Raises `re.error` for a pattern that is broken or that no grammar can follow."""

    def __init__(self, pattern: str, ignore: Callable[[str], None]) -> None:
        self._ignore = ignore
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            try:
                self._tree = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
            except OverflowError as error:
                raise re.error(str(error)) from None

    def gbnf(self, shortest: int, longest: int | None) -> str | None:
        """None if no match has such a length."""
        least, most = self._tree.getwidth()
        if longest is not None and least > longest:
            return None
        if not shortest and longest is None:
            return self._sequence(self._tree, True, True)

        # Only a whole match has a known length.
        if least < shortest or (longest is not None and most > longest):
            if most < shortest:
                self._ignore("minLength beside a pattern")
                return self._sequence(self._tree, True, True)
            if not self._tighten(least, shortest, longest):
                self._ignore("minLength or maxLength beside a pattern")
        return self._sequence(self._tree, False, False)

    def _tighten(self, least: int, shortest: int, longest: int | None) -> bool:
        """Move the bounds on length into the pattern, if all that varies is one repeated character."""
        widths = [_parser.SubPattern(self._tree.state, [node]).getwidth() for node in self._tree]
        varying = [index for index, (low, high) in enumerate(widths) if low != high]
        operation, value = self._tree[varying[0]]
        if len(varying) > 1 or str(operation) not in _REPEATS or value[2].getwidth() != (1, 1):
            return False
        low, high, item = value
        fixed = least - low
        high = high if longest is None else min(high, longest - fixed)
        self._tree[varying[0]] = operation, (max(low, shortest - fixed), high, item)
        return True

    def _sequence(self, nodes: Iterable[tuple[Any, Any]], open_start: bool, open_end: bool) -> str:
        """A pattern is searched for, so any text may stand at an end that has no anchor."""
        anything = one_character([(0, _LAST)]) + "*"
        items = [(str(operation), value) for operation, value in nodes]
        parts = []
        for index, (operation, value) in enumerate(items):
            first, last = open_start and index == 0, open_end and index == len(items) - 1
            if operation == "BRANCH":
                parts.append(f"({' | '.join(self._sequence(branch, first, last) for branch in value[1])})")
            elif operation == "SUBPATTERN":
                parts.append(f"({self._sequence(value[3], first, last)})")
            elif operation == "AT" and "BOUNDARY" not in str(value):
                if ("BEGINNING" in str(value) and index) or ("END" in str(value) and index < len(items) - 1):
                    self._ignore("an anchor inside a pattern")
            else:
                parts += [anything] * first + [self._item(operation, value)] + [anything] * last
        return " ".join(parts)

    def _item(self, operation: str, value: Any) -> str:
        if operation == "LITERAL":
            return one_character([(value, value)])
        if operation == "NOT_LITERAL":
            return one_character(_invert([(value, value)]))
        if operation == "ANY":
            return one_character(_invert([(10, 10), (13, 13), (0x2028, 0x2029)]))
        if operation == "IN":
            return one_character(_class(value))
        if operation in _REPEATS:
            least, most, item = value
            return repeat(f"({self._sequence(item, False, False)})", least, None if most == _parser.MAXREPEAT else most)
        if operation in ("ASSERT", "ASSERT_NOT", "AT"):
            self._ignore("a look-around or word boundary in a pattern")
            return ""
        raise re.error("back-references, atomic groups and possessive repeats have no grammar")
