"""A Python function as a tool: its schema, from its signature and docstring, and the checking of its arguments."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import docstring_parser

from .._errors import ArgumentTypeError
from .annotations import described, for_pydantic


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        origin = function.func if isinstance(function, partial) else function
        self.name: str = getattr(function, "__name__", None) or getattr(origin, "__name__", type(origin).__name__)
        if self.name == "<lambda>":
            raise ArgumentTypeError("A tool needs a name, and a lambda has none. Write it with `def`.")
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
        except (ValueError, NameError, AttributeError) as error:
            raise ArgumentTypeError(f"The signature of the tool {self.name} cannot be read: {error}.") from error
        # What a `partial` has fixed, such as whose account to read, is not the model's to change.
        fixed = function.keywords if isinstance(function, partial) else {}
        offered = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in fixed]
        self._by_position = [p.name for p in offered if p.kind is p.POSITIONAL_ONLY]
        self._adapter, schema = described(_collector(offered, origin.__module__), f"The tool {self.name}")

        docstring = docstring_parser.parse(inspect.getdoc(origin) or "")
        for entry in docstring.params:
            if entry.description and entry.arg_name in schema["properties"]:
                schema["properties"][entry.arg_name].setdefault("description", entry.description)
        description = {"description": text} if (text := (docstring.description or "").strip()) else {}
        self.definition = {"type": "function", "function": {"name": self.name, **description, "parameters": schema}}

    def bind(self, arguments: str) -> Callable[[], Any]:
        """The call, ready to be made. Arguments that do not fit raise Pydantic's `ValidationError`."""
        values = self._adapter.validate_json(arguments)
        by_position = [values.pop(name) for name in self._by_position]
        return partial(self._function, *by_position, **values)


def _collector(parameters: list[inspect.Parameter], module: str) -> Callable[..., dict[str, Any]]:
    """Pydantic validates a function's arguments by calling it. This one has the same, and only returns them."""

    def collect(**values: Any) -> dict[str, Any]:
        return values

    named = [p.replace(kind=p.KEYWORD_ONLY, annotation=for_pydantic(p.annotation)) for p in parameters]
    collect.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    collect.__annotations__ = {p.name: p.annotation for p in named if p.annotation is not p.empty}
    collect.__module__ = module  # where names in quotes are looked up
    return collect
