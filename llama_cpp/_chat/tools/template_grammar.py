"""llama.cpp's grammar for a reply, with our rules for the values in it. It has seen only stand-ins for the schemas."""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from ..._errors import ChatTemplateError
from ..._limits import limits
from ..._native.chat import Applied
from ..._native.grammar import schema_to_gbnf
from ..._schema.arguments import Notation
from ..request import Schema, parameters_of
from . import gbnf

_ANSWER = ("response-format-schema", "response-format")
_KEPT_TOOLS, _KEPT_SIZE = 256, 2**15
_kept: dict[tuple[Any, ...], str] = {}
_TOKEN = re.compile(r"(?<!!)<\[\d+\]>")


def notation_of(applied: Applied) -> Notation:
    tokens = tuple(dict.fromkeys(_TOKEN.findall(applied.grammar)))
    return Notation(applied.syntax, applied.text_form, applied.json_form, tokens)


def for_calls(applied: Applied, functions: Sequence[dict[str, Any]]) -> str:
    """`functions` are those that llama.cpp was given. For the names of the rules, see shim/arguments.h."""
    rules, notation = _rules(applied.grammar), notation_of(applied)
    ours = []
    for index, function in enumerate(functions):
        ours.append(_arguments(parameters_of(function), notation, f"t{index}"))
        rules[f"tool-{index}-schema" if f"tool-{index}-schema" in rules else f"tool-{index}-arguments"] = f"t{index}"
    for name, body in rules.items():
        if "tool-any-name" in body:
            calls = (
                body.replace("tool-any-name", gbnf.literal(f["name"])).replace("tool-any-", f"tool-{index}-")
                for index, f in enumerate(functions)
            )
            rules[name] = " | ".join(f"({call})" for call in calls)
    return _text(rules) + "".join(ours)


def _arguments(schema: Schema, notation: Notation, name: str) -> str:
    """Agents offer the same tools on every turn, so their rules are kept. Those that bring a warning are not."""
    key = json.dumps(schema), notation, name, astuple(limits)
    if rules := _kept.get(key):
        return rules
    readers = []

    def converter(reader: Any, *rest: Any) -> Any:
        readers.append(reader)
        return notation.converter(reader, *rest)

    rules = gbnf.embedded(schema_to_gbnf(schema, lenient=True, indented=True, converter=converter), name)
    if not readers[-1].loosened and len(key[0]) + len(rules) < _KEPT_SIZE:
        if len(_kept) >= _KEPT_TOOLS:
            _kept.clear()
        _kept[key] = rules
    return rules


def for_answer(grammar: str, schema: Schema) -> str:
    if not grammar:
        return grammar
    rules = _rules(grammar)
    if not (name := next((name for name in _ANSWER if name in rules), None)):
        raise ChatTemplateError("llama.cpp has no place for a response_format under this chat template.")
    return _text({**rules, name: "answer"}) + gbnf.embedded(schema_to_gbnf(schema, indented=True), "answer")


def _rules(grammar: str) -> dict[str, str]:
    """llama.cpp writes each rule on one line."""
    return {name: body for name, _, body in (line.partition(" ::= ") for line in grammar.split("\n")) if name}


def _text(rules: dict[str, str]) -> str:
    return "".join(f"{name} ::= {body}\n" for name, body in rules.items())
