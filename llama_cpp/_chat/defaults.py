"""The chat handlers that a model brings in its GGUF."""

from collections.abc import Mapping

from .handler import LlamaChatCompletionHandler
from .templates.formats import guess_chat_format_from_gguf_metadata
from .templates.formatter import Jinja2ChatFormatter

__all__ = ["guess_chat_format_from_gguf_metadata", "handlers_for"]


def handlers_for(
    templates: Mapping[str, str], *, bos_token: str, eos_token: str, eos_id: int
) -> dict[str, LlamaChatCompletionHandler]:
    """A handler under each template's name. Nothing is compiled before its first use."""
    return {
        name: Jinja2ChatFormatter(source, eos_token, bos_token, stop_token_ids=[eos_id]).to_chat_handler()
        for name, source in templates.items()
    }
