"""The rules for objects and arrays. Guards keep track of which keys and items have been said: see shim/guards.h."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from .algebra import Impossible, Schema, both, identity, with_other_keys
from .automata import TooLarge
from .negation import possible_types
from .reader import Reader
from .rules import Rules, constant, either, guard, repeat
from .validation import fits

_SCALARS, _NESTED = ["string", "number", "boolean", "null"], ["object", "array"]
_MOST_HITS = 8  # the highest minContains
_EARLY_KEYS = 16  # about this many undeclared keys come before the last required one


class Converter(Protocol):
    reader: Reader
    rules: Rules
    order: Sequence[str]
    open_objects: bool

    def required(self, schema: Any, step: str) -> str: ...
    def optional(self, schema: Any, step: str) -> str | None: ...


def settled(schema: Schema, open_objects: bool) -> Schema:
    """Says outright whether there may be more keys or items than those described. Small models invent them."""
    if open_objects:
        return schema
    if schema["type"] == ["array"]:
        if not (length := len(schema.get("prefixItems", ()))):
            return {"items": True, "minItems": 0, **schema} if "#not" in schema else schema
        most: int = schema.get("maxItems", length)
        fewest: int = schema.get("minItems", min(length, most))
        return {"items": fewest > length or "#contains" in schema, "minItems": fewest, **schema}
    declared = {*schema.get("properties", ()), *schema.get("required", ())}
    if "#keys" in schema or (schema.get("properties") and schema.get("minProperties", 0) <= len(declared)):
        return with_other_keys(schema, False, schema.get("required", ()))
    return {"additionalProperties": True, **schema} if "#not" in schema else schema


def object_rule(converter: Converter, schema: Schema) -> str:
    reader, rules = converter.reader, converter.rules
    required = dict.fromkeys(schema.get("required", ()))
    naming = schema.get("propertyNames", True)
    listed = (reader.flat(naming) or {}).get("enum")
    names = [name for name in (*schema.get("properties", ()), *required, *(listed or ())) if isinstance(name, str)]
    ranks = {name: rank for rank, name in enumerate(converter.order)}
    names = sorted(dict.fromkeys(names), key=lambda name: (name not in required, ranks.get(name, math.inf)))

    values: dict[str, str] = {}
    for name in names:
        part = reader.value_of(schema, name) if naming is True or fits(reader, name, naming) else False
        if value := (converter.required if name in required else converter.optional)(part, f"properties/{name}"):
            values[name] = value
    others = [] if listed is not None else list(_other_members(converter, schema, True))
    strangers = _strangers(converter, schema, names)

    fewest, most = schema.get("minProperties", 0), schema.get("maxProperties")
    needed = len(required) + bool(strangers)
    if (most is not None and most < max(fewest, needed)) or (not others and len(values) < fewest):
        raise Impossible("it cannot have the number of properties that it asks for")
    is_ordered = not ranks.keys().isdisjoint(names)
    plain = _in_order(converter, values, len(required), others, names) if is_ordered or rules.portable else None
    if plain and is_ordered:
        if fewest <= needed and most is None and not strangers and all(key == "string" for key, _ in others):
            return rules.add(plain)
        reader.loosened.add("prop_order beside counts or patterns of properties")

    # The stranger's slot is the last of the required ones.
    slots = [slot + (bool(strangers) and slot >= len(required)) for slot in range(len(values))]
    members = [
        f"{guard('free', slot)} {constant(name)} {guard('take', slot)} after colon {value}"
        for slot, (name, value) in zip(slots, values.items(), strict=True)
    ]
    firsts = [rules.add(" | ".join(members))] if members else []
    nexts = [f"{guard('more')} comma {first}" for first in firsts]
    for counted, choices in ((guard("step", 0), others), (guard("take", len(required)), strangers)):
        for key, value in choices:
            firsts.append(f"{counted} {{begin}} {key} {{end}} colon {value}")
            nexts.append(f"{counted} {{begin}} comma {key} {{end}} colon {value}")
    opening = guard("open", len(values) + bool(strangers), needed, fewest, most, used=tuple(names) if others else ())
    rest = f"({' | '.join(nexts)})*"
    # A model that is free to invent keys may never hit on a required one, so unless the schema invites it, that ends.
    invited = converter.open_objects or fewest > needed or schema.keys() & {"additionalProperties", "#keys"}
    if required and members and others and not (invited or strangers):
        declared = nexts[0]
        run = rules.add(f"{either(nexts[1:])} ({declared})*")
        early = _EARLY_KEYS - 1
        rest = f"({declared})* ({run}{{0,{early}}} | {run}{{{early}}} ({{done}} {run})+)"
    body = f"({either(firsts)} {rest})?" if firsts else ""
    return rules.add(f'{opening} "{{" sp {body} {{done}} margin "}}" after', plain)


def _other_members(converter: Converter, schema: Schema, also: Any) -> Iterator[tuple[str, str]]:
    """Rules for the keys that are not declared, each with that of its value, which also fits `also`."""
    for naming, part in other_keys(converter.reader, schema, also):
        step = "patternProperties" if "#keys" in schema else "additionalProperties"
        if (value := converter.optional(part, step)) and (key := converter.optional(naming, "propertyNames")):
            yield key, value


def other_keys(reader: Reader, schema: Schema, also: Any) -> Iterator[tuple[Any, Any]]:
    """The same as schemas."""
    groups, rest = schema.get("#keys", ()), schema.get("additionalProperties", True)
    if rest is False:
        return
    patterns = list(dict.fromkeys(pattern for _, described, _ in groups for pattern in described))
    kinds: Sequence[tuple[bool | None, ...]] = [()]
    if len(patterns) == 1:
        kinds = [(True,), (False,)]
    elif patterns:
        try:
            with reader.search(patterns) as search:
                kinds = sorted(search.combinations())
        except TooLarge:
            reader.loosened.add("patternProperties whose patterns have too many states")
            kinds = [tuple(pattern == one or None for pattern in patterns) for one in (*patterns, None)]
    for kind in kinds:
        like, unlike = (
            tuple(p for p, is_in in zip(patterns, kind, strict=True) if is_in is side) for side in (True, False)
        )
        parts = [rest, also]
        for _, described, others in groups:
            parts += [described[pattern] for pattern in like if pattern in described] or [others] * (others is not None)
        text = {"type": "string", "#like": like, "#unlike": unlike} if patterns else {"type": "string"}
        yield both(text, schema.get("propertyNames", True)), both(*parts)


def _strangers(converter: Converter, schema: Schema, names: list[str]) -> list[tuple[str, str]]:
    """The members of which one must be there, so that the object fails a schema that it must not fit."""
    if not (asked := schema.get("#stranger")):
        return []
    (known, part), *more = asked
    if more or not set(known).issuperset(
        name for name in names if converter.reader.value_of(schema, name) is not False
    ):
        converter.reader.loosened.add("an intricate not, if or oneOf")
        return []
    if found := list(_other_members(converter, schema, {"not": part})):
        names += (name for name in known if name not in names)
        return found
    raise Impossible("not leaves no value to choose")


def _in_order(
    converter: Converter, values: dict[str, str], n_required: int, others: list[tuple[str, str]], names: list[str]
) -> str:
    """Without guards, as llama-cpp-python has it: the required keys, then the optional ones, then any others."""
    rules = converter.rules
    members = [rules.add(f"{constant(name)} after colon {value}") for name, value in values.items()]
    optional = None  # one or more of them, in order
    if others:
        excludes = names and not converter.open_objects
        keys = [_string_but(converter, names) if key == "string" and excludes else key for key, _ in others]
        other = rules.add(" | ".join(f"{key} colon {value}" for key, (_, value) in zip(keys, others, strict=True)))
        optional = rules.add(f"{other} (comma {other})*")
    for member in reversed(members[n_required:]):
        optional = rules.add(f"{member} (comma {optional})? | {optional}") if optional else member
    body = " comma ".join(members[:n_required])
    if optional:
        body += f" (comma {optional})?" if n_required else f"{optional}?"
    return f'"{{" sp {body} margin "}}" after'


def _string_but(converter: Converter, names: list[str]) -> str:
    """A string that is none of `names`, which would otherwise be free to take a value of the wrong kind."""
    following: dict[str, set[str]] = {"": set()}
    for name in names:
        converter.reader.count(len(name) // 16 * len(name) // 16)
        for length, letter in enumerate(name):
            following[name[:length]].add(letter)
            following.setdefault(name[: length + 1], set())
    taken = set(names)
    rules: dict[str, str] = {}
    for start in sorted(following, key=len, reverse=True):
        letters = sorted(following[start])
        options = [
            f"{constant(json.dumps(letter, ensure_ascii=False)[1:-1], True)} {rules[start + letter]}"
            for letter in letters
        ]
        codes = "".join(letter if letter.isalnum() else f"\\U{ord(letter):08X}" for letter in letters)
        options.append(rf"[^\x00-\x1F\x22\\{codes}] character*")
        rules[start] = converter.rules.add(f"({' | '.join(options)})" + ("" if start in taken else "?"))
    return converter.rules.add(f'["] {rules[""]} ["] after')


def array_rule(converter: Converter, schema: Schema) -> str:
    reader, rules = converter.reader, converter.rules
    prefix, fewest, most = schema.get("prefixItems", []), schema.get("minItems", 0), schema.get("maxItems")
    if most is not None and most < fewest:
        raise Impossible("maxItems is below minItems")
    items: list[str] = []
    for index, part in enumerate(prefix[:most]):
        if not (item := (converter.required if index < fewest else converter.optional)(part, f"prefixItems/{index}")):
            most = index
            break
        items.append(item)
    rest, part = None, schema.get("items", True)
    if most != len(items):
        rest = (converter.required if fewest > len(items) else converter.optional)(part, "items")

    def listing(item: str | None, first: str = "", after_comma: str = "") -> str:
        """From the last item to the first, since each may end the array."""
        head = items or ([first or item] if item else [])
        more = max(fewest - len(head), 0), None if most is None else most - len(head)
        body = repeat(f"({after_comma or f'comma {item}'})", *more) if item else ""
        for index in reversed(range(len(head))):
            body = f"{'comma ' * bool(index)}{head[index]} {body}"
            body = body if index < fewest else rules.add(body) + "?"
        return f'"[" sp {body} margin "]" after'

    plain = listing(rest)
    unique = "uniqueItems" in schema and (len(items) > 1 or (rest and most != 1))
    if unique and (items or not _is_scalar(reader, part)):
        reader.loosened.add("uniqueItems of objects, arrays or a tuple")
        unique = False
        flat = reader.flat(part) or {}
        # To give a type to a schema that only implies one would allow more.
        if not items and "#contains" not in schema and (converter.open_objects or "type" in flat or not flat):
            scalar, other = (converter.optional(both(part, {"type": names}), "items") for names in (_SCALARS, _NESTED))
            if scalar and other:
                first, later = (f"({{begin}} {comma}{scalar} {{end}} | {comma}{other})" for comma in ("", "comma "))
                return rules.add(f"{guard('open', 0, 0, 0)} {listing(rest, first, later)}", plain)
    if unique and (values := (reader.flat(part) or {}).get("enum")) and len(set(map(identity, values))) < fewest:
        raise Impossible("its enum has fewer than minItems values")
    begin, end = ("{begin} ", " {end}") if unique else ("", "")

    contains = [(hit, least, limit) for hit, least, limit in schema.get("#contains", ()) if least or limit is not None]
    if contains and (items or len(contains) > 1 or contains[0][1] > _MOST_HITS or contains[0][2] is not None):
        reader.loosened.add("maxContains, or contains beside a tuple or another contains")
    elif contains:
        wanted, least, _ = contains[0]
        if not rest or (most is not None and most < least):
            raise Impossible("it has no room for what it must contain")
        hit = converter.required(both(part, {"not": {"not": wanted}}), "contains")
        ways = [(guard("step", 0), rest), *((guard("take", slot), hit) for slot in range(least))]
        first, later = (
            " | ".join(f"{counted} {begin}{comma}{item}{end}" for counted, item in ways) for comma in ("", "comma ")
        )
        opening = guard("open", least, least, fewest, most)
        return rules.add(f'{opening} "[" sp ({first}) ({later})* {{done}} margin "]" after', plain)
    if unique:
        body = listing(rest, f"{begin}{rest}{end}", f"{begin}comma {rest}{end}")
        return rules.add(f"{guard('open', 0, 0, 0)} {body}", plain)
    return rules.add(plain)


def _is_scalar(reader: Reader, schema: Any, depth: int = 0) -> bool:
    if (flat := reader.flat(schema)) is None or possible_types(flat).isdisjoint(_NESTED):
        return True
    if choices := flat.get("anyOf") or flat.get("oneOf"):
        return depth < 4 and all(_is_scalar(reader, choice, depth + 1) for choice in choices)
    return False
