"""The handlers that bring a prompt format of their own, for models whose GGUF has none that fits."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from ..._chat.templates.formatter import ChatFormatter, ChatFormatterResponse
from ..._chat.templates.jinja import render
from .handler import MultimodalHandler

# `urls` and `words` print the pictures and the text of a message apart, `whole` prints both in their order.
_MACROS = r"""
{%- macro urls(content, after="") -%}
    {%- for part in content or [] if part.type == "image_url" -%}
        {{ (part.image_url if part.image_url is string else part.image_url.url) ~ after }}
    {%- endfor -%}
{%- endmacro -%}
{%- macro words(content, before="", after="") -%}
    {%- if content is string -%} {{ before ~ content ~ after }} {%- endif -%}
    {%- for part in content or [] if part.type == "text" -%} {{ before ~ part.text ~ after }} {%- endfor -%}
{%- endmacro -%}
{%- macro whole(content) -%}
    {%- if content is string -%} {{ content }} {%- else -%}
        {%- for part in content or [] -%} {{ urls([part]) ~ words([part]) }} {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
"""
_PICTURES_FIRST = "urls(content) ~ words(content)"


def _template(*, system: str, user: str, assistant: str, reply: str, other: str = '""') -> str:
    """A Jinja template from one expression for each role, and one that opens the reply.

    The formats give llama-cpp-python's prompts to the letter, oddities included.
    """
    return _MACROS + "".join(
        (
            "{% for message in messages %}{% set content = message.content %}",
            '{% if message.role == "system" %}{{ ' + system + " }}",
            '{% elif message.role == "user" %}{{ ' + user + " }}",
            '{% elif message.role == "assistant" %}{{ ' + assistant + " }}",
            "{% else %}{{ " + other + " }}{% endif %}{% endfor %}",
            "{% if add_generation_prompt %}{{ " + reply + " }}{% endif %}",
        )
    )


def _chatml(content: str, *, missing_system: str, reply: str) -> str:
    turn = rf'"<|im_start|>" ~ message.role ~ "\n" ~ {content} ~ "<|im_end|>\n"'
    opened = rf'("<|im_start|>system\n{missing_system}<|im_end|>\n" if loop.first else "") ~ {turn}'
    return _template(system=turn, user=opened, assistant=opened, other=opened, reply=reply)


_CURIOUS_HUMAN = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)


class Llava15ChatHandler(MultimodalHandler):
    """Renders `CHAT_FORMAT`, a Jinja template that prints each picture's URL where the picture belongs."""

    DEFAULT_SYSTEM_MESSAGE: str | None = _CURIOUS_HUMAN
    CHAT_FORMAT = _template(
        system="whole(content)",
        user=f'"" if content is none else "USER: " ~ {_PICTURES_FIRST} ~ ("USER: " if content is string else "")',
        assistant='"" if content is none else "ASSISTANT: " ~ whole(content)',
        reply='"ASSISTANT: "',
    )

    def _formatter(self, llama: Any, eos_token: str, bos_token: str) -> ChatFormatter:
        source = self.chat_template or self.chat_template_override or self.CHAT_FORMAT
        defaults = {"add_generation_prompt": True, "eos_token": eos_token, "bos_token": bos_token}
        return lambda **variables: ChatFormatterResponse(render(source, **{**defaults, **variables}))

    def _get_template_messages(self, messages: Sequence[Any], media_marker: str) -> list[Any]:
        return self._with_system_message(messages)

    def _with_system_message(self, messages: Sequence[Any]) -> list[Any]:
        system = next((message.get("content") for message in messages if message["role"] == "system"), None)
        if not system and self.DEFAULT_SYSTEM_MESSAGE is not None:
            return [{"role": "system", "content": self.DEFAULT_SYSTEM_MESSAGE}, *messages]
        return list(messages)

    @staticmethod
    def split_text_on_image_urls(text: str, image_urls: list[str]) -> list[tuple[Literal["text", "image_url"], str]]:
        """A prompt's pieces in order, each as `("text", piece)` or `("image_url", url)`.

        Args:
            text: The rendered prompt.
            image_urls: The URLs to cut it at.
        """
        urls = sorted(filter(None, image_urls), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, urls))})", text) if urls else [text]
        return [("image_url" if index % 2 else "text", piece) for index, piece in enumerate(pieces) if piece]


