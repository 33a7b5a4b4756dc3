"""Whether a given value fits a schema. The members of an `enum` are sorted out with it."""

import math
from typing import Any

from .algebra import Schema, identity, sealed
from .numbers import exact
from .reader import Reader

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def types_of(value: Any) -> set[str]:
    if type(value) in _TYPES:
        return {_TYPES[type(value)]}
    return {"number"} if value % 1 else {"number", "integer"}


def bounds_of(schema: Schema, whole: bool) -> tuple[float | None, float | None]:
    """The lowest and highest number allowed."""
    lows, highs = ([schema[key]] if key in schema else [] for key in ("minimum", "maximum"))
    if (bound := schema.get("exclusiveMinimum")) is not None:
        lows.append(math.floor(bound) + 1 if whole else math.nextafter(bound, math.inf))
    if (bound := schema.get("exclusiveMaximum")) is not None:
        highs.append(math.ceil(bound) - 1 if whole else math.nextafter(bound, -math.inf))
    return max(lows, default=None), min(highs, default=None)


def fits(reader: Reader, value: Any, schema: Any, depth: int = 0) -> bool:
    reader.check_depth(depth)
    if (flat := reader.flat(schema)) is None:
        return False
    reader.count(1 + len(flat.get("enum", ())) // 64)
    if "enum" in flat and identity(value) not in map(identity, flat["enum"]):
        return False
    return fits_beside_enum(reader, value, flat, depth)


def fits_beside_enum(reader: Reader, value: Any, flat: Schema, depth: int = 0) -> bool:
    def inner(part: Any, member: Any = value) -> bool:
        return part is True or fits(reader, member, part, depth + 1)

    def counted(noun: str) -> bool:
        return bool(flat.get(f"min{noun}", 0) <= len(value) <= flat.get(f"max{noun}", math.inf))

    kinds = types_of(value)
    if (
        kinds.isdisjoint(flat.get("type", kinds))
        or any(map(inner, flat.get("#not", ())))
        or not any(map(inner, flat.get("anyOf", [True])))
        or ("oneOf" in flat and sum(map(inner, flat["oneOf"])) != 1)
        or not all(any(map(inner, options)) for _, options in flat.get("#cases", ()))
    ):
        return False
    if "number" in kinds:
        low, high = bounds_of(flat, "integer" in kinds)
        return (
            (low is None or value >= low)
            and (high is None or value <= high)
            and not any(exact(value) % exact(divisor) for divisor in flat.get("#multiple", ()))
            and all(exact(value) % exact(divisor) for divisor in flat.get("#indivisible", ()))
        )
    if "string" in kinds:
        return (
            counted("Length")
            and all(reader.matches(pattern, value) for pattern in reader.patterns_of(flat))
            and not any(reader.matches(pattern, value) for pattern in flat.get("#unlike", ()))
        )
    flat = sealed(flat)
    if "array" in kinds:
        parts = flat.get("prefixItems", []) + [flat.get("items", True)] * len(value)
        return (
            counted("Items")
            and all(map(inner, parts, value))
            and ("uniqueItems" not in flat or len(set(map(identity, value))) == len(value))
            and all(
                least <= sum(inner(part, item) for item in value) <= (math.inf if most is None else most)
                for part, least, most in flat.get("#contains", ())
            )
        )
    return "object" not in kinds or (
        counted("Properties")
        and value.keys() >= set(flat.get("required", ()))
        and all(inner(flat.get("propertyNames", True), name) for name in value)
        and all(inner(reader.value_of(flat, name), member) for name, member in value.items())
    )
