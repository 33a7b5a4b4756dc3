"""Renders a compiled template that a program has assigned to `handler.chat_template`.

Its text is not known, so one trial conversation shows which form of content it prints.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._chat.messages import MEDIA_MARKER, Message, parts_of, text_of
from ..._chat.multimodal.parts import item_of, map_parts
from ..._chat.templates.formatter import ChatFormatter, ChatFormatterResponse
from ..._chat.templates.jinja import rendered_by, strftime_now
from ..._errors import ChatTemplateError

_WORDS, _CAPTION, _PICTURE = "7f3a9c", "5b1d8e", "2c6e4a"
_TRIAL: list[Message] = [
    {"role": "user", "content": _WORDS},
    {"role": "assistant", "content": "a"},
    {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": _PICTURE}}, {"type": "text", "text": _CAPTION}],
    },
]


def formatter_of(template: Any, eos_token: str, bos_token: str) -> ChatFormatter:
    defaults = {"add_generation_prompt": True, "eos_token": eos_token, "bos_token": bos_token}

    def render(form: Callable[[Message], Message], /, *, messages: list[Message], **variables: Any) -> str:
        variables = {"strftime_now": strftime_now, **defaults, **variables}
        return rendered_by(lambda: template.render(messages=[*map(form, messages)], **variables))

    def suits(form: Callable[[Message], Message]) -> bool:
        with suppress(ChatTemplateError):
            prompt = render(form, messages=_TRIAL)
            places = prompt.count(_PICTURE) + prompt.count("<__media__>")
            return places == 1 and _WORDS in prompt and _CAPTION in prompt and f"{_CAPTION}'}}" not in prompt
        return False

    form = next(filter(suits, (_as_given, _with_media_as_text, _as_parts, _as_string)), _as_given)
    return lambda **variables: ChatFormatterResponse(render(form, **variables))


def _as_given(message: Message) -> Message:
    return message


def _with_media_as_text(message: Message, kind: str = "text") -> Message:
    """By now the source of each part is its marker."""
    return map_parts(message, lambda part: {"type": kind, "text": item.source} if (item := item_of(part)) else part)


def _as_parts(message: Message) -> Message:
    if parts_of(message) is None:
        return {**message, "content": [{"type": "text", "text": text_of(message)}]}
    return _with_media_as_text(message)


def _as_string(message: Message) -> Message:
    return {**message, "content": text_of(_with_media_as_text(message, MEDIA_MARKER))}
