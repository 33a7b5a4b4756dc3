"""Respells a schema for llama.cpp, whose converter and templates read only a part of JSON Schema."""

from contextlib import suppress
from typing import Any

from .algebra import KEYWORDS_BY_TYPE, Invalid, Schema, constraints, follow, merge

# How far to look for a value's type. This depth reaches the model in Pydantic's Optional[Model].
_TYPE_DEPTH, _TYPE_WIDTH = 2, 8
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
        if found.pop("pattern", None):
            found.setdefault("type", ["string"])
        if len(found.get("type", ())) == 1:
            (found["type"],) = found["type"]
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
    root = {**root, "$defs": definitions} if definitions else root
    if "properties" in root:
        root["properties"] = {name: _as_argument(member, root) for name, member in root["properties"].items()}
    return root


def _as_argument(schema: Schema, document: Schema) -> Schema:
    """For families that write each argument apart. Some take it for text unless it has another `type` at its top."""
    names = _types(schema, document)
    if not names or "string" in names or schema.get("type") in ("object", "array"):
        return schema
    # llama.cpp reads a choice before the type beside it, and gives it a rule of its own, which a number lacks.
    return {"type": names[0], "anyOf": schema.get("anyOf") or [schema]}


def _types(schema: Any, document: Schema, depth: int = 0) -> list[str]:
    """The types that the schema names, itself or in the first levels of its choices and references. Null is last."""
    names: list[str] = []
    with suppress(Invalid):
        found = constraints(schema)
        names += found.get("type", ())
        parts = [part for key in ("allOf", "anyOf", "oneOf") for part in found.get(key, ())[:_TYPE_WIDTH]]
        parts += [follow(document, found["$ref"])] if "$ref" in found else []
        if depth < _TYPE_DEPTH and not names:
            names = [name for part in parts for name in _types(part, document, depth + 1)]
    return sorted(dict.fromkeys(names), key=lambda name: name == "null")


def arguments_of(document: Schema) -> list[Any]:
    """The schemas of the properties that `for_converter` keeps, in its order."""
    members = _inlined(document, document).get("properties", {})
    return [members[name] for name in for_converter(document, "").get("properties", ())]


def _inlined(schema: Any, document: Schema) -> Schema:
    """Families that write each argument apart look for `properties` at the top, and not behind a reference."""
    found = constraints(schema)
    parts = [follow(document, found.pop("$ref"))] if "$ref" in found else []
    for part in [*parts, *found.pop("allOf", ())]:
        found = merge(found, _inlined(part, document), set())
    return found


def for_strict_templates(schema: Any, document: Schema) -> Schema:
    """The schema with one `type` on every value and `items` on every array, which some templates take for granted."""
    found = dict(schema) if isinstance(schema, dict) else {}
    for key in ("anyOf", "oneOf"):
        if isinstance(found.get(key), list):
            found[key] = [for_strict_templates(choice, document) for choice in found[key]]
    # Any value may be written as a string, which makes that the least misleading guess.
    found["type"] = next(iter(_types(schema, document)), "string")
    if found["type"] == "array":
        found["items"] = for_strict_templates(found.get("items"), document)
    if isinstance(members := found.get("properties"), dict):
        found["properties"] = {name: for_strict_templates(member, document) for name, member in members.items()}
    return found
