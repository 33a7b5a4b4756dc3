"""Tells llama.cpp's parsers and templates about a schema, of which they can read only a part."""

import copy
from typing import Any

from .algebra import KEYWORDS_BY_TYPE, OURS_BY_TYPE, TYPES, Schema, both
from .converter import find_slips
from .negation import possible_types
from .reader import Reader
from .references import References

SCALARS = frozenset(("number", "integer", "boolean", "null"))
_CHOICE_DEPTH = 6
_ELEMENT_DEPTH, _REPEATS = 12, 3  # how far the stand-in for MiniMax M3 goes, and how often into one reference


def reader_of(schema: Schema, mend: bool = True) -> tuple[Reader, Schema]:
    """A reader that forgives, and the copy of the schema that it reads. With `mend`, that is as the grammar has it."""
    references = References(document := copy.deepcopy(schema))
    if mend:
        find_slips(references, mend=True)
    return Reader(references, lenient=True), document


def implied_type(flat: Schema) -> list[str]:
    """For a schema without `type`, that of its keywords, if it has any."""
    return [name for name, keys in KEYWORDS_BY_TYPE.items() if flat.keys() & {*keys, *OURS_BY_TYPE[name]}][:1]


def _choices(flat: Schema) -> list[Any]:
    return flat.get("oneOf") or flat.get("anyOf") or []


def types_in(reader: Reader, schema: Any, depth: int = 0) -> list[str]:
    """The types that the schema's grammar may allow, in its order. Null is last."""
    reader.count(1)
    if (flat := reader.flat(schema)) is None:
        return []
    names = flat.get("type", ())
    if _choices(flat) and depth < _CHOICE_DEPTH:
        names = [name for choice in _choices(flat) for name in types_in(reader, choice, depth + 1)]
    elif not names:
        names = TYPES if "enum" in flat or _choices(flat) else implied_type(flat) or TYPES
    possible = possible_types(flat)
    possible |= {"number"} if "integer" in possible and "number" in names and "integer" not in names else set()
    return sorted(dict.fromkeys(name for name in names if name in possible), key=lambda name: name == "null")


def properties_in(reader: Reader, schema: Any, depth: int = 0) -> dict[str, Any]:
    """The declared or required properties, with those of the schema's choices."""
    reader.count(1)
    flat = reader.flat(schema) or {}
    options: dict[str, list[Any]] = {}
    for choice in _choices(flat) if depth < _CHOICE_DEPTH else ():
        for name, part in properties_in(reader, choice, depth + 1).items():
            options.setdefault(name, []).append(part)
    names = dict.fromkeys((*flat.get("properties", ()), *flat.get("required", ()), *options))
    return {n: both(reader.value_of(flat, n), {"anyOf": options[n]} if n in options else True) for n in names}


def reads_as_text(types: list[str]) -> bool:
    """Whether llama.cpp's parser is to take such an argument for text, which then gets its type from us."""
    return "string" in types or "null" in types or SCALARS.issuperset(types)


def stand_in(schema: Schema, nested: bool) -> Schema:
    """The properties from which llama.cpp builds a parser that reads whatever our grammar for `schema` allows.

    `nested` is for a family that writes a tag for each value at any depth.
    """
    reader, document = reader_of(schema)
    members = properties_in(reader, document)
    return {name: _shape(reader, part, () if nested else None, True) for name, part in members.items()}


def _shape(reader: Reader, schema: Any, inside: tuple[str, ...] | None, at_top: bool = False) -> Schema:
    types = types_in(reader, schema)
    if "string" in types or (at_top and (reads_as_text(types) if inside is None else SCALARS.issuperset(types))):
        return {"type": "string"}
    shapes: list[Schema] = []
    if inside is not None and len(inside) < _ELEMENT_DEPTH and inside.count(key := repr(schema)) < _REPEATS:
        flat, inside = reader.flat(schema) or {}, (*inside, key)
        if members := properties_in(reader, schema):
            shapes.append({"properties": {name: _shape(reader, part, inside) for name, part in members.items()}})
        for array in filter(None, map(reader.flat, _choices(flat) or [schema])):
            if "array" in types_in(reader, array) and "prefixItems" not in array:
                shapes.append({"type": "array", "items": _shape(reader, array.get("items", True), inside)})
    json = {"type": "integer"}  # its parser reads any JSON
    return {"anyOf": [*shapes, json]} if shapes else json


def for_strict_templates(schema: Schema) -> Schema:
    """The schema with one `type` on every value, `items` on every array and so on, which some templates count on."""
    reader, document = reader_of(schema, mend=False)
    return _strict(reader, document)


def _strict(reader: Reader, schema: Any) -> Schema:
    found = dict(schema) if isinstance(schema, dict) else {}
    for key, kind in (("properties", dict), ("required", list), ("enum", list), ("anyOf", list), ("oneOf", list)):
        if key in found and not isinstance(found[key], kind):
            found[key] = kind()
    if not isinstance(found.get("description", ""), str):
        del found["description"]
    if "enum" in found:
        found["enum"] = [value for value in found["enum"] if value is not None]
    for key in found.keys() & {"anyOf", "oneOf"}:
        found[key] = [_strict(reader, choice) for choice in found[key]]
    # Any value may be written as a string, which makes that the least misleading guess.
    types = types_in(reader, schema)
    found["type"] = types[0] if 0 < len(types) < len(TYPES) else "string"
    if found["type"] == "array":
        found["items"] = _strict(reader, found.get("items"))
    if "properties" in found:
        found["properties"] = {name: _strict(reader, member) for name, member in found["properties"].items()}
    return found
