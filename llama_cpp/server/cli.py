"""Command-line flags from the fields of a pydantic model."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter

__all__ = ["add_args_from_model", "parse_model_from_args"]

_Model = TypeVar("_Model", bound=BaseModel)


def add_args_from_model(parser: argparse.ArgumentParser, model: type[BaseModel]) -> None:
    """Add `--name` for each field. A flag that is not given parses as None."""
    for name, field in model.model_fields.items():
        kinds = list(_kinds(field.annotation))
        explanation = field.description or ""
        if not field.is_required() and field.default not in (None, "", []):
            explanation += f" (default: {field.default})"
        is_switch = kinds == [bool]
        parser.add_argument(
            f"--{name}",
            nargs="*" if list in kinds else "?" if is_switch else None,
            const=True if is_switch else None,
            type=_converter([kind for kind in kinds if kind is not list]),
            help=explanation.strip().replace("%", "%%"),
        )


def parse_model_from_args(model: type[_Model], args: argparse.Namespace) -> _Model:
    """The model, from the flags that were given."""
    return model(**_given(model, args))


def _given(model: type[BaseModel], args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in model.model_fields if (value := getattr(args, name, None)) is not None}


def _kinds(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation is made of, in order."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from map(type, members)
    elif origin in (Union, UnionType, Annotated, list):
        if origin is list:
            yield list
        for member in members[:1] if origin is Annotated else members:
            yield from _kinds(member)
    elif annotation is not NoneType:
        yield origin or annotation


def _converter(kinds: list[Any]) -> Callable[[str], Any]:
    readers = [_READERS.get(kind, (str, "text")) for kind in kinds or [str]]

    def convert(text: str) -> Any:
        for read, _ in readers:
            with suppress(ValueError):
                return read(text)
        raise argparse.ArgumentTypeError(f"expected {' or '.join(name for _, name in readers)}, not {text!r}")

    return convert


def _json_object(text: str) -> Any:
    return TypeAdapter(dict).validate_python(json.loads(text))


_READERS: dict[Any, tuple[Callable[[str], Any], str]] = {
    bool: (lambda text: TypeAdapter(bool).validate_python(text.strip()), "true or false"),
    int: (int, "an integer"),
    float: (float, "a number"),
    dict: (_json_object, "a JSON object"),
}
