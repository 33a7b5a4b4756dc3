"""Builds the grammar for a JSON schema.

llama.cpp has a converter too, but its grammars admit invalid values and place whitespace differently. Here the
whitespace and the order of properties are those of llama-cpp-python, so that a model makes the same choices.
"""

import json
import math
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import GrammarError, SchemaSyntaxError
from .._limits import limits
from . import numbers
from .algebra import (
    KEYWORDS_BY_TYPE,
    UNENFORCED,
    Impossible,
    Invalid,
    Schema,
    constraints,
    follow,
    merge,
    property_schema,
)
from .patterns import Pattern, character_except, one_character, repeat

_COMMON = r"""
comma ::= "," sp
colon ::= ":" sp
character ::= [^\x00-\x1F"\\] | [\\] (["/\\nrtbf] | "u" [0-9A-Fa-f]{4})
digits ::= "0" | [1-9] [0-9]{0,15}
string ::= ["] character* ["] after
integer ::= "-"? digits after
number ::= "-"? digits ("." [0-9]{1,16})? ([Ee] [+-]? digits)? after
boolean ::= ("false" | "true") after
null ::= "null" after
array ::= "[" sp (any (comma any)*)? margin "]" after
object ::= "{" sp (string colon any (comma string colon any)*)? margin "}" after
any ::= null | boolean | number | string | array | object
"""
# White space: `sp` follows punctuation, `after` follows a value, and `margin` precedes a closing bracket.
_COMPACT = r"""
sp ::= " "?
after ::= " "?
margin ::= ""
"""
# llama.cpp's parsers of tool calls expect a value to end with its last character.
_INDENTED = r"""
sp ::= (" " | "\n"{1,2} [ \t]{0,20})?
after ::= ""
margin ::= sp
"""

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_FOURTH = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-({_MONTH_AND_DAY})|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{3}})?(Z|[+-]{_CLOCK})"
_UUID = "-".join(f"[0-9A-Fa-f]{{{count}}}" for count in (8, 4, 4, 4, 12))
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    **{f"uuid{version}": _UUID for version in ("", *"12345")},
}
_PYTHON_TYPES = {"object": dict, "array": list, "string": str, "boolean": bool, "null": type(None)}


def convert(schema: Any, prop_order: Sequence[str]) -> str:
    try:
        document = _load(schema)
        converter = _Converter(document, prop_order)
        # At the top, an empty schema has always stood for any object.
        grammar = converter.run({"root": {"type": ["object"]} if document == {} else {"$ref": "#"}})
    except RecursionError:
        raise GrammarError("The JSON schema, or a value or pattern in it, is nested too deeply") from None
    if converter.ignored:
        warnings.warn(f"The grammar does not enforce: {', '.join(sorted(converter.ignored))}", stacklevel=2)
    return grammar + _COMPACT


def convert_parts(document: Schema, parts: Mapping[str, Any]) -> str:
    """A rule of each name for its part of a document that `convert` accepts. The JSON may be indented."""
    return _Converter(document, ()).run({name: {"allOf": [part]} for name, part in parts.items()}) + _INDENTED


def _load(schema: Any) -> Any:
    def finite(text: str) -> float:
        if math.isnan(number := float(text)):
            raise ValueError("NaN is not a JSON number")
        return max(-sys.float_info.max, min(number, sys.float_info.max))

    try:
        text = schema if isinstance(schema, str | bytes) else json.dumps(schema)
        if len(text) > limits.grammar_bytes:
            raise ValueError(f"it is longer than llama_cpp.limits.grammar_bytes, {limits.grammar_bytes}")
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except json.JSONDecodeError as error:
        raise SchemaSyntaxError(f"The schema is not JSON: {error.msg}", error.doc, error.pos) from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The JSON schema cannot be read: {error}") from None


