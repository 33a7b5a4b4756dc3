"""Respells a schema for llama.cpp, whose converter and templates read only a part of JSON Schema."""

import re
from contextlib import suppress
from typing import Any

from .algebra import KEYWORDS_BY_TYPE, Invalid, Schema, constraints, follow, merge

_SHORTHANDS = {r"\d": "0-9", r"\w": "0-9A-Z_a-z", r"\s": " "}
# Quotes, backslashes and control characters are left out: llama.cpp would write them into the JSON unescaped.
_CHARACTER = r"\\[dws]|\\[ !#-/:-@\[\]-`{-~]|[^\\\"\x00-\x1F\[\]]"
_OPERATOR = r"\((?:\?:|(?!\?))|[)|*+?]|\{\d{1,9}(?:,\d{0,9})?\}"
_PIECE = re.compile(rf"({_OPERATOR})|\[(\^?)((?:{_CHARACTER})+)\]|\.|(?![$^({{])({_CHARACTER})")
_NONE_OF = r"^\x22\x5C\x00-\x1F"
_MOST_GROUPS = 64
# llama.cpp reads bounds into C integers, where a larger one wraps around.
_BOUNDS = {**dict.fromkeys(("maxLength", "maxItems"), 2**31), **dict.fromkeys(KEYWORDS_BY_TYPE["number"], 2**63 - 1)}


def for_converter(document: Schema, label: str) -> Schema:
    """The constraints of a valid schema, less those on which llama.cpp's converter would fail or print a warning.

    It names rules after references, across all the schemas of a request, so each needs a `label` of its own.
    """
    names: dict[str, str] = {}
    pending: list[str] = []

    def respell(schema: Any) -> Schema | None:
        try:
            found = constraints(schema)
        except Invalid:
            return None
        found = {key: value for key, value in found.items() if key not in _BOUNDS or abs(value) < _BOUNDS[key]}
        if reference := found.get("$ref"):
            if reference not in names:
                names[reference] = f"{label}-{len(names)}"
                pending.append(reference)
            found["$ref"] = f"#/$defs/{names[reference]}"
        if len(found.get("type", ())) == 1:
            (found["type"],) = found["type"]
        if pattern := _pattern(found.pop("pattern", "")):
            found["pattern"] = pattern
        if "properties" in found:
            members = {name: respell(member) for name, member in found["properties"].items()}
            found["properties"] = {name: member for name, member in members.items() if member is not None}
        for key in found.keys() & {"allOf", "anyOf", "oneOf", "prefixItems"}:
            found[key] = [part for part in map(respell, found[key]) if part is not None]
        if "items" in found and "prefixItems" not in found:
            items = respell(found["items"])
            found.update({"items": {}, "maxItems": 0} if items is None else {"items": items})
        else:
            found.pop("items", None)  # it would hide the tuple
        if isinstance(others := found.get("additionalProperties"), dict):
            found["additionalProperties"] = False if (kept := respell(others)) is None else kept
        return found

    root = respell(_inlined(document, document)) or {}
    definitions: dict[str, Schema] = {}
    while pending:
        reference = pending.pop()
        with suppress(Invalid):  # in a part that nothing reaches
            definitions[names[reference]] = respell(follow(document, reference)) or {}
    return {**root, "$defs": definitions} if definitions else root


def _inlined(schema: Any, document: Schema) -> Schema:
    """Families that write each argument apart look for `properties` at the top, and not behind a reference."""
    found = constraints(schema)
    parts = [follow(document, found.pop("$ref"))] if "$ref" in found else []
    for part in [*parts, *found.pop("allOf", ())]:
        found = merge(found, _inlined(part, document), set())
    return found


def _pattern(pattern: str) -> str | None:
    """With each character as a class: llama.cpp may repeat a whole run of literals, or one byte of a letter."""
    if not (pattern.startswith("^") and pattern.endswith("$")) or pattern.count("(") > _MOST_GROUPS:
        return None
    pieces, position, end = [], 1, len(pattern) - 1
    while position < end:
        if not (piece := _PIECE.match(pattern, position, end)):
            return None
        operator, negated, listed, single = piece.groups("")
        members = re.sub(r"\\.", lambda m: _SHORTHANDS.get(m[0], f"\\x{ord(m[0][1]):02X}"), listed + single)
        if not operator:
            pieces.append(f"[{_NONE_OF if negated or not members else ''}{members}]")
        elif not (operator == "?" and pieces and pieces[-1][-1] in "*+?}"):  # laziness changes no match
            pieces.append(operator)
        position = piece.end()
    return f"^{''.join(pieces)}$" if pieces else None


def for_strict_templates(schema: Any, document: Schema) -> Schema:
    """The schema with one `type` on every value and `items` on every array, which some templates take for granted."""
    found = dict(schema) if isinstance(schema, dict) else {}
    described = [found]
    for key in ("anyOf", "oneOf"):
        if isinstance(found.get(key), list):
            found[key] = [for_strict_templates(choice, document) for choice in found[key]]
            described += found[key]
    with suppress(Invalid):
        described.append(constraints(follow(document, str(found.get("$ref")))))
    types = [part["type"] if isinstance(part["type"], list) else [part["type"]] for part in described if "type" in part]
    names = [name for listed in types for name in listed]
    # Any value may be written as a string, which makes that the least misleading guess.
    found["type"] = min(names, key=lambda name: name == "null", default="string")
    if found["type"] == "array":
        found["items"] = for_strict_templates(found.get("items"), document)
    if isinstance(members := found.get("properties"), dict):
        found["properties"] = {name: for_strict_templates(member, document) for name, member in members.items()}
    return found
