"""llama.cpp's grammar for a reply, with our rules for the JSON in it: its own admit values that a schema forbids."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ..._schema.converter import convert_parts
from ..._schema.portable import arguments_of
from ..request import Schema
from . import gbnf

# llama.cpp names such a rule after the place of its tool, and of its argument where a family writes each apart.
_ARGUMENTS = re.compile(r"^(?:tool|ling3-arg)-(\d+)(?:(?:-arg)?-(\d+))?-schema(?= ::=)", re.MULTILINE)
_ANSWER = ("response-format-schema", "response-format")
_WHOLE = {"$ref": "#"}


def for_calls(grammar: str, schemas: Sequence[Schema]) -> str:
    """`schemas` are the parameters of the tools that llama.cpp was given."""
    places: dict[int, dict[str, str | None]] = defaultdict(dict)
    for rule in _ARGUMENTS.finditer(grammar):
        places[int(rule[1])][rule[0]] = rule[2]
    ours = []
    for tool, rules in places.items():
        arguments = arguments_of(schemas[tool]) if any(rules.values()) else []
        parts = {name: _WHOLE if place is None else arguments[int(place)] for name, place in rules.items()}
        ours.append(gbnf.embedded(convert_parts(schemas[tool], parts), f"tool{tool}", keep=parts))
    return _without(grammar, {name for rules in places.values() for name in rules}) + "".join(ours)


def for_answer(grammar: str, schema: Schema) -> str:
    for name in _ANSWER:
        if f"\n{name} ::=" in f"\n{grammar}":
            ours = gbnf.embedded(convert_parts(schema, {name: _WHOLE}), "answer", keep={name})
            return _without(grammar, {name}) + ours
    return grammar


def _without(grammar: str, rules: set[str]) -> str:
    """llama.cpp writes each rule on one line."""
    return "\n".join(line for line in grammar.split("\n") if line.partition(" ")[0] not in rules)
