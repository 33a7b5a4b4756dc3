"""Gives their types to the arguments that a model wrote as bare text, where 7 and "7" look alike."""

import json
import re
from collections.abc import Container, Sequence
from contextlib import suppress
from itertools import combinations, islice
from typing import Any

from ..._schema.algebra import Invalid
from ..._schema.portable import properties_in, reader_of, types_in
from ..._schema.validation import fits
from ..request import parameters_of

_PIECE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(")?|[][{}]', re.DOTALL)
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_OPENERS = {"array": "[", "object": "{", "number": "-0123456789", "integer": "-0123456789"}
_READINGS = 256  # all that eight doubtful values have


class ArgumentTypes:
    def __init__(
        self, functions: Sequence[dict[str, Any]], *, only_never_text: bool, python_words: Container[str]
    ) -> None:
        """`only_never_text` is for a family whose tags say which values are text. Of None, True and False, those in
        `python_words` are how it writes such a value.
        """
        self._functions = {function["name"]: function for function in functions}
        self._only_never_text, self._python_words = only_never_text, python_words
        self._types: dict[tuple[str, str], list[str]] = {}
        self._values: dict[tuple[str, str, str], str] = {}
        self._with_choices: set[str] = set()  # tools in which one argument's type may depend on another
        self._settled: dict[tuple[str, str], str] = {}

    def apply(self, tool: str, arguments: str) -> str:
        """`arguments` is the JSON so far. A value whose type is still open is held back, so the result only grows."""
        pieces: list[str] = []
        doubts: dict[int, str] = {}  # pieces that may be text after all, each as a string
        done, end, depth, key = 0, len(arguments), 0, ""
        for match in _PIECE.finditer(arguments) if tool in self._functions else ():
            if match[0][0] != '"':
                depth += 1 if match[0] in "[{" else -1
            elif depth == 1 and arguments[match.start() - 1] != ":":
                key = json.loads(match[0]) if match[1] else ""
            elif depth == 1 and (types := self._types_of(tool, key)) != ["string"]:
                if match[1]:
                    pieces += arguments[done : match.start()], self._value(tool, key, match[0], types)
                    done = match.end()
                    if tool in self._with_choices and "string" in types and pieces[-1] != match[0]:
                        doubts[len(pieces) - 1] = match[0]
                elif "string" not in types or _may_be_json(match[0][1:], types):
                    end = match.start()
                    break
        pieces.append(arguments[done:end])
        if not doubts or depth:
            return "".join(pieces[: min(doubts, default=None)])
        if (tool, arguments) not in self._settled:
            self._settled[tool, arguments] = self._fitting(tool, pieces, doubts)
        return self._settled[tool, arguments]

    def _fitting(self, tool: str, pieces: list[str], doubts: dict[int, str]) -> str:
        """The reading with the fewest doubtful values as text that fits the whole schema."""
        reader, document = reader_of(parameters_of(self._functions[tool]))
        selections = (chosen for size in range(len(doubts) + 1) for chosen in combinations(doubts, size))
        with suppress(Invalid, ValueError, OverflowError, RecursionError):
            for as_text in (*islice(selections, _READINGS), doubts):
                reading = "".join(doubts[index] if index in as_text else piece for index, piece in enumerate(pieces))
                if fits(reader, json.loads(reading), document):
                    return reading
        return "".join(pieces)

    def _read(self, tool: str, key: str) -> tuple[Any, Any]:
        reader, document = reader_of(parameters_of(self._functions[tool]))
        if (reader.flat(document) or {}).keys() & {"oneOf", "anyOf", "#cases", "#not"}:
            self._with_choices.add(tool)
        declared = properties_in(reader, document)
        return reader, declared[key] if key in declared else reader.value_of(reader.flat(document) or {}, key)

    def _types_of(self, tool: str, key: str) -> list[str]:
        if (tool, key) not in self._types:
            types = ["string"]
            with suppress(Invalid, RecursionError):
                types = types_in(*self._read(tool, key)) or types
            self._types[tool, key] = ["string"] if self._only_never_text and "string" in types else types
        return self._types[tool, key]

    def _value(self, tool: str, key: str, string: str, types: list[str]) -> str:
        if (tool, key, string) not in self._values:
            self._values[tool, key, string] = string
            text = json.loads(string)
            written = _WORDS.get(text, text)
            with suppress(Invalid, ValueError, OverflowError, RecursionError):
                if "string" not in types:
                    json.loads(written, parse_constant=int)  # which refuses NaN and Infinity
                    self._values[tool, key, string] = written
                elif _may_be_json(string[1:-1], types) and text == text.strip():
                    value, (reader, part) = json.loads(written), self._read(tool, key)
                    json.dumps(value, allow_nan=False)  # [NaN] and 1e999 stay text
                    is_usual = written == text or text in self._python_words
                    if (is_usual and fits(reader, value, part)) or not fits(reader, text, part):
                        self._values[tool, key, string] = written
        return self._values[tool, key, string]


def _may_be_json(begun: str, types: list[str]) -> bool:
    """Whether a value of one of the types could begin so."""
    words = ["true", "false", "True", "False"] * ("boolean" in types) + ["null", "None"] * ("null" in types)
    return any(word.startswith(begun) for word in words) or any(
        begun[:1] in opener for name, opener in _OPENERS.items() if name in types
    )
