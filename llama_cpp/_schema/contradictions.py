"""Finds the parts of a schema whose own keywords leave no value, which is a slip and not a way to write `false`.

The converter cannot tell: it also joins parts that were never meant to meet, and leaves out what proves impossible.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from .algebra import KEYWORDS_BY_TYPE, Impossible, Invalid, Schema
from .reader import Reader
from .references import References
from .validation import fits_beside_enum

_BY_NAME = ("properties", "patternProperties", "dependentSchemas")
_INSIDE = (
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "additionalProperties",
    "unevaluatedProperties", "propertyNames", "allOf", "anyOf", "oneOf", "then", "else",
)  # fmt: skip
_FOLDED = ("$ref", "allOf")
# By type, the keywords that can contradict each other.
_RIVALS = {
    "string": KEYWORDS_BY_TYPE["string"],
    **dict.fromkeys(("number", "integer"), (*KEYWORDS_BY_TYPE["number"], "multipleOf")),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties", "additionalProperties"),
}
_SUSPECTS = {"enum", "const", "type", "anyOf", "oneOf", "allOf"}.union(*_RIVALS.values())


def contradictions(
    references: References, reader: Reader, build: Callable[[Schema], object], mend: bool
) -> Iterator[tuple[str, str]]:
    """The place and the reason of each. `build` raises `Impossible` for a string or number that cannot be.

    With `mend`, the keywords at fault are taken out of the document.
    """
    # A part is mended before those that fold it in.
    for place, part in sorted(_parts(references), key=lambda entry: bool(entry[1].keys() & _FOLDED)):
        if part.keys().isdisjoint(_SUSPECTS):
            continue
        with suppress(Impossible):  # it folds in `false`
            flat = reader.flatten(reader.read({**part, "nullable": False}))
            for reason, keywords in _faults(reader, flat, build):
                yield place, reason
                for keyword in (*keywords, *_FOLDED) if mend else ():
                    part.pop(keyword, None)


def _parts(references: References) -> Iterator[tuple[str, Schema]]:
    """Those that describe a value, and not those that only test one."""
    seen: set[int] = set()
    todo: list[tuple[str, Any]] = [("#", references.follow("#"))]
    for place, part in todo:
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield (place := place[-100:]), part
        for key, value in part.items():
            if key == "$ref" and isinstance(value, str):
                with suppress(Invalid):
                    todo.append((value, references.follow(value)))
            elif key in _BY_NAME and isinstance(value, dict):
                todo += ((f"{place}/{key}/{name}", member) for name, member in value.items())
            elif key in _INSIDE and isinstance(value, list):
                todo += ((f"{place}/{key}/{index}", member) for index, member in enumerate(value))
            elif key in _INSIDE:
                todo.append((f"{place}/{key}", value))


def _faults(reader: Reader, flat: Schema, build: Callable[[Schema], object]) -> Iterator[tuple[str, tuple[str, ...]]]:
    for key in ("type", "enum", "anyOf", "oneOf"):
        if flat.get(key) == []:
            yield f"{key} leaves no value to choose", (key, "const") if key == "enum" else (key,)
    if values := flat.get("enum"):
        if not any(fits_beside_enum(reader, value, flat) for value in values):
            yield "enum leaves no value to choose", ("enum", "const", "type")
        return
    for name in flat.get("type") or [name for name, keys in KEYWORDS_BY_TYPE.items() if flat.keys() & keys][:1]:
        try:
            if name in ("array", "object"):
                _check_counts(flat, name)
            elif name in _RIVALS and ("pattern" in flat or len(flat.keys() & {*_RIVALS[name], "#multiple"}) > 1):
                build({**flat, "type": [name]})
        except Impossible as error:
            yield str(error), _RIVALS[name]


def _check_counts(flat: Schema, name: str) -> None:
    fewest, most = _RIVALS[name][:2]
    required = set(flat.get("required", ()) if name == "object" else ())
    if max(flat.get(fewest, 0), len(required)) > flat.get(most, math.inf):
        raise Impossible(f"{most} is below what it asks for")
    is_closed = flat.get("additionalProperties") is False and "#keys" not in flat
    if is_closed and (unknown := required - flat.get("properties", {}).keys()):
        raise Impossible(f"it requires {min(unknown)[:40]!r}, and allows no value for it")
