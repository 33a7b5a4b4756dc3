"""Operations on schemas themselves: following a reference, and requiring two at once."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
KEYWORDS_BY_TYPE = {
    "object": ("properties", "additionalProperties", "required"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}
UNENFORCED = (
    "not", "if", "multipleOf", "uniqueItems", "contains", "minProperties", "maxProperties", "patternProperties",
    "propertyNames", "dependentRequired", "dependentSchemas", "dependencies",
)  # fmt: skip
_CONSTRAINTS = frozenset(("$ref", "allOf", "anyOf", "oneOf", "type", "const", "enum")).union(
    UNENFORCED, *KEYWORDS_BY_TYPE.values()
)
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), list),
    **dict.fromkeys((*KEYWORDS_BY_TYPE["number"], *_COUNTS), (int, float)),
    "properties": dict,
    "type": (str, list),
}


class Invalid(Exception):
    """The schema is malformed."""


class Impossible(Invalid):
    """No value fits the schema. Where it is one choice among several, the others remain."""


def constraints(schema: Any) -> Schema:
    """The keywords that constrain, checked and in one spelling."""
    if schema is False:
        raise Impossible("it allows no value")
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise Invalid(f"expected a schema, found {type(schema).__name__}")
    found = {
        key: value
        for key, value in schema.items()
        # Hand-written schemas are full of `"required": true`, which draft 3 had and no later one reads.
        if key in _CONSTRAINTS and (value is not None or key == "const") and (key, type(value)) != ("required", bool)
    }
    for key, value in found.items():
        if not isinstance(value, _SHAPES.get(key, object)):
            raise Invalid(f"{key} cannot be of the type {type(value).__name__}")
    for key in (key for key in _COUNTS if key in found):
        if found[key] < 0 or found[key] % 1:
            raise Invalid(f"{key} must be a whole number, 0 or more")
        found[key] = int(found[key])
    if not all(isinstance(name, str) for name in found.get("required", ())):
        raise Invalid("required must list strings")

    if isinstance(found.get("type"), str):
        found["type"] = [found["type"]]
    for name in found.get("type", ()):
        if name not in TYPES:
            raise Invalid(f"{name!r} is not a type. The types are {', '.join(TYPES)}")
    if "const" in found:
        constant = found.pop("const")
        found["enum"] = _common([constant], found.get("enum", [constant]))
    if isinstance(found.get("items"), list):
        found["prefixItems"] = found.pop("items")
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(found.get(flag), bool) and found.pop(flag) and bound in found:  # draft 4
            found[flag] = found.pop(bound)
    return found


def follow(document: Any, reference: str) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise Invalid(f"the $ref {reference!r} does not point into this schema. Copy its target into $defs")
    target = document
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise Invalid(f"the $ref {reference!r} leads nowhere: there is no {name!r}") from None
    return target


def _common(first: list[Any], second: list[Any]) -> list[Any]:
    # In Python, and not in JSON, True equals 1.
    def identity(value: Any) -> object:
        return repr(value) if isinstance(value, bool | list | dict | str) else value

    allowed = set(map(identity, second))
    return [value for value in first if identity(value) in allowed]


def _both(first: Any, second: Any) -> Any:
    return second if first is True else first if second is True else {"allOf": [first, second]}


def merge(first: Schema, second: Schema, ignored: set[str]) -> Schema:
    """What fits both. Each has been through `constraints`, and has no $ref or allOf left."""
    merged = {**second, **first}
    for key in first.keys() & second.keys():
        a, b = first[key], second[key]
        if key.startswith(("min", "exclusiveMin")) and key not in UNENFORCED:
            merged[key] = max(a, b)
        elif key.startswith(("max", "exclusiveMax")) and key not in UNENFORCED:
            merged[key] = min(a, b)
        elif key == "required":
            merged[key] = list(dict.fromkeys(a + b))
        elif key == "enum":
            merged[key] = _common(a, b)
        elif key == "type":
            a, b = (names + ["integer"] * ("number" in names) for names in (a, b))
            merged[key] = [name for name in a if name in b]
        elif key in ("items", "additionalProperties"):
            merged[key] = _both(a, b)
        elif key in ("anyOf", "oneOf"):
            merged[key] = [{"allOf": [choice, {key: b}]} for choice in a]
        elif key in ("pattern", "format") and a != b:
            ignored.add(f"a second {key} for one value")
    if "prefixItems" in merged:
        length = max(len(side.get("prefixItems", ())) for side in (first, second))
        padded = (side.get("prefixItems", []) + [side.get("items", True)] * length for side in (first, second))
        merged["prefixItems"] = list(map(_both, *padded))[:length]
    if "properties" in merged:
        merged["properties"] = {
            name: _both(*(property_schema(side, name) for side in (first, second)))
            for name in {**first.get("properties", {}), **second.get("properties", {})}
        }
    return merged


def property_schema(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))
