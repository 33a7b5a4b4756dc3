"""The ways in which a value can fail a schema, for `not`, `oneOf`, `if` and dependencies."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any

from .algebra import TYPES, Schema, both, identity, sealed
from .reader import Reader
from .regex import exactly
from .validation import types_of

_DEPTH = 2  # of the properties by which two objects are told apart
_MOST_PAIRS = 4  # branches of a negated oneOf that may overlap
_OPPOSITES = {
    "minimum": "exclusiveMaximum", "exclusiveMaximum": "minimum",
    "maximum": "exclusiveMinimum", "exclusiveMinimum": "maximum",
}  # fmt: skip
_WORDS = re.compile(r"\^(?:([\w-]+)|\(([\w|-]+)\))\$")
_NOUNS = {"string": "Length", "array": "Items", "object": "Properties"}


class Inexpressible(Exception):
    """No schema says how that one can fail."""


def possible_types(flat: Schema) -> set[str]:
    names = set(flat.get("type", TYPES))
    names |= {"integer"} if "number" in names else set()
    if "enum" in flat:
        return names & {name for value in flat["enum"] for name in types_of(value)}
    return names


def _values(flat: Schema) -> list[Any] | None:
    """All that may fit, if the schema lists them."""
    if "enum" not in flat and flat.get("type") == ["string"] and (words := _WORDS.fullmatch(flat.get("pattern", ""))):
        return (words[1] or words[2]).split("|")
    return flat.get("enum")


def disjoint(reader: Reader, first: Schema | None, second: Schema | None, depth: int = 0) -> bool:
    """True only if no value fits both. It sees types, enums and required properties."""
    if first is None or second is None or not (shared := possible_types(first) & possible_types(second)):
        return True
    if (ours := _values(first)) and (theirs := _values(second)):
        reader.count((len(ours) + len(theirs)) // 32)
        return set(map(identity, ours)).isdisjoint(map(identity, theirs))
    if shared != {"object"} or depth == _DEPTH:
        return False
    for name in dict.fromkeys((*first.get("required", ()), *second.get("required", ()))):
        reader.count(depth)
        a, b = (reader.value_of(side, name) for side in (first, second))
        if a is False or b is False:
            return True
        if a is not True and b is not True and disjoint(reader, reader.flat(a), reader.flat(b), depth + 1):
            return True
    return False


def overlaps(reader: Reader, branches: Sequence[Schema | None]) -> list[list[int]]:
    """For each branch of a union, the others that may share a value with it."""
    found: list[list[int]] = [[] for _ in branches]
    if not _are_tagged(reader, [branch for branch in branches if branch is not None]):
        reader.count(len(branches) ** 2 // 8)
        for first, second in combinations(range(len(branches)), 2):
            if not disjoint(reader, branches[first], branches[second]):
                found[first].append(second)
                found[second].append(first)
    return found


def _are_tagged(reader: Reader, branches: list[Schema]) -> bool:
    """The usual long union has constants, or objects with a constant each, and needs no look at its pairs."""

    def differ(tags: Sequence[Schema | None]) -> bool:
        values: list[Hashable] = [identity(value) for tag in tags if tag for value in tag.get("enum", ())]
        return all(tag and "enum" in tag for tag in tags) and len(set(values)) == len(values)

    return differ(branches) or any(
        all(branch.get("type") == ["object"] and name in branch.get("required", ()) for branch in branches)
        and differ([reader.flat(reader.value_of(branch, name)) for branch in branches])
        for name in branches[0].get("required", ())
    )


def failures(reader: Reader, schema: Schema, negated: Schema) -> Iterator[Any]:
    """A value of `schema`, which has one type, fails `negated` exactly if it fits one of these."""
    negated = sealed(negated)
    (kind,) = schema["type"]
    yield from negated.get("#not", ())
    for options in (
        *(negated[key] for key in ("anyOf", "oneOf") if key in negated),
        *(o for _, o in negated.get("#cases", ())),
    ):
        yield {"#not": tuple(options)}
    if options := negated.get("oneOf"):
        others = overlaps(reader, list(map(reader.flat, options)))
        if sum(map(bool, others)) > _MOST_PAIRS:
            raise Inexpressible
        yield from (both(options[a], options[b]) for a, later in enumerate(others) for b in later if a < b)

    if noun := _NOUNS.get(kind):
        if least := negated.get(f"min{noun}"):
            yield {f"max{noun}": least - 1}
        if (most := negated.get(f"max{noun}")) is not None and most < schema.get(f"max{noun}", most + 1):
            yield {f"min{noun}": most + 1}
    values = [value for value in negated.get("enum", ()) if kind in types_of(value)]
    if kind == "string":
        patterns = reader.patterns_of(negated) + ([exactly(values)] if values else [])
        known = reader.patterns_of(schema)
        yield from ({"#unlike": (pattern,)} for pattern in patterns if pattern not in known)
        yield from ({"pattern": pattern} for pattern in negated.get("#unlike", ()))
    elif kind in ("number", "integer"):
        yield from _of_number(kind, negated, sorted(values))
    elif values or ("uniqueItems" in negated.keys() - schema.keys() and kind == "array"):
        raise Inexpressible
    elif kind == "array":
        yield from _of_array(reader, schema, negated)
    else:
        yield from _of_object(reader, schema, negated)


def _of_number(kind: str, negated: Schema, values: list[float]) -> Iterator[Schema]:
    yield from ({opposite: negated[key]} for key, opposite in _OPPOSITES.items() if key in negated)
    yield from ({"#indivisible": (divisor,)} for divisor in negated.get("#multiple", ()))
    yield from ({"#multiple": (divisor,)} for divisor in negated.get("#indivisible", ()))
    if kind == "number" and "number" not in negated.get("type", TYPES):
        yield {"#indivisible": (1,)}
    if values:
        gaps = zip([None, *values], [*values, None], strict=True)
        yield from ({"exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in gaps)


def _may_fail(reader: Reader, own: Any, part: Any) -> bool:
    return reader.flat(own) is not None and reader.flat(part) != {} and reader.flat(own) != reader.flat(part)


def _of_array(reader: Reader, schema: Schema, negated: Schema) -> Iterator[Schema]:
    own, prefix = schema.get("prefixItems", []), negated.get("prefixItems", [])
    rest = negated.get("items", True)
    for index, part in enumerate(prefix + [rest] * (len(own) - len(prefix))):
        if _may_fail(reader, own[index] if index < len(own) else schema.get("items", True), part):
            yield {"minItems": index + 1, "prefixItems": [*[True] * index, {"not": part}]}
    described = max(len(own), len(prefix))
    if schema.get("maxItems", described + 1) > described and _may_fail(reader, schema.get("items", True), rest):
        if rest is not False and described:
            raise Inexpressible
        yield {"minItems": described + 1} if rest is False else {"contains": {"not": rest}}
    for part, least, most in negated.get("#contains", ()):
        if (least, most) != (1, None):
            raise Inexpressible
        yield {"items": {"not": part}}


def _of_object(reader: Reader, schema: Schema, negated: Schema) -> Iterator[Schema]:
    required = schema.get("required", ())
    yield from ({"properties": {name: False}} for name in negated.get("required", ()) if name not in required)
    names = dict.fromkeys((*schema.get("properties", ()), *required, *negated.get("properties", ())))
    for name in names:
        if _may_fail(reader, reader.value_of(schema, name), part := reader.value_of(negated, name)):
            yield {"required": [name], "properties": {name: {"not": part}}}

    def of_other_keys(side: Schema) -> list[Any]:
        return [side.get("additionalProperties", True), *(group[1:] for group in side.get("#keys", ()))]

    own, theirs = of_other_keys(schema), of_other_keys(negated)
    if negated.get("propertyNames", True) not in (True, schema.get("propertyNames")):
        raise Inexpressible
    if own[0] is not False and len(theirs) > 1 and theirs != own[: len(theirs)]:
        raise Inexpressible
    if _may_fail(reader, own[0], theirs[0]):
        yield {"#stranger": ((list(names), theirs[0]),)}
