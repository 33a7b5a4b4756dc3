"""The handler that renders the model's own chat template."""

from collections.abc import Sequence
from typing import Any

from ..._chat.messages import MEDIA_MARKER
from ..._chat.multimodal.parts import is_media, map_parts
from ..._chat.templates.formatter import ChatFormatter
from ..._errors import ChatTemplateError
from ..handlers import Jinja2ChatFormatter
from .handler import MultimodalHandler


class MTMDChatHandler(MultimodalHandler):
    """Renders the GGUF's chat template, which sees each picture, sound or video as a text part."""

    def _init_mtmd_context(self, llama_model: Any) -> None:
        self.verbose = llama_model.verbose
        super()._init_mtmd_context(llama_model)

    def _get_chat_template(self, llama_model: Any) -> str:
        name = self.chat_template_name or "default"
        given = self.chat_template or self.chat_template_override
        template: str | None = given or llama_model._chat_templates.get(f"chat_template.{name}")
        if not template:
            raise ChatTemplateError(
                f"{type(self).__name__} requires tokenizer.chat_template metadata, and the model has no template "
                f"named {name!r}. Pass Llama(chat_template=...), or use a handler with a format of its own."
            )
        return template

    def _formatter(self, llama: Any, eos_token: str, bos_token: str) -> ChatFormatter:
        formatter = Jinja2ChatFormatter(self._get_chat_template(llama), eos_token, bos_token)
        formatter._may_lose_text = self._keeps_old_prompts(llama)
        return formatter

    def _keeps_old_prompts(self, llama: Any) -> bool:
        return llama._options["mmproj_path"] is None

    def _get_template_messages(self, messages: Sequence[Any], media_marker: str) -> list[Any]:
        def retype(part: Any) -> Any:
            # So that no line break is put around it where parts are joined.
            return {**part, "type": MEDIA_MARKER} if part == {"type": "text", "text": media_marker} else part

        return [map_parts(self._convert_message_for_template(message, media_marker), retype) for message in messages]

    @classmethod
    def _convert_message_for_template(cls, message: Any, media_marker: str) -> dict[str, Any]:
        return map_parts(message, lambda part: cls._convert_content_part_for_template(part, media_marker))

    @staticmethod
    def _convert_content_part_for_template(part: Any, media_marker: str) -> Any:
        return {"type": "text", "text": media_marker} if is_media(part) else part
