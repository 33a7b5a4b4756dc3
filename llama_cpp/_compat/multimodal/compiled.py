"""Renders a compiled template that a program has assigned to `handler.chat_template`.

Its text is not known, so trial conversations show which form of content it prints.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

from ..._chat.messages import MEDIA_MARKER, Message, parts_of, text_of
from ..._chat.multimodal.parts import item_of, map_parts
from ..._chat.templates.formatter import ChatFormatter, ChatFormatterResponse
from ..._chat.templates.jinja import refuse, rendered_by, strftime_now
from ..._errors import ChatTemplateError

_WORDS, _CAPTION, _PICTURE = "7f3a9c", "5b1d8e", "2c6e4a"
_DUMPED = "9e0b7d"  # only a template that prints whole parts, as Python or as JSON, shows this
_HELPERS = {"raise_exception": refuse, "strftime_now": strftime_now}
_QUESTION: Message = {
    "role": "user",
    "content": [
        {"type": "image_url", "image_url": {"url": _PICTURE}},
        {"type": "text", "text": _CAPTION, "x": _DUMPED},
    ],
}
# Each with the texts that have to be printed. A template for captions may take no history, or only a system message.
_TRIALS: list[tuple[list[Message], list[str]]] = [
    ([{"role": "user", "content": _WORDS}, {"role": "assistant", "content": "a"}, _QUESTION], [_WORDS, _CAPTION]),
    ([{"role": "system", "content": _WORDS}, _QUESTION], [_WORDS, _CAPTION]),
    ([_QUESTION], [_CAPTION]),
]
_Form = Callable[[Message], Message]


def formatter_of(template: Any, eos_token: str, bos_token: str) -> ChatFormatter:
    defaults = {"add_generation_prompt": True, "eos_token": eos_token, "bos_token": bos_token}
    helpers = {name: helper for name, helper in _HELPERS.items() if name not in getattr(template, "globals", ())}

    def format_chat(*, messages: list[Message], **given: Any) -> ChatFormatterResponse:
        variables = {**helpers, **defaults, **given}

        def render(form: _Form, messages: list[Message]) -> str:
            return rendered_by(lambda: template.render(messages=[*map(form, messages)], **variables))

        return ChatFormatterResponse(render(_suitable_form(render), messages))

    return format_chat


def _suitable_form(render: Callable[[_Form, list[Message]], str]) -> _Form:
    for (messages, texts), form in product(_TRIALS, (_as_given, _with_media_as_text, _as_parts, _as_string)):
        with suppress(ChatTemplateError):
            prompt = render(form, messages)
            has_one_place = prompt.count(_PICTURE) + prompt.count("<__media__>") == 1
            if has_one_place and _DUMPED not in prompt and all(text in prompt for text in texts):
                return form
    return _as_given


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
