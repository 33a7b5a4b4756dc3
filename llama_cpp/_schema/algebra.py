"""Operations on schemas themselves: bringing one into a single spelling, and requiring two at once.

A keyword that two schemas cannot share goes under a name of ours, whose value is a tuple. All its members apply:

    #not          schemas that must not fit
    #cases        (keyword, schemas of which one must fit)
    #like         patterns that must be found, beside `pattern`
    #unlike       patterns that must not be found
    #multiple     numbers that must divide the value
    #indivisible  numbers that must not
    #contains     (schema, minContains, maxContains)
    #keys         (the names of `properties`, patternProperties, additionalProperties or None)
    #stranger     (names, schema): a key that is none of the names must have a value that fails the schema
"""

from collections.abc import Callable, Hashable
from typing import Any
from urllib.parse import unquote

from .formats import FORMATS, UNENFORCED

Schema = dict[str, Any]

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
KEYWORDS_BY_TYPE = {
    "object": (
        "properties", "additionalProperties", "required", "minProperties", "maxProperties", "propertyNames",
        "unevaluatedProperties",
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": _BOUNDS,
}  # fmt: skip
OURS_BY_TYPE = {
    "object": ("#keys", "#stranger"),
    "array": ("#contains",),
    "string": ("#like", "#unlike"),
    "number": ("#multiple", "#indivisible"),
}
_OURS = frozenset(("#not", "#cases")).union(*OURS_BY_TYPE.values())
_FORMAT_BOUNDS = ("formatMinimum", "formatMaximum", "formatExclusiveMinimum", "formatExclusiveMaximum")
IGNORED = ("$dynamicRef", "$recursiveRef", *_FORMAT_BOUNDS)
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_COUNTS = tuple(side + noun for side in ("min", "max") for noun in ("Items", "Length", "Properties", "Contains"))
_SUBSCHEMAS = ("items", "additionalProperties", "propertyNames", "unevaluatedProperties", "unevaluatedItems")
_SHAPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("const", "not", "if", "then", "else", "contains", "additionalItems", *_SUBSCHEMAS), object),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(IGNORED, object),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), list),
    **dict.fromkeys((*_BOUNDS, *_COUNTS, "multipleOf"), (int, float)),
    **dict.fromkeys(("properties", "patternProperties", *_DEPENDENCIES), dict),
    "discriminator": object,
    "uniqueItems": bool,
    "type": (str, list),
}
_TYPE_NAMES = {
    "dict": "object", "list": "array", "tuple": "array", "str": "string", "float": "number", "int": "integer",
    "bool": "boolean", **{name: name for name in TYPES},
}  # fmt: skip


class Invalid(Exception):
    """The schema is malformed."""


class Impossible(Invalid):
    """No value fits the schema. Where it is one choice among several, the others remain."""


class TooCostly(Invalid):
    """The schema is past one of the limits."""


def refuse(reason: str) -> None:
    raise Invalid(reason)


def constraints(schema: Any, complain: Callable[[str], None] = refuse) -> Schema:
    """The keywords that constrain, checked and in one spelling. If `complain` returns, a broken one is left out."""
    if schema is False:
        raise Impossible("it allows no value")
    if not isinstance(schema, dict):
        if schema is not True and schema != []:  # PHP and Lua write an empty object as []
            complain(f"expected a schema, found {type(schema).__name__}")
        return {}
    is_nullable = schema.get("nullable") is True  # OpenAPI 3.0
    if is_nullable and ("type" not in schema or schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}):
        return {"anyOf": [{**schema, "nullable": False}, {"type": "null"}]}
    found: Schema = {}
    for key, value in schema.items():
        if key in _OURS and isinstance(value, tuple):
            found[key] = value
        # Hand-written schemas are full of `"required": true`, which draft 3 had and no later one reads.
        elif key not in _SHAPES or (value is None and key != "const") or (key, type(value)) == ("required", bool):
            pass
        elif (shape := _SHAPES[key]) in (list, dict) and value in ([], {}):
            found[key] = [] if shape is list else {}
        elif fault := _fault(key, value):
            complain(fault)
        else:
            found[key] = int(value) if key in _COUNTS else value

    if "type" in found:
        names = [found["type"]] if isinstance(found["type"], str) else found["type"]
        found["type"] = [_TYPE_NAMES.get(str(name).lower()) for name in names]
        if unknown := [name for name, known in zip(names, found["type"], strict=True) if not known]:
            complain(f"{unknown[0]!r} is not a type. The types are {', '.join(TYPES)}")
            del found["type"]
    if "const" in found:
        constant = found.pop("const")
        found["enum"] = _common([constant], found.get("enum", [constant]))
    for key, null in (("type", "null"), ("enum", None)) if is_nullable else ():
        if found.get(key) and null not in found[key]:
            found[key] = [*found[key], null]
    more_items = found.pop("additionalItems", None)
    if isinstance(found.get("items"), list):
        found["prefixItems"] = found.pop("items")
        found.update({} if more_items is None else {"items": more_items})
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(found.get(flag), bool) and found.pop(flag) and bound in found:  # draft 4
            found[flag] = found.pop(bound)
    if found.get("uniqueItems") is False:
        del found["uniqueItems"]
    _require_tag(found)
    _move_to_ours(found)
    return found


def _fault(key: str, value: Any) -> str | None:
    if not issubclass(type(value), _SHAPES[key]):
        return f"{key} cannot be of the type {type(value).__name__}"
    if key in _COUNTS and (value < 0 or value % 1):
        return f"{key} must be a whole number, 0 or more"
    if key == "multipleOf" and (value <= 0 or value is True):
        return "multipleOf must be above 0"
    if key == "required" and not all(isinstance(name, str) for name in value):
        return "required must list strings"
    return None


