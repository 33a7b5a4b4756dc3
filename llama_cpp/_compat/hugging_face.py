"""Chat formatters from a Hugging Face tokenizer, or from its tokenizer_config.json."""

import os
from typing import Any

from .._chat.messages import as_dict, require_text
from .._chat.templates import jinja
from .._chat.templates.formatter import ChatFormatter, ChatFormatterResponse, fit_content
from .handlers import LlamaChatCompletionHandler, chat_formatter_to_chat_completion_handler


def hf_autotokenizer_to_chat_formatter(pretrained_model_name_or_path: str | os.PathLike[str]) -> ChatFormatter:
    """A formatter that uses a tokenizer's `apply_chat_template`. It needs `transformers`.

    Args:
        pretrained_model_name_or_path: A repository on the Hugging Face Hub, or a folder.
    """
    from transformers import AutoTokenizer

    loader: Any = AutoTokenizer
    tokenizer = loader.from_pretrained(pretrained_model_name_or_path)
    tokenizer.use_default_system_prompt = False
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.lstrip(jinja.BYTE_ORDER_MARK)

    def format_with_tokenizer(messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        if isinstance(tokenizer.chat_template, str):
            messages = fit_content(tokenizer.chat_template, messages)
        prompt = jinja.rendered_by(lambda: tokenizer.apply_chat_template(messages, tokenize=False, **kwargs))
        return ChatFormatterResponse(prompt, tokenizer.eos_token, added_special=True)

    return format_with_tokenizer


def hf_autotokenizer_to_chat_completion_handler(
    pretrained_model_name_or_path: str | os.PathLike[str],
) -> LlamaChatCompletionHandler:
    """A handler that uses a tokenizer's `apply_chat_template`. It needs `transformers`.

    Args:
        pretrained_model_name_or_path: A repository on the Hugging Face Hub, or a folder.
    """
    return chat_formatter_to_chat_completion_handler(hf_autotokenizer_to_chat_formatter(pretrained_model_name_or_path))


def hf_tokenizer_config_to_chat_formatter(
    tokenizer_config: dict[str, Any], add_generation_prompt: bool = True
) -> ChatFormatter:
    """A formatter that renders the template of a tokenizer's configuration.

    Args:
        tokenizer_config: The parsed tokenizer_config.json, with `chat_template`, `bos_token` and `eos_token` as
            strings.
        add_generation_prompt: Append an empty turn of the assistant.
    """
    from jinja2 import Undefined

    config = as_dict(tokenizer_config, "tokenizer_config")
    source, bos, eos = (
        require_text(config, key, "tokenizer_config") for key in ("chat_template", "bos_token", "eos_token")
    )
    cue = [{"role": "assistant", "content": ""}] if add_generation_prompt else []

    def format_with_config(messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        # Templates that find no clock print a fixed date, and programs have been getting that prompt.
        variables = {"bos_token": bos, "eos_token": eos, "strftime_now": Undefined(name="strftime_now"), **kwargs}
        prompt = jinja.render(source, messages=fit_content(source, [*messages, *cue]), **variables)
        return ChatFormatterResponse(prompt, [eos, bos], added_special=True)

    return format_with_config


def hf_tokenizer_config_to_chat_completion_handler(
    tokenizer_config: dict[str, Any], add_generation_prompt: bool = True
) -> LlamaChatCompletionHandler:
    """A handler that renders the template of a tokenizer's configuration.

    Args:
        tokenizer_config: The parsed tokenizer_config.json, with `chat_template`, `bos_token` and `eos_token` as
            strings.
        add_generation_prompt: Append an empty turn of the assistant.
    """
    formatter = hf_tokenizer_config_to_chat_formatter(tokenizer_config, add_generation_prompt)
    return chat_formatter_to_chat_completion_handler(formatter)
