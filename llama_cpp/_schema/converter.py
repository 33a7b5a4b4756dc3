"""Builds the grammar for a JSON schema.

llama.cpp has a converter too, but its grammars admit invalid values and force an order on keys. Here the white space
is that of llama-cpp-python, so that a model makes the same choices.
"""

import json
import math
import sys
import warnings
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from .._errors import GrammarError, SchemaSyntaxError
from .._limits import limits
from . import containers, numbers
from .algebra import KEYWORDS_BY_TYPE, OURS_BY_TYPE, Impossible, Invalid, Schema, TooCostly, sealed
from .automata import MOST_STATES, TooLarge
from .contradictions import contradictions
from .negation import Inexpressible, disjoint, failures, overlaps
from .patterns import Patterns
from .reader import CHOICES, Reader
from .references import References
from .rules import COMPACT, INDENTED, Rules, constants, spelled
from .validation import bounds_of, fits_beside_enum

_KEYWORDS = {name: {*keys, *OURS_BY_TYPE[name]} for name, keys in KEYWORDS_BY_TYPE.items()}
_ALL_TYPES = ["null", "boolean", "number", "string", "array", "object"]
_CONSTANTS = {"null": [None], "boolean": [False, True]}
_COMPOSED = ("$ref", "allOf", "#not", *CHOICES)
# Conditions and negations may split one value into this many alternatives, which the matcher follows side by side.
_ALTERNATIVES = 128
# Deeper than this a reference waits its turn, since chains of them may have any length.
_EAGER_DEPTH = 24


@dataclass(frozen=True)
class Options:
    order: Sequence[str] = ()  # of the keys
    open_objects: bool = False  # allow all that the specification does, and not only what the schema describes
    lenient: bool = False  # loosen what is broken, and do not raise
    portable: bool = False  # llama.cpp's own matcher can read the text too
    indented: bool = False
    converter: "Callable[[Reader, Options, dict[str, str]], Converter] | None" = None  # for a notation other than JSON
    negates: bool = True  # False once negation has proved too costly
    forgives: bool = False  # True once a lenient schema has proved impossible


def convert(schema: Any, options: Options) -> str:
    """Warns of what the grammar does not enforce."""
    document = _load(schema)
    if document == [] and not options.lenient:
        raise GrammarError("Invalid JSON schema at #: expected a schema, found list")
    # At the top, an empty schema has always stood for any object.
    root = {"type": "object"} if document == {} and not options.open_objects else {"$ref": "#"}
    references = References(document, by_draft=options.open_objects)
    slips = find_slips(references, options.lenient)
    grammar, loosened = _run(references, root, options)
    if options.lenient:
        loosened.update(f"a broken part ({slip})" for slip in slips)
    elif slips:
        warnings.warn(f"The grammar leaves out what no value fits: {', '.join(slips[:20])}", stacklevel=2)
    if loosened:
        warnings.warn(f"The grammar does not enforce: {', '.join(sorted(loosened)[:20])}", stacklevel=2)
    return grammar


def find_slips(references: References, mend: bool) -> list[str]:
    """The parts that contradict themselves. With `mend`, they are loosened in the document."""
    reader = Reader(references, lenient=True)
    slips = []
    with suppress(Invalid, RecursionError, OverflowError, ValueError):  # the conversion says what is wrong, and where
        for place, reason in contradictions(references, reader, Converter(reader, Options(), {}).scalar, mend):
            slips.append(f"{reason} at {place}")
    return slips


def _run(references: References, root: Any, options: Options) -> tuple[str, set[str]]:
    impossible: dict[str, str] = {}
    reader = Reader(references, options.lenient)
    while True:  # each pass counts against the limits
        converter = (options.converter or Converter)(reader, options, impossible)
        try:
            if grammar := converter.run(root):
                return grammar, reader.loosened
        except (Invalid, RecursionError, OverflowError, ValueError) as error:
            if isinstance(error, TooCostly | RecursionError) and converter.negated and options.negates:
                reader = Reader(references, options.lenient)
                options, impossible = replace(options, negates=False), {}
            elif isinstance(error, TooCostly) and reader.has_key_patterns:
                reader = Reader(references, options.lenient, reads_key_patterns=False)
                impossible = {}
            elif isinstance(error, Impossible) and options.lenient and not options.forgives:
                options, impossible = replace(options, forgives=True), {}
            elif isinstance(error, RecursionError):
                raise GrammarError("The JSON schema, or a value or pattern in it, is nested too deeply") from None
            else:
                raise GrammarError(f"Invalid JSON schema at {'/'.join(converter.path)[-300:]}: {error}") from None