class ObsidianChatHandler(Llava15ChatHandler):
    """For Obsidian, with a prompt format of its own."""

    CHAT_FORMAT = _template(
        system=r'"<|im_start|>system\n" ~ whole(content) ~ "\n###\n"',
        user=rf'"<|im_start|>user\n" ~ {_PICTURES_FIRST} ~ "###\n"',
        assistant=r'"<|im_start|>assistant\n" ~ whole(content) ~ "###\n"',
        reply=r'"<|im_start|>assistant\n"',
    )


class MoondreamChatHandler(Llava15ChatHandler):
    """For Moondream, with a prompt format of its own."""

    CHAT_FORMAT = _template(
        system='""',
        user=r'urls(content, "\n\n") ~ words(content, "Question: ", "\n\n")',
        assistant=r'"Answer:" ~ whole(content) ~ "\n\n"',
        reply='"Answer:"',
    )


class Llava16ChatHandler(Llava15ChatHandler):
    """For LLaVA 1.6, with a prompt format of its own."""

    DEFAULT_SYSTEM_MESSAGE: str | None = _CURIOUS_HUMAN + " "
    CHAT_FORMAT = _template(
        system="whole(content)",
        user=r'urls(content, "\n") ~ words(content)',
        assistant="whole(content)",
        reply='"Answer:"',
    )


class NanoLlavaChatHandler(Llava15ChatHandler):
    """For nanoLLaVA, with a prompt format of its own."""

    DEFAULT_SYSTEM_MESSAGE: str | None = "Answer the question"
    CHAT_FORMAT = _template(
        system=r'"<|im_start|>system\n" ~ whole(content) ~ "<|im_end|>"',
        user=rf'"<|im_start|>user\n" ~ {_PICTURES_FIRST} ~ "<|im_end|>"',
        assistant=r'"<|im_start|>assistant\n" ~ whole(content) ~ "<|im_end|>"',
        reply=r'"<|im_start|>assistant\n"',
    )


class Llama3VisionAlphaChatHandler(Llava15ChatHandler):
    """For Llama 3 Vision Alpha, with a prompt format of its own."""

    DEFAULT_SYSTEM_MESSAGE: str | None = None
    CHAT_FORMAT = _template(
        system='"<|start_header_id|><|eot_id|>"',
        user=rf'"<|start_header_id|>user<|end_header_id|>\n\n" ~ {_PICTURES_FIRST} ~ "<|eot_id|>"',
        assistant=r'"<|start_header_id|>assistant<|end_header_id|>\n\n" ~ whole(content) ~ "<|eot_id|>"',
        other='"<|start_header_id|><|eot_id|>"',
        reply=r'"<|start_header_id|>assistant<|end_header_id|>\n\n"',
    )


Llama3VisionAlpha = Llama3VisionAlphaChatHandler


class MiniCPMv26ChatHandler(Llava15ChatHandler):
    """For MiniCPM-V 2.6, with a prompt format of its own."""

    DEFAULT_SYSTEM_MESSAGE: str | None = "You are a helpful assistant."
    CHAT_FORMAT = _chatml(
        _PICTURES_FIRST, missing_system="You are a helpful assistant.", reply=r'"<|im_start|>assistant\n"'
    )


class Qwen25VLChatHandler(Llava15ChatHandler):
    """For Qwen2.5-VL, with a prompt format of its own."""

    DEFAULT_SYSTEM_MESSAGE: str | None = "You are a helpful assistant."
    CHAT_FORMAT = _chatml("whole(content)", missing_system="", reply='"<|im_start|>assistant"')
