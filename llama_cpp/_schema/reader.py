"""Reads the parts of one schema, within the limits, and keeps a list of what had to be loosened."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._limits import limits
from . import regex
from .algebra import IGNORED, Impossible, Invalid, Schema, TooCostly, both, constraints, merge, property_schema, sealed
from .automata import Search, TooLarge
from .formats import FORMATS, UNENFORCED
from .references import References

CHOICES = ("oneOf", "anyOf", "#cases")
_WORK_PER_NODE = 200


def _bulk(schema: Schema) -> int:
    return sum(len(value) for value in schema.values() if isinstance(value, list | tuple | dict | str)) // 16


class Reader:
    def __init__(self, references: References, lenient: bool, reads_key_patterns: bool = True) -> None:
        """Patterns for keys multiply the parts of a recursive schema, so they are the last thing to give up."""
        self.has_key_patterns, self._reads_key_patterns = False, reads_key_patterns
        self.loosened: set[str] = set()
        self._references, self._lenient = references, lenient
        self._nodes = 0
        self._flat: dict[int, tuple[Any, Schema | None]] = {}  # by id, beside the schema that keeps the id in use
        self._patterns: dict[str, regex.Node] = {}
        self._searches: dict[str, Search] = {}

    def complain(self, reason: str) -> None:
        if not self._lenient:
            raise Invalid(reason)
        self.loosened.add(f"a broken part ({reason.partition('. ')[0][:120]})")

    def count(self, nodes: int) -> None:
        """Long lists and texts count as several nodes, so that this bounds all the work."""
        self._nodes += nodes
        if self._nodes > limits.schema_nodes:
            raise TooCostly(f"it expands to more than llama_cpp.limits.schema_nodes, {limits.schema_nodes}")

    def has_room(self) -> bool:
        """For work that can be left out with a warning. The rest of the limit is kept for what cannot."""
        return self._nodes < limits.schema_nodes // 2

    def check_depth(self, depth: int) -> None:
        if depth > limits.schema_depth:
            raise TooCostly(f"it is nested deeper than llama_cpp.limits.schema_depth, {limits.schema_depth}")

    def read(self, schema: Any) -> Schema:
        if self._references.stand_alone and isinstance(schema, dict) and "$ref" in schema:
            schema = {"$ref": schema["$ref"]}
        found = constraints(schema, self.complain)
        self.count(1 + _bulk(found))
        if "#keys" in found and not self._reads_key_patterns:
            del found["#keys"]
            self.loosened.add("patternProperties")
        self.has_key_patterns |= "#keys" in found
        for key in IGNORED:
            if found.pop(key, None):
                self.loosened.add(key)
        return found

    def merge(self, first: Schema, second: Schema) -> Schema:
        merged = merge(first, second, self.loosened)
        self.count(_bulk(merged))
        return merged

    def flatten(self, found: Schema, inside: tuple[str, ...] = ()) -> Schema:
        """Folds $ref and allOf into what `read` gave."""
        self.check_depth(len(inside))
        flat = dict(found)
        parts = [("", part) for part in flat.pop("allOf", ())]
        if (reference := flat.pop("$ref", None)) is not None:
            try:
                if self._lenient and reference in inside:
                    raise Invalid(f"the $ref {reference!r} is its own target")
                parts.insert(0, (reference, self._references.follow(reference)))
            except Invalid as error:
                self.complain(str(error))
        for name, part in parts:
            inner = self.flatten(self.read(part), (*inside, name))
            flat = self.merge(flat, inner if inner.keys() & CHOICES else sealed(inner))
        return flat

    def flat(self, schema: Any) -> Schema | None:
        """For a schema that is looked at often. None if it plainly allows no value."""
        if id(schema) not in self._flat:
            try:
                self._flat[id(schema)] = schema, self.flatten(self.read(schema))
            except Impossible:
                self._flat[id(schema)] = schema, None
        return self._flat[id(schema)][1]

    def pattern(self, text: str) -> regex.Node:
        if text not in self._patterns:
            self.count(len(text) // 4)
            try:
                self._patterns[text] = regex.parse(text, self.loosened, self.count)
            except re.error as error:
                self.complain(f"the pattern cannot be used: {error}")
                self._patterns[text] = regex.NOTHING
        return self._patterns[text]

    def patterns_of(self, schema: Schema) -> list[str]:
        """Those that a string must fit, with its format."""
        if (name := schema.get("format", "")) in UNENFORCED:
            self.loosened.add(f"the format {name}")
        return list(filter(None, (schema.get("pattern"), FORMATS.get(name), *schema.get("#like", ()))))

    @contextmanager
    def search(self, required: Iterable[str], forbidden: Iterable[str] = ()) -> Iterator[Search]:
        """Counts the work that is done with it. Raises `TooLarge`."""
        if not self.has_room():
            raise TooLarge
        search = Search(map(self.pattern, required), map(self.pattern, forbidden))
        try:
            yield search
        finally:
            self.count(search.work // _WORK_PER_NODE)

    def matches(self, pattern: str, text: str) -> bool:
        try:
            if pattern not in self._searches:
                self._searches[pattern] = Search([self.pattern(pattern)])
            search = self._searches[pattern]
            before, found = search.work, search.matches(text)
        except TooLarge:
            raise TooCostly(f"the pattern {pattern[:80]!r} has too many states") from None
        self.count((search.work - before) // _WORK_PER_NODE + len(text) // 64)
        return found

    def value_of(self, schema: Schema, name: str) -> Any:
        """The schema of an object's property."""
        parts = [property_schema(schema, name)]
        for declared, patterns, others in schema.get("#keys", ()):
            self.count((len(patterns) + len(declared) // 64) // 8)
            matching = [part for pattern, part in patterns.items() if self.matches(pattern, name)]
            parts += matching or ([] if others is None or name in declared else [others])
        return both(*parts)
