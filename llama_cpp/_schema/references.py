"""Finds what each `$ref` means, also in a schema that was pasted into another together with its definitions."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from .algebra import Invalid, Schema, follow

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = (*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies")
_DATA = ("const", "enum", "default", "examples")


class _Scope(NamedTuple):
    address: str
    resource: Any  # the nearest schema with an $id
    definers: tuple[Schema, ...]  # the schemas around it that have definitions, nearest first


def _joined(base: str, address: str) -> str:
    with suppress(ValueError):
        return (base + address if address.startswith("#") else urljoin(base, address)).rstrip("#")
    return address


class References:
    def __init__(self, document: Any, by_draft: bool = False) -> None:
        """Renames, in `document` itself, the references whose text has several meanings."""
        # Up to draft 7, the keywords beside a reference do not count.
        self.stand_alone = by_draft and isinstance(document, dict) and "/draft-0" in str(document.get("$schema"))
        self._document = document
        self._named: dict[str, Any] = {}  # by address or anchor
        self._defined: dict[str, Any] = {}
        self._targets: dict[str, Any] = {"#": document}
        self._top = _Scope("", document, ())
        for holder, scope in self._walk():
            with suppress(Invalid):  # nothing may reach it
                target = self._find(holder["$ref"], scope)
                if self._targets.setdefault(holder["$ref"], target) is not target:
                    holder["$ref"] += f" ({len(self._targets)})"
                    self._targets[holder["$ref"]] = target

    def follow(self, reference: str) -> Any:
        return self._targets[reference] if reference in self._targets else self._find(reference, self._top)

    def _walk(self) -> list[tuple[Schema, _Scope]]:
        holders, seen = [], set()
        for node, scope in (todo := [(self._document, self._top)]):
            if isinstance(node, list):
                todo += ((item, scope) for item in node)
            elif isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                scope = self._enter(node, scope)
                if isinstance(node.get("$ref"), str):
                    holders.append((node, scope))
                for key, value in node.items():
                    if isinstance(value, dict | list) and key not in _DATA:
                        todo.append(
                            (list(value.values()) if key in _BY_NAME and isinstance(value, dict) else value, scope)
                        )
        return holders

    def _enter(self, node: Schema, scope: _Scope) -> _Scope:
        if isinstance(name := node.get("$id", node.get("id")), str):
            self._named.setdefault(address := _joined(scope.address, name[:2000]), node)
            # Generators of draft 4 gave every part an `id`, and still meant the top by "#".
            if "#" not in address and not name.startswith("#") and ("$id" in node or node is self._document):
                scope = scope._replace(address=address[:2000], resource=node)
        if isinstance(anchor := node.get("$anchor"), str):
            self._named.setdefault(f"{scope.address}#{anchor}", node)
        for definitions in (node[key] for key in _DEFINITIONS if isinstance(node.get(key), dict)):
            scope = scope._replace(definers=(node, *scope.definers[:8]))
            for name, definition in definitions.items():
                self._defined.setdefault(name, definition)
        return scope

    def _find(self, reference: str, scope: _Scope) -> Any:
        address, _, pointer = reference.partition("#")
        if address:
            starts = [self._named[key] for key in [_joined(scope.address, address)] if key in self._named]
        else:
            starts = [scope.resource, self._document, *scope.definers]
        for start in starts:
            with suppress(Invalid):
                return follow(start, f"#{pointer}")
        if (whole := _joined(scope.address, reference)) in self._named:
            return self._named[whole]
        folder, _, name = unquote(pointer).rpartition("/")
        if not address and folder[1:] in _DEFINITIONS and name in self._defined:
            return self._defined[name]
        return follow(self._document, reference)
