"""Compiling and rendering Jinja chat templates as transformers does, and finding out what one accepts."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from ..._errors import ChatTemplateError, LlamaError

if TYPE_CHECKING:
    import jinja2

BYTE_ORDER_MARK = "\ufeff"  # a file that was saved on Windows may begin with one


def tojson(
    x: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The templates' filter for JSON. Jinja's own would escape HTML and sort the keys.

    Args:
        x: The value to write.
        ensure_ascii: Escape all other characters.
        indent: Spaces for each level. None writes one line.
        separators: What follows an item, and what follows a key.
        sort_keys: Order each object by its keys.
    """
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def strftime_now(f: str) -> str:
    """The local time, for templates that print the date.

    Args:
        f: A format of `strftime`.
    """
    return datetime.now().strftime(f)


def refuse(message: str) -> NoReturn:
    raise ChatTemplateError(message)


@functools.cache
def generation_tag() -> type[jinja2.ext.Extension]:
    """The extension for `{% generation %}`, which marks text for training and means nothing here."""
    from jinja2.ext import Extension

    class IgnoreGenerationTags(Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    return IgnoreGenerationTags


@functools.lru_cache(maxsize=32)
def compiled(source: str) -> jinja2.Template:
    from jinja2 import TemplateSyntaxError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[generation_tag(), "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=refuse, strftime_now=strftime_now)
    try:
        return environment.from_string(source.lstrip(BYTE_ORDER_MARK))
    except TemplateSyntaxError as error:
        reason = f"line {error.lineno}: {error.message}"
    except (RecursionError, SyntaxError):
        reason = "it is nested too deeply"
    raise ChatTemplateError(f"The chat template is broken ({reason}). Pass another as chat_template or chat_format.")


def render(source: str, /, **variables: Any) -> str:
    template = compiled(source)
    return rendered_by(lambda: template.render(variables))


def rendered_by(renderer: Callable[[], str]) -> str:
    try:
        return renderer()
    except (LlamaError, MemoryError):
        raise
    except Exception as error:
        raise ChatTemplateError(
            f"The chat template cannot render these messages ({type(error).__name__}: {error}). "
            "Check their roles and fields, or pass another chat_template."
        ) from error


_PROBE = "7f3a9c"


def _try(source: str, messages: list[dict[str, Any]], **variables: Any) -> str:
    try:
        return render(source, messages=messages, bos_token="", eos_token="", add_generation_prompt=True, **variables)
    except ChatTemplateError:
        return ""


@functools.lru_cache(maxsize=256)
def prints_content(source: str, role: str, *, parts: bool) -> bool:
    """Whether the template shows the text of a `role` message, given as a list of parts or as a string."""

    def content(text: str, as_parts: bool) -> object:
        return [{"type": "text", "text": text}] if as_parts else text

    for others_as_parts in (False, True):
        probe = {"role": role, "content": content(_PROBE, parts)}
        user = {"role": "user", "content": content("a", others_as_parts)}
        conversation = {"user": [probe], "assistant": [user, probe, user]}.get(role, [probe, user])
        prompt = _try(source, conversation)
        if _PROBE in prompt:
            return not _is_dumped(prompt)
    return False


@functools.lru_cache(maxsize=64)
def prints_thought_parts(source: str, role: str) -> bool:
    """Whether the template knows parts of the type "thinking" in a `role` message."""
    probe = {"role": role, "content": [{"type": "thinking", "thinking": _PROBE}, {"type": "text", "text": "a"}]}
    user: dict[str, Any] = {"role": "user", "content": "a"}
    prompt = _try(source, {"user": [probe], "assistant": [user, probe]}.get(role, [probe, user]))
    return _PROBE in prompt and not _is_dumped(prompt)


def _is_dumped(prompt: str) -> bool:
    """Whether the list of parts itself was printed."""
    return f"{_PROBE}'}}" in prompt or f'{_PROBE}"}}' in prompt


@functools.lru_cache(maxsize=32)
def needs_tool_list(source: str) -> bool:
    """Whether the template fails where `tools` is None, as some that were written for tool use do."""
    question = [{"role": "user", "content": "a"}]
    return not _try(source, question, tools=None) and bool(_try(source, question, tools=[]))


@functools.lru_cache(maxsize=32)
def thinks_by_default(source: str) -> bool:
    """Whether leaving `enable_thinking` undefined gives the prompt that True gives."""
    messages = [{"role": "user", "content": "a"}]
    return _try(source, messages) == _try(source, messages, enable_thinking=True)