def _load(schema: Any) -> Any:
    def finite(text: str) -> float:
        if math.isnan(number := float(text)):
            raise ValueError("NaN is not a JSON number")
        return max(-sys.float_info.max, min(number, sys.float_info.max))

    try:
        text = schema if isinstance(schema, str | bytes) else json.dumps(schema)
        if len(text) > limits.grammar_bytes:
            raise ValueError(f"it is longer than llama_cpp.limits.grammar_bytes, {limits.grammar_bytes}")
        text = text.removeprefix("\ufeff") if isinstance(text, str) else text
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except RecursionError:
        raise GrammarError("The JSON schema is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise SchemaSyntaxError(f"The schema is not JSON: {error.msg}", error.doc, error.pos) from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The JSON schema cannot be read: {error}") from None


class Converter:
    """Each method that builds gives the name of a rule, or raises `Impossible`."""

    def __init__(self, reader: Reader, options: Options, impossible: dict[str, str]) -> None:
        self.reader, self._options = reader, options
        self.rules = Rules(INDENTED if options.indented else COMPACT, options.portable)
        self.order, self.open_objects = options.order, options.open_objects
        self.path: list[str] = []  # after an error it stays, to say where that was
        self.negated = False
        self._patterns, self._bare_patterns = (Patterns(reader, self.rules, escaped) for escaped in (True, False))
        self._bare = False  # whether strings go without quotes
        self._impossible = impossible  # why, by schema; it outlives this pass
        self._names: dict[str, str] = {}  # by schema
        self._unfinished: dict[str, bool] = {}  # by schema: whether another rule has its name already
        self._pending: list[tuple[str, Schema, str, bool]] = []  # key, schema, place, bare
        self._here: tuple[str, ...] = ()  # the unfinished schemas of the value at hand
        self._start = 0  # in `path`, of the last reference
        self._misled = False
        self._numbers: dict[tuple[Any, ...], str | None] = {}

    def run(self, root: Any) -> str | None:
        """None if a rule proved impossible after it was used. The next pass knows that from the start."""
        name = self.required(root, "#")
        while self._pending:
            key, schema, place, self._bare = self._pending.pop()
            self.path, self._here = [place], ()
            with suppress(Impossible):
                self._finish(key, schema)
        return None if self._misled else self.rules.text({"root": name})

    def required(self, schema: Any, step: str) -> str:
        """For a value inside the one at hand."""
        here, self._here = self._here, ()
        depth = len(self.path)
        try:
            return self._visit(schema, step)
        except Impossible as error:
            if not self._options.forgives:
                raise
            del self.path[depth:]
            self.reader.complain(str(error))
            return self._string({}) if self._bare else "any" if depth else "object"
        finally:
            self._here = here

    def optional(self, schema: Any, step: str) -> str | None:
        """For a value that can be left out if nothing fits it."""
        here, self._here = self._here, ()
        try:
            return self._attempt(schema, step)
        finally:
            self._here = here

    def _attempt(self, schema: Any, step: str, room: int = _ALTERNATIVES) -> str | None:
        depth = len(self.path)
        try:
            return self._visit(schema, step, room)
        except Impossible:
            del self.path[depth:]
            return None

    def _visit(self, schema: Any, step: str, room: int = _ALTERNATIVES) -> str:
        self.path.append(step)
        self.reader.check_depth(len(self.path) - 1 - self._start)
        found = self.reader.read(schema)
        composed = room == _ALTERNATIVES and found.keys() & _COMPOSED
        name = self._once(found) if composed else self._build(self.reader.flatten(found), room)
        self.path.pop()
        return name

    def _once(self, schema: Schema) -> str:
        """For a schema that may come again, even inside itself."""
        key = json.dumps([schema, self._bare])
        self.reader.count(len(key) // 1024)
        if key in self._impossible or key in self._here:
            raise Impossible(self._impossible.get(key, "it is a choice of itself"))
        if key not in self._names:
            self._names[key] = self.rules.reserve()
            self._unfinished[key] = False
            if len(self.path) < _EAGER_DEPTH or '"$ref"' not in key or self._here:
                return self._finish(key, schema)
            self._pending.append((key, schema, schema.get("$ref") or "/".join(self.path)[-300:], self._bare))
        if key in self._unfinished:
            self._unfinished[key] = True
        return self._names[key]

    def _finish(self, key: str, schema: Schema) -> str:
        here, start = self._here, self._start
        self._here = (*here, key)
        if "$ref" in schema:
            self._start = len(self.path) - 1
        try:
            return self.rules.define(self._names[key], self._build(self.reader.flatten(schema), _ALTERNATIVES))
        except Impossible as error:
            self._impossible[key] = str(error)
            self._misled |= self._unfinished[key]
            raise
        finally:
            self._here, self._start = here, start
            del self._unfinished[key]

    def _build(self, schema: Schema, room: int) -> str:
        if "enum" in schema:
            values = [value for value in schema["enum"] if fits_beside_enum(self.reader, value, schema)]
            values += [int(value) for value in values if isinstance(value, float) and value.is_integer()]
            return self._union(constants([spelled(value, self._bare) for value in values]), "enum")
        if schema.keys() & {"oneOf", "anyOf"}:
            return self._choice(dict(schema), room)
        if schema.get("#cases"):
            return self._cases(dict(schema), room)
        if "type" not in schema:
            implied = [name for name, keys in _KEYWORDS.items() if schema.keys() & keys]
            if not implied and not schema.get("#not"):
                return "any"
            schema = {**schema, "type": implied[:1] if implied and not self.open_objects else _ALL_TYPES}
        if len(schema["type"]) != 1:
            names = [
                name for name in dict.fromkeys(schema["type"]) if name != "integer" or "number" not in schema["type"]
            ]
            return self._union([self._attempt({**schema, "type": name}, f"({name})", room) for name in names], "type")

        name: str = schema["type"][0]
        if name in ("object", "array"):
            schema = containers.settled(sealed(schema), self.open_objects)
        if schema.get("#not"):
            return self._negation(dict(schema), room)
        if not self._bare and not schema.keys() & _KEYWORDS.get("number" if name == "integer" else name, ()):
            return name
        if name == "object":
            return containers.object_rule(self, schema)
        if name == "array":
            return containers.array_rule(self, schema)
        return self.scalar(schema)

    def scalar(self, schema: Schema) -> str:
        """For a flat schema of one type, a string or a number."""
        return self._string(schema) if schema["type"] == ["string"] else self._number(schema)

    def _negates(self) -> bool:
        return self._options.negates and self.reader.has_room()

    def _union(self, choices: Sequence[str | None], keyword: str) -> str:
        if not any(choices):
            raise Impossible(f"{keyword} leaves no value to choose")
        body = " | ".join(filter(None, dict.fromkeys(choices)))
        self.reader.count(len(body) // 256)
        return self.rules.add(body)

    def _joined(self, schema: Schema, option: Any) -> Schema | None:
        flat = self.reader.flat(option)
        if flat is None or (schema and disjoint(self.reader, schema, flat)):
            return None
        return self.reader.merge(flat if flat.keys() & CHOICES else sealed(flat), schema)

    def _choice(self, schema: Schema, room: int) -> str:
        key = "oneOf" if "oneOf" in schema else "anyOf"
        choices = schema.pop(key)
        branches = [self._joined(schema, choice) for choice in choices]
        # Alone, a reference keeps the one rule that it has everywhere.
        loose = [
            branch if schema or branch is None else choice for branch, choice in zip(branches, choices, strict=True)
        ]

        def attempt(index: int, rivals: Sequence[int] = ()) -> str | None:
            branch = branches[index]
            if branch is None or not rivals:
                return None if branch is None else self._attempt(loose[index], f"{key}/{index}", room)
            excluded = (*branch.get("#not", ()), *(choices[rival] for rival in rivals))
            return self._attempt({**branch, "#not": excluded}, f"{key}/{index}", room)

        if key == "anyOf":
            return self._union([attempt(index) for index in range(len(choices))], key)
        if not self._negates():
            self.reader.loosened.add("that only one branch of oneOf fits")
            return self._union([attempt(index) for index in range(len(choices))], key)
        self.negated = True
        rivals = overlaps(self.reader, branches)
        names = [attempt(index, others) for index, others in enumerate(rivals)]
        # A branch that lies wholly inside others was written to be used, by someone who meant anyOf.
        if not self.open_objects or not any(names):
            for index in (index for index, name in enumerate(names) if not name and rivals[index]):
                if name := attempt(index):
                    names[index] = name
                    self.reader.loosened.add("that only one branch of oneOf fits")
        return self._union(names, key)

    def _cases(self, schema: Schema, room: int) -> str:
        cases = list(schema.pop("#cases"))
        while cases:
            keyword, options = cases.pop(0)
            if self._negates() and room >= len(options):
                return self._split({**schema, "#cases": tuple(cases)}, options, keyword, room)
            self.reader.loosened.add(keyword)
        return self._build(schema, room)

    def _negation(self, schema: Schema, room: int) -> str:
        if (values := _CONSTANTS.get(schema["type"][0])) is not None:
            return self.rules.add(self._build({**schema, "enum": values}, room) + " after")
        excluded = list(schema.pop("#not"))
        while excluded:
            negated = self.reader.flat(excluded.pop())
            self.reader.count(1)
            if negated is None or disjoint(self.reader, schema, negated):
                continue
            with suppress(Inexpressible):
                if not self._negates():
                    raise Inexpressible
                ways = list(failures(self.reader, schema, negated))
                ways = [way for way in ways if not disjoint(self.reader, schema, self.reader.flat(way))]
                if len(ways) <= room:
                    return self._split({**schema, "#not": tuple(excluded)}, ways, "not", room)
            self.reader.loosened.add("an intricate not, if or oneOf")
        return self._build(schema, room)

    def _split(self, schema: Schema, options: list[Any], keyword: str, room: int) -> str:
        self.negated = True
        flats = (flat for flat in map(self.reader.flat, options) if flat is not None)
        branches = [self.reader.merge(schema, flat) for flat in flats if not disjoint(self.reader, schema, flat)]
        self.reader.count(4 * len(options))
        share = min(room // max(len(branches), 1), _ALTERNATIVES - 1)
        return self._union([self._attempt(branch, f"({keyword})", share) for branch in branches], keyword)

    def _number(self, schema: Schema) -> str:
        whole = schema["type"] == ["integer"]
        low, high = bounds_of(schema, whole)
        of, but_not = (frozenset(map(numbers.exact, schema.get(key, ()))) for key in OURS_BY_TYPE["number"])
        if whole:
            of = frozenset(Fraction(divisor.numerator) for divisor in of if divisor.numerator > 1)
        if (key := (low, high, whole, of, but_not)) not in self._numbers:
            self._numbers[key] = self._numeral(*key)
        if name := self._numbers[key]:
            return self.rules.add(f"{name} after")
        raise Impossible("no number lies between its bounds" + " and is such a multiple" * bool(of or but_not))

    def _numeral(
        self, low: float | None, high: float | None, whole: bool, of: Set[Fraction], but_not: Set[Fraction]
    ) -> str | None:
        if not (pattern := numbers.bounded(low, high, whole)):
            return None
        self.reader.count(len(pattern) // 32)
        if of or but_not:
            try:
                if not self.reader.has_room():
                    raise TooLarge
                automaton = numbers.multiples(low, high, whole, of, but_not)
                self.reader.count(len(pattern) // 4 + len(automaton) * 6)
                return self._patterns.of_automaton(automaton)
            except TooLarge:
                self.reader.count(MOST_STATES * 4)
                self.reader.loosened.add("multipleOf with too many remainders")
        return self._patterns.numeral("|".join([pattern, *([] if whole else numbers.scientific(low, high))]))

    def _string(self, schema: Schema) -> str:
        lengths = schema.get("minLength", 0), schema.get("maxLength")
        patterns = self._bare_patterns if self._bare else self._patterns
        name = patterns.text(self.reader.patterns_of(schema), schema.get("#unlike", ()), *lengths)
        return name if self._bare else self.rules.add(f'["] {name} ["] after')