def _require_tag(found: Schema) -> None:
    """A tag with a default is not listed as required, yet the union cannot be read without it."""
    discriminator = found.pop("discriminator", None)
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    if isinstance(tag, str) and found.keys() & {"oneOf", "anyOf"}:
        found["required"] = list(dict.fromkeys([tag, *found.get("required", ())]))


def _move_to_ours(found: Schema) -> None:
    def add(key: str, member: Any) -> None:
        found[key] = (*found.get(key, ()), member)

    if "not" in found:
        add("#not", found.pop("not"))
    if "multipleOf" in found:
        add("#multiple", found.pop("multipleOf"))
    counts = found.pop("minContains", 1), found.pop("maxContains", None)
    if "contains" in found:
        add("#contains", (found.pop("contains"), *counts))
    if patterns := found.pop("patternProperties", None):
        add("#keys", (list(found.get("properties", ())), patterns, found.pop("additionalProperties", None)))
    then, otherwise = found.pop("then", True), found.pop("else", True)
    if (test := found.pop("if", None)) is not None and (then, otherwise) != (True, True):
        # Negated twice, a test only tests: it neither declares keys nor implies a type.
        add("#cases", ("if", [both({"not": {"not": test}}, then), both({"not": test}, otherwise)]))
    for keyword in _DEPENDENCIES:
        for name, needed in found.pop(keyword, {}).items():
            present = {"type": "object", "required": [name]}
            needed = {"required": needed} if isinstance(needed, list) else needed
            add("#cases", (keyword, [{"not": present}, both(present, needed)]))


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


def identity(value: Any) -> Hashable:
    """Equal for values that JSON holds equal. In Python, True equals 1."""
    if isinstance(value, dict):
        return frozenset((key, identity(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def _common(first: list[Any], second: list[Any]) -> list[Any]:
    allowed = set(map(identity, second))
    return [value for value in first if identity(value) in allowed]


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, dict) and first.keys() == {"$ref"} and first == second)


def both(*schemas: Any) -> Any:
    """A schema for what fits them all. None is there twice, so that a recursive one comes back to where it was."""
    parts: list[Any] = []
    for schema in schemas:
        is_list = isinstance(schema, dict) and len(schema) == 1 and isinstance(schema.get("allOf"), list)
        for part in schema["allOf"] if is_list else [schema]:
            if part is False:
                return False
            if part is not True and not any(_is_same(part, other) for other in parts[:16]):
                parts.append(part)
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True


def merge(first: Schema, second: Schema, ignored: set[str]) -> Schema:
    """What fits both. Each has been through `constraints`, and has no $ref or allOf left."""
    merged = {**second, **first}
    for key in [key for key in first if key in second]:
        a, b = first[key], second[key]
        if key.startswith(("min", "exclusiveMin")):
            merged[key] = max(a, b)
        elif key.startswith(("max", "exclusiveMax")):
            merged[key] = min(a, b)
        elif key == "required":
            merged[key] = list(dict.fromkeys(a + b))
        elif key == "enum":
            merged[key] = _common(a, b)
        elif key == "type":
            a, b = (names + ["integer"] * ("number" in names) for names in (a, b))
            merged[key] = [name for name in a if name in b]
        elif key in _SUBSCHEMAS:
            merged[key] = both(a, b)
        elif key in ("anyOf", "oneOf") and a is not b:
            merged[key] = [{"allOf": [choice, {key: b}]} for choice in a]
        elif key in _OURS:
            merged[key] = merged[key] + b if a is not b else a
    for key in ("pattern", "format"):
        if merged.get(key) != (other := second.get(key, merged.get(key))):
            merged["#like"] = (*merged.get("#like", ()), other if key == "pattern" else FORMATS.get(str(other), ""))
            ignored.update([f"the format {other}"] * (key == "format" and other in UNENFORCED))
    if "prefixItems" in merged:
        length = max(len(side.get("prefixItems", ())) for side in (first, second))
        padded = (side.get("prefixItems", []) + [side.get("items", True)] * length for side in (first, second))
        merged["prefixItems"] = list(map(both, *padded))[:length]
    if "properties" in merged:
        merged["properties"] = {
            name: both(*(property_schema(side, name) for side in (first, second)))
            for name in {**first.get("properties", {}), **second.get("properties", {})}
        }
    return merged


def property_schema(schema: Schema, name: str) -> Any:
    """Without what #keys adds."""
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def sealed(schema: Schema) -> Schema:
    """With `unevaluatedProperties` and `unevaluatedItems` in older words, once no more parts can join the schema."""
    schema = dict(schema)
    if (rest := schema.pop("unevaluatedItems", None)) is not None:
        hits = [hit for hit, _, _ in schema.get("#contains", ())]  # what they match counts as evaluated
        schema.setdefault("items", {"anyOf": [*hits, rest]} if hits and rest is not True else rest)
    if (rest := schema.pop("unevaluatedProperties", None)) is not None:
        return with_other_keys(schema, rest, ())
    return schema


def with_other_keys(schema: Schema, rest: Any, also_declared: Any) -> Schema:
    """Gives the keys that the schema does not describe to `rest`."""
    groups = schema.get("#keys", ())
    if "additionalProperties" in schema or any(others is not None for _, _, others in groups):
        return schema
    declared = {**schema.get("properties", {})}
    declared.update((name, True) for name in also_declared if name not in declared)
    if not groups:
        return {**schema, "properties": declared, "additionalProperties": rest}
    patterns = {pattern: True for _, described, _ in groups for pattern in described}
    return {**schema, "#keys": (*groups, (list(declared), patterns, rest))}