def _literal(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _constant(value: Any) -> str:
    # Only a lone surrogate needs an escape that JSON would not write anyway.
    return _literal(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode())


def _limits_of(schema: Schema, whole: bool) -> tuple[float | None, float | None]:
    """The lowest and highest number allowed."""
    lows, highs = ([schema[key]] if key in schema else [] for key in ("minimum", "maximum"))
    if (bound := schema.get("exclusiveMinimum")) is not None:
        lows.append(math.floor(bound) + 1 if whole else math.nextafter(bound, math.inf))
    if (bound := schema.get("exclusiveMaximum")) is not None:
        highs.append(math.ceil(bound) - 1 if whole else math.nextafter(bound, -math.inf))
    return max(lows, default=None), min(highs, default=None)


def _fits(value: Any, schema: Schema) -> bool:
    """Whether a member of an enum passes the keywords for types, numbers and strings that stand beside it."""
    if type(value) in (int, float):
        names = {"number", "integer"} if value == int(value) else {"number"}
        low, high = _limits_of(schema, False)
        fits = (low is None or value >= low) and (high is None or value <= high)
    else:
        names = {name for name, kind in _PYTHON_TYPES.items() if isinstance(value, kind)}
        fits = "string" not in names or schema.get("minLength", 0) <= len(value) <= schema.get("maxLength", len(value))
    return fits and bool(names.intersection(schema.get("type", names)))


def _bulk(schema: Schema) -> int:
    return sum(len(value) for value in schema.values() if isinstance(value, list | dict | str)) // 16


class _Converter:
    def __init__(self, document: Any, prop_order: Sequence[str]) -> None:
        self.ignored: set[str] = set()
        self._document = document
        self._ranks = {name: rank for rank, name in enumerate(prop_order)}
        self._rules: dict[str, str] = {}  # by body
        self._deferred: dict[str, str] = {}
        self._pending: list[tuple[str, Schema, str]] = []  # name, schema, place
        self._path: list[str] = []
        self._nodes = self._size = 0

    def run(self, roots: Mapping[str, Schema]) -> str:
        lines = [f"{name} ::= {self._defer(schema)}" for name, schema in roots.items()]
        try:
            while self._pending:
                name, schema, place = self._pending.pop()
                self._path = [place]
                lines.append(f"{name} ::= {self._build(self._flatten(schema, 0))}")
        except (Invalid, re.error, OverflowError, ValueError) as error:
            reason = f"the pattern cannot be used: {error}" if isinstance(error, re.error) else error
            raise GrammarError(f"Invalid JSON schema at {'/'.join(self._path)[-300:]}: {reason}") from None
        lines += (f"{name} ::= {body}" for body, name in self._rules.items())
        return "\n".join(lines) + _COMMON

    def _rule(self, body: str) -> str:
        self._count(len(body) // 256)
        if body not in self._rules:
            self._rules[body] = f"r{len(self._rules)}"
            self._size += len(body)
            if self._size > limits.grammar_bytes:
                raise Invalid(f"its grammar is longer than llama_cpp.limits.grammar_bytes, {limits.grammar_bytes}")
        return self._rules[body]

    def _count(self, nodes: int) -> None:
        """Long lists and texts count as several nodes, so that this bounds all the work."""
        self._nodes += nodes
        if self._nodes > limits.schema_nodes:
            raise Invalid(f"it expands to more than llama_cpp.limits.schema_nodes, {limits.schema_nodes}")

    def _read(self, schema: Any, depth: int) -> Schema:
        if depth > limits.schema_depth:
            raise Invalid(f"it is nested deeper than llama_cpp.limits.schema_depth, {limits.schema_depth}")
        found = constraints(schema)
        self._count(1 + _bulk(found))
        return found

    def _visit(self, schema: Any, step: str) -> str:
        """The name of the rule for `schema`. After an error the path stays, to say where it was."""
        self._path.append(step)
        found = self._read(schema, len(self._path) - 1)
        refers = any(isinstance(part, dict) and "$ref" in part for part in (found, *found.get("allOf", ())))
        name = self._defer(found) if refers else self._build(self._flatten(found, 0))
        self._path.pop()
        return name

    def _attempt(self, schema: Any, step: str) -> str | None:
        """Like `_visit`, for a part that can be left out if nothing fits it."""
        depth = len(self._path)
        try:
            return self._visit(schema, step)
        except Impossible:
            del self._path[depth:]
            return None

    def _defer(self, schema: Schema) -> str:
        """Name it now and build it later, once: references may form cycles, and chains of any length."""
        key = json.dumps(schema)
        if key not in self._deferred:
            self._count(len(key) // 256)
            self._deferred[key] = f"ref{len(self._deferred)}"
            self._pending.append((self._deferred[key], schema, schema.get("$ref") or "/".join(self._path)))
        return self._deferred[key]

    def _flatten(self, schema: Schema, depth: int) -> Schema:
        """Fold $ref and allOf into the schema."""
        parts = list(schema.pop("allOf", ()))
        if "$ref" in schema:
            parts.insert(0, follow(self._document, schema.pop("$ref")))
        for part in parts:
            schema = merge(schema, self._flatten(self._read(part, depth + 1), depth + 1), self.ignored)
            self._count(_bulk(schema))
        return schema

    def _build(self, schema: Schema) -> str:
        self.ignored.update(key for key in UNENFORCED if schema.get(key, False) is not False)
        if key := next((key for key in ("oneOf", "anyOf") if key in schema), None):
            choices = [{"allOf": [choice, schema]} if schema else choice for choice in schema.pop(key)]
            return self._union([self._attempt(choice, f"{key}/{index}") for index, choice in enumerate(choices)], key)
        if "enum" in schema:
            unchecked = schema.keys() & {"pattern", *KEYWORDS_BY_TYPE["object"], *KEYWORDS_BY_TYPE["array"]}
            self.ignored.update(f"{key} beside an enum" for key in unchecked)
            return self._union([_constant(value) for value in schema["enum"] if _fits(value, schema)], "enum")
        if "type" not in schema:
            implied = [name for name, keys in KEYWORDS_BY_TYPE.items() if schema.keys() & keys]
            if not implied:
                return "any"
            schema["type"] = implied[:1]
        if len(schema["type"]) != 1:
            names = dict.fromkeys(schema["type"])
            return self._union([self._attempt({**schema, "type": name}, f"({name})") for name in names], "type")

        name: str = schema["type"][0]
        if not schema.keys() & KEYWORDS_BY_TYPE.get("number" if name == "integer" else name, ()):
            return name
        builders = {"object": self._object, "array": self._array, "string": self._string}
        return self._rule(builders.get(name, self._number)(schema) + " after")

    def _union(self, choices: Sequence[str | None], keyword: str) -> str:
        if not any(choices):
            raise Impossible(f"{keyword} leaves no value to choose")
        return self._rule(" | ".join(filter(None, dict.fromkeys(choices))))

    def _number(self, schema: Schema) -> str:
        whole = schema["type"] == ["integer"]
        if body := numbers.bounded(*_limits_of(schema, whole), whole):
            return body
        raise Impossible("no number lies between its bounds")

    def _string(self, schema: Schema) -> str:
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        if longest is not None and longest < shortest:
            raise Impossible("maxLength is below minLength")
        known = _FORMATS.get(schema.get("format", ""))
        if pattern := schema.get("pattern") or (known and f"^{known}$"):
            self._count(len(pattern) // 4)
            body = Pattern(pattern, self.ignored.add).gbnf(shortest, longest)
            if body is None:
                raise Impossible("maxLength is too short for the pattern")
        else:
            body = repeat("character", shortest, longest)
        return f'["] {body} ["]'

    def _array(self, schema: Schema) -> str:
        prefix, fewest, most = schema.get("prefixItems", []), schema.get("minItems", 0), schema.get("maxItems")
        if most is not None and most < fewest:
            raise Impossible("maxItems is below minItems")
        items = [self._visit(item, f"prefixItems/{index}") for index, item in enumerate(prefix[:most])]
        fewest, most = max(fewest - len(items), 0), None if most is None else most - len(items)
        # A tuple ends with its last item, unless more are described or needed.
        rest = None
        if most != 0 and (fewest or not items or "items" in schema):
            rest = (self._visit if fewest else self._attempt)(schema.get("items", True), "items")
        body = " comma ".join(items)
        if rest and items:
            body += " " + repeat(f"(comma {rest})", fewest, most)
        elif rest:
            more = repeat(f"(comma {rest})", max(fewest - 1, 0), None if most is None else most - 1)
            body = f"({rest} {more})" + ("" if fewest else "?")
        return f'"[" sp {body} margin "]"'

    def _object(self, schema: Schema) -> str:
        required = dict.fromkeys(schema.get("required", ()))
        names = sorted({**schema.get("properties", {}), **required}, key=lambda name: self._ranks.get(name, math.inf))
        needed: list[str] = []
        optional: list[str] = []
        for name in names:
            visit = self._visit if name in required else self._attempt
            if value := visit(property_schema(schema, name), f"properties/{name}"):
                (needed if name in required else optional).append(self._rule(f"{_constant(name)} after colon {value}"))

        # Other keys are written only where the schema asks for them, or describes no keys at all.
        others = self._attempt(schema.get("additionalProperties", "properties" not in schema), "additionalProperties")
        members = None  # one or more of the optional members, in order
        if others:
            other = self._rule(f"{self._other_key(names)} colon {others}")
            members = self._rule(f"{other} (comma {other})*")
        for member in reversed(optional):
            members = self._rule(f"{member} (comma {members})? | {members}") if members else member
        body = " comma ".join(needed)
        if members:
            body += f" (comma {members})?" if needed else f"{members}?"
        return f'"{{" sp {body} margin "}}"'

    def _other_key(self, names: list[str]) -> str:
        """A string that is none of `names`, which would otherwise be free to take a value of the wrong kind."""
        if not names:
            return "string"
        following: dict[str, set[str]] = {"": set()}
        for name in names:
            self._count(len(name) // 16 * len(name) // 16)
            for length, letter in enumerate(name):
                following[name[:length]].add(letter)
                following.setdefault(name[: length + 1], set())
        taken = set(names)
        rules: dict[str, str] = {}
        for start in sorted(following, key=len, reverse=True):
            letters = sorted(following[start])
            options = [f"{one_character([(ord(letter), ord(letter))])} {rules[start + letter]}" for letter in letters]
            options.append(f"{character_except(letters)} character*")
            rules[start] = self._rule(f"({' | '.join(options)})" + ("" if start in taken else "?"))
        return f'["] {rules[""]} ["] after'
