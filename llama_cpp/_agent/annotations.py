"""From a type to its JSON schema and its validator."""

import typing
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from typing_extensions import NotRequired, Required, TypedDict, get_type_hints

from .._errors import ArgumentTypeError
from .._schema.pydantic_models import StrictGenerator


class _WithoutTitles(StrictGenerator):
    """A title that repeats its key costs tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def described(annotation: Any, name: str) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        adapter = TypeAdapter(for_pydantic(annotation))
        return adapter, adapter.json_schema(schema_generator=_WithoutTitles)
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
        raise ArgumentTypeError(f"{name} has no JSON schema: {error}") from error


def for_pydantic(annotation: Any, twins: dict[Any, Any] | None = None) -> Any:
    """With a twin for each `typing.TypedDict`, which Pydantic refuses before Python 3.12."""
    twins = {} if twins is None else twins
    if typing.is_typeddict(annotation):
        if annotation not in twins:
            hints = get_type_hints(annotation, include_extras=True)
            # It exists before its fields do, because they may refer to it.
            twin = twins[annotation] = TypedDict(annotation.__name__, hints, total=False)  # type: ignore[operator]
            twin.__doc__, twin.__required_keys__ = annotation.__doc__, annotation.__required_keys__
            twin.__annotations__ = {key: for_pydantic(hint, twins) for key, hint in hints.items()}
        return twins[annotation]
    origin, given = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Required, NotRequired):
        arguments = (for_pydantic(given[0], twins), *given[1:])
    else:
        arguments = tuple(for_pydantic(argument, twins) for argument in given)
    if all(new is old for new, old in zip(arguments, given, strict=True)):
        return annotation
    generic: Any = Union if origin is UnionType else origin
    return generic[arguments if len(arguments) > 1 else arguments[0]]
