"""Grammars for the arguments of a tool call, in the families that do not write them as JSON."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import containers
from .algebra import Impossible, Schema, both, sealed
from .converter import _ALTERNATIVES, Converter, Options
from .portable import SCALARS, implied_type, reads_as_text, types_in
from .reader import Reader
from .rules import constant, either, guard, literal, repeat
from .validation import fits, fits_beside_enum

_VALUE = re.compile("\2([^\3]*)\3")
# What a parser would take for the end of a name that it does not know.
_NOT_IN_KEYS = r"""^\s|\s$|[\x00-\x1F<>"'=(){}:,]"""
_IN_QUOTES = r'([^Q\\] | [\\] ([Q\\/bfnrt] | "u" ([0-9A-CEFa-cef] hex{3} | [Dd] [0-7] hex{2} | pair)))'
_XML = "]<]minimax[>["


@dataclass(frozen=True)
class Notation:
    """The `Syntax` of shim/arguments.h."""

    name: str
    text_form: str = ""
    json_form: str = ""
    tokens: tuple[str, ...] = ()  # those that the grammar names, which no rule for characters matches

    @property
    def says_type(self) -> bool:
        """Whether an argument's tag tells text from JSON."""
        return "string=" in self.json_form

    def converter(self, reader: Reader, options: Options, impossible: dict[str, str]) -> Converter:
        kind = {"tags": _Tags, "xml": _Xml, "gemma": _Gemma, "python": _Python}.get(self.name)
        return kind(reader, options, impossible, self) if kind else Converter(reader, options, impossible)


class _Arguments(Converter):
    """Leaves choices, references and negations to the converter, and writes what remains of a value its own way."""

    separator = ""  # between two members
    nests = True  # False if only the outermost object differs from JSON

    def __init__(self, reader: Reader, options: Options, impossible: dict[str, str], notation: Notation) -> None:
        super().__init__(reader, options, impossible)
        self._notation, self._at_top = notation, True

    def required(self, schema: Any, step: str) -> str:
        if self.path or not self._at_top:
            return super().required(schema, step)
        name = super().required(both(schema, {"type": "object"}), step)
        name = self._object({}) if name == "object" else name  # no value fits it
        self._at_top = False
        return name

    def _once(self, schema: Schema) -> str:
        # A schema that holds itself is written another way further in.
        return self._build(self.reader.flatten(schema), _ALTERNATIVES) if self._at_top else super()._once(schema)

    def _build(self, schema: Schema, room: int) -> str:
        if self._bare or not (self.nests or self._at_top):
            return super()._build(schema, room)
        if "enum" in schema:
            values = [value for value in schema["enum"] if fits_beside_enum(self.reader, value, schema)]
            return self._union([self._constant(value) for value in values], "enum")
        names = schema.get("type", implied_type(schema))
        if len(names) != 1 or schema.keys() & {"oneOf", "anyOf"} or schema.get("#cases") or schema.get("#not"):
            return super()._build(schema, room)
        schema = {**schema, "type": names}
        if names == ["object"]:
            return self._object(containers.settled(sealed(schema), False))
        if names == ["array"]:
            return self._array(containers.settled(sealed(schema), False))
        return super()._build(schema, room)

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            members = {name: {"enum": [member]} for name, member in value.items()}
            return self._object({"properties": members, "required": list(value), "additionalProperties": False})
        if isinstance(value, list):
            items = [{"enum": [item]} for item in value]
            return self._array({"prefixItems": items, "minItems": len(items), "maxItems": len(items)})
        return self._scalar(value)

    def _scalar(self, value: Any) -> str:
        return constant(value)

    def _array(self, schema: Schema) -> str:
        return containers.array_rule(self, schema)

    def _object(self, schema: Schema) -> str:
        return self._members(schema)

    def _forms(self, part: Any, step: str, at_top: bool) -> list[str]:
        """The ways to write a member whose value fits `part`, with \\1 for its name."""
        raise NotImplementedError

    def _key(self, name: str, at_top: bool) -> str:
        return constant(name, True)

    def _text(self, part: Any, step: str, *unlike: str) -> str | None:
        """The strings of `part`, without quotes or escapes."""
        self._bare = True
        try:
            return self.optional(both(part, {"type": "string", "#unlike": unlike}), step)
        finally:
            self._bare = False

    def _other_key(self, part: Any, at_top: bool) -> str | None:
        return self._text(both(part, {"minLength": 1}), "propertyNames", _NOT_IN_KEYS)

    def _members(self, schema: Schema) -> str:
        """In any order and each once: see shim/guards.h."""
        at_top, self._at_top = self._at_top, False
        try:
            return self._guarded(schema, at_top)
        finally:
            self._at_top = at_top

    def _guarded(self, schema: Schema, at_top: bool) -> str:
        required, naming = dict.fromkeys(schema.get("required", ())), schema.get("propertyNames", True)
        names = list({**required, **schema.get("properties", {})})
        firsts, nexts = [], []

        def add(form: str, before: str, key: str, plain_key: str) -> None:
            member = form.replace("\1", key, 1).replace("\1", plain_key)
            firsts.append(f"{before} {member}")
            nexts.append(f"{before} {self.separator} {member}")

        slots = 0
        for name in names:
            step = f"properties/{name}"
            part = self.reader.value_of(schema, name) if fits(self.reader, name, naming) else False
            forms = self._forms(part, step, at_top)
            if not forms and name in required:
                self.required(False, step)  # raises, unless the schema is to be loosened
                forms = self._forms(True, step, at_top)
            key = self._key(name, at_top)
            for form in forms:
                add(form, guard("free", slots), f"{key} {guard('take', slots)}", key)
            slots += bool(forms)
        n_declared = len(firsts)
        for key, form in self._others(schema, at_top):
            add(form, guard("step", 0), f"{{begin}} {key} {{end}}", key)
        if schema.get("#stranger"):
            self.reader.loosened.add("an intricate not, if or oneOf")

        fewest, most = schema.get("minProperties", 0), schema.get("maxProperties")
        has_others = len(firsts) > n_declared
        if (most is not None and most < max(fewest, len(required))) or (not has_others and slots < fewest):
            raise Impossible("it cannot have the number of properties that it asks for")
        # No other key may have a declared name, whether it is written in quotes or bare.
        used = tuple(names) if has_others else ()
        bare = "".join(" " + constant(name, True).replace("}", r"\x7D") for name in used)
        opening = guard("open", slots, len(required), fewest, most, used=used)[:-1] + bare + "}"
        body = f"({either(firsts)} ({' | '.join(nexts)})*)?" if self.separator else f"({' | '.join(firsts)})*"
        return self.rules.add(f"{opening} {body if firsts else ''} {{done}}")

    def _others(self, schema: Schema, at_top: bool) -> Iterator[tuple[str, str]]:
        """For each kind of key that is not declared, its rule and a form."""
        for naming, part in containers.other_keys(self.reader, schema, True):
            forms = self._forms(part, "additionalProperties", at_top)
            if forms and (key := self._other_key(naming, at_top)):
                yield from ((key, form) for form in forms)

    def _free_text(self, text: str) -> str:
        tokens = [token for token in self._notation.tokens if token != self._notation.text_form]
        return self.rules.add(f"{text} ({either(tokens)} {text})*") if tokens else text


class _Tags(_Arguments):
    """A tag for each argument, around its text or its JSON."""

    nests = False

    def _forms(self, part: Any, step: str, at_top: bool) -> list[str]:
        types = types_in(self.reader, part)
        forms = [self._text_form(self._notation.text_form, part, step)] if "string" in types else []
        values = []
        if others := [name for name in types if name != "string"]:
            values.append(self.optional(part if others == types else both(part, {"type": others}), step))
        if others and reads_as_text(types) and not self._notation.says_type:
            # Some templates print these as Python does, and their models have learnt that.
            values += (literal(repr(value)) for value in (True, False, None) if fits(self.reader, value, part))
        if any(values):
            forms.append(_VALUE.sub(lambda _: either(list(filter(None, values))), self._notation.json_form))
        return list(filter(None, forms))

    def _text_form(self, form: str, part: Any, step: str) -> str:
        is_free = (self.reader.flat(part) or {}).keys() <= {"type"}
        rules = {}
        for ending in _VALUE.findall(form):
            # The first line break of the real ending would complete one that lacks only its last.
            almost = [re.escape(ending.rstrip()) + "$"] * (ending != ending.rstrip())
            if not (text := self._text(part, step, re.escape(ending), *almost)):
                return ""
            rules[ending] = self._free_text(text) if is_free else text
        return _VALUE.sub(lambda match: rules[match[1]], form)


class _Xml(_Tags):
    """MiniMax M3 has an element for each member and item, at any depth. Its parser reads what `stand_in` shows it."""

    nests = True

    def _forms(self, part: Any, step: str, at_top: bool) -> list[str]:
        types = types_in(self.reader, part)
        values = [self._text(part, step, re.escape(_XML)) if "string" in types else self.optional(part, step)]
        if "string" in types and at_top and (others := sorted(SCALARS.intersection(types))):
            values.append(self.optional(both(part, {"type": others}), step))
        opening, closing = literal(f"{_XML}<"), literal(f"{_XML}</")
        return [f'sp {opening} \1 ">" {value} {closing} \1 ">"' for value in values if value]

    def _others(self, schema: Schema, at_top: bool) -> Iterator[tuple[str, str]]:
        if any(types_in(self.reader, part) for _, part in containers.other_keys(self.reader, schema, True)):
            self.reader.loosened.add("undeclared keys, which this model's calls cannot have")
        return iter(())

    def _object(self, schema: Schema) -> str:
        if self._at_top or schema.get("properties"):
            return self._members(schema) if self._at_top else self.rules.add(f"{self._members(schema)} sp")
        if schema.get("additionalProperties", True) is not True or "#keys" in schema:
            self.reader.loosened.add("the members of an object without properties, in this model's calls")
        return "object"

    def _array(self, schema: Schema) -> str:
        for keyword in schema.keys() & {"prefixItems", "uniqueItems", "#contains"}:
            self.reader.loosened.add(f"{keyword.lstrip('#')}, in this model's calls")
        if "prefixItems" in schema:
            return "array"
        items = [form.replace("\1", '"item"') for form in self._forms(schema.get("items", True), "items", False)]
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if (fewest and not items) or (most is not None and most < fewest):
            raise Impossible("it cannot have the number of items that it asks for")
        return self.rules.add(f"{repeat(f'({either(items)})', fewest, most) if items else ''} sp")


class _Literals(_Arguments):
    """Values nest as in JSON, and their strings and keys are quoted otherwise."""

    separator = "comma"

    def run(self, root: Any) -> str | None:
        self._at_top = False
        self.rules.define("string", self._string({}))
        self.rules.define("entry", f"{{begin}} {self._other_key(True, False)} {{end}} colon any")
        self._at_top = True
        return super().run(root)

    def _object(self, schema: Schema) -> str:
        return self.rules.add(f'"{{" sp {self._members(schema)} margin "}}"')

    def _forms(self, part: Any, step: str, at_top: bool) -> list[str]:
        return [f"\1 colon {value}"] if (value := self.optional(part, step)) else []

    def _unquoted(self, schema: Schema, unlike: str) -> str:
        self._bare = True
        try:
            return super()._string({**schema, "#unlike": (*schema.get("#unlike", ()), unlike)})
        finally:
            self._bare = False


class _Gemma(_Literals):
    """Keys are bare, and a string stands unescaped between two special tokens."""

    def _array(self, schema: Schema) -> str:
        if "uniqueItems" in schema and "string" in types_in(self.reader, schema.get("items", True)):
            self.reader.loosened.add("uniqueItems, in this model's calls")  # guards compare text, and not tokens
            schema = {key: value for key, value in schema.items() if key != "uniqueItems"}
        return super()._array(schema)

    def _quoted(self, text: str) -> str:
        return f"{self._notation.text_form} {text} {self._notation.text_form}"

    def _string(self, schema: Schema) -> str:
        if self._bare:
            return super()._string(schema)
        text = self._unquoted(schema, re.escape('<|"|>'))
        return self.rules.add(self._quoted(text if schema else self._free_text(text)))

    def _scalar(self, value: Any) -> str:
        return self._quoted(constant(value, True)) if isinstance(value, str) else constant(value)

    def _key(self, name: str, at_top: bool) -> str:
        bare = [constant(name, True)] * bool(re.fullmatch(r"""[^\s'"<:}][^:}]*""", name))
        quoted = [constant(f"{quote}{name}{quote}", True) for quote in "'\"" if name and quote not in name]
        return either([*bare, *quoted, self._scalar(name)])


class _Python(_Literals):
    """Keyword arguments, whose values are Python's literals or JSON's."""

    def run(self, root: Any) -> str | None:
        self.rules.define("boolean", '"false" | "true" | "False" | "True"')
        self.rules.define("null", '"null" | "None"')
        return super().run(root)

    def _object(self, schema: Schema) -> str:
        return self._members(schema) if self._at_top else super()._object(schema)

    def _forms(self, part: Any, step: str, at_top: bool) -> list[str]:
        return [f'\1 "=" {value}' if at_top else f"\1 colon {value}" for value in [self.optional(part, step)] if value]

    def _key(self, name: str, at_top: bool) -> str:
        return constant(name, True) if at_top else self._scalar(name)

    def _other_key(self, part: Any, at_top: bool) -> str | None:
        if at_top:
            return super()._other_key(part, at_top)
        return self.optional(both(part, {"type": "string"}), "propertyNames")

    def _string(self, schema: Schema) -> str:
        usual = super()._string(schema)
        if self._bare:
            return usual
        if not self.reader.patterns_of(schema) and not schema.get("#unlike"):
            lengths = schema.get("minLength", 0), schema.get("maxLength")
            quoted = (f"[{quote}] {repeat(_IN_QUOTES.replace('Q', quote), *lengths)} [{quote}]" for quote in "'\"")
            return self.rules.add(" | ".join(quoted))
        with suppress(Impossible):
            text = self._unquoted(schema, r"['\\]")
            return self.rules.add(f"{usual} | ['] {text} [']")
        return usual

    def _scalar(self, value: Any) -> str:
        plain = not isinstance(value, str) or (value.isprintable() and not {"'", "\\"} & set(value))
        return either(list(dict.fromkeys([constant(value), *[constant(repr(value), True)] * plain])))
