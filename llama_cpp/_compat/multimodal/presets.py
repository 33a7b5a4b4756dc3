"""The family handlers of JamePeng's fork: the GGUF's template, with keywords that become its variables."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from ..._chat.messages import parts_of
from ..._chat.multimodal.parts import item_of
from ..._chat.templates.jinja import render
from .gguf import MTMDChatHandler


def _with_variables(options: dict[str, Any], **variables: Any) -> dict[str, Any]:
    chosen = {name: value for name, value in variables.items() if value is not None}
    return {**options, "extra_template_arguments": {**chosen, **(options.get("extra_template_arguments") or {})}}


class GenericMTMDChatHandler(MTMDChatHandler):
    """`chat_format` is Jinja text, or None for the GGUF's template."""

    def __init__(
        self,
        chat_format: str | None = None,
        mmproj_path: Any = None,
        verbose: bool = True,
        chat_template_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        options = {"chat_template_override": chat_format, **kwargs}
        super().__init__(mmproj_path=mmproj_path, verbose=verbose, chat_template_name=chat_template_name, **options)


class Gemma4ChatHandler(MTMDChatHandler):
    """llama-cpp-python has this class too, so the path comes first and thinking is left to the template."""

    def __init__(
        self,
        clip_model_path: Any = None,
        verbose: bool = True,
        use_gpu: bool = True,
        *,
        enable_thinking: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(clip_model_path, verbose, use_gpu, **_with_variables(kwargs, enable_thinking=enable_thinking))


class _Thinking(MTMDChatHandler):
    def __init__(self, enable_thinking: bool = True, **kwargs: Any) -> None:
        super().__init__(**_with_variables(kwargs, enable_thinking=enable_thinking))


class _NumberedMedia(MTMDChatHandler):
    """Qwen's templates number only the parts that they know as pictures, and ours reach them as text."""

    add_vision_id = True

    def _get_template_messages(self, messages: Sequence[Any], media_marker: str) -> list[Any]:
        labels = {"image": ("Picture", count(1)), "video": ("Video", count(1))}
        numbered = []
        for message in messages:
            parts = []
            for part in parts_of(message) or ():
                if self.add_vision_id and (item := item_of(part)) and item.kind in labels:
                    word, numbers = labels[item.kind]
                    parts.append({"type": "text", "text": f"{word} {next(numbers)}: "})
                parts.append(part)
            numbered.append({**message, "content": parts} if parts else message)
        return super()._get_template_messages(numbered, media_marker)


class Qwen3VLChatHandler(_NumberedMedia):
    def __init__(self, force_reasoning: bool = False, add_vision_id: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.force_reasoning, self.add_vision_id = force_reasoning, add_vision_id

    def _get_chat_template(self, llama_model: Any) -> str:
        source = super()._get_chat_template(llama_model)
        if not self.force_reasoning:
            return source
        opening = render(source, messages=[{"role": "user", "content": "a"}], add_generation_prompt=True)
        if opening.rstrip().endswith("<think>"):
            return source
        return source + r"{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"


class Qwen35ChatHandler(_NumberedMedia):
    def __init__(
        self, add_vision_id: bool = True, enable_thinking: bool = True, preserve_thinking: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(
            **_with_variables(kwargs, enable_thinking=enable_thinking, preserve_thinking=preserve_thinking)
        )
        self.add_vision_id = add_vision_id


class LFM25VLChatHandler(MTMDChatHandler):
    def __init__(self, keep_past_thinking: bool = False, **kwargs: Any) -> None:
        super().__init__(**_with_variables(kwargs, keep_past_thinking=keep_past_thinking))


class GraniteDoclingChatHandler(MTMDChatHandler):
    def __init__(self, controls: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**_with_variables(kwargs, controls=controls))


class _TokenLimitsFirst(MTMDChatHandler):
    def __init__(self, image_min_tokens: int = -1, image_max_tokens: int = -1, **kwargs: Any) -> None:
        super().__init__(image_min_tokens=image_min_tokens, image_max_tokens=image_max_tokens, **kwargs)


class GLM46VChatHandler(_Thinking): ...


class MiniCPMv45ChatHandler(_Thinking): ...


class MiniCPMV46ChatHandler(_Thinking): ...


class Step3VLChatHandler(_Thinking): ...


class LFM2VLChatHandler(_TokenLimitsFirst): ...


class PaddleOCRChatHandler(_TokenLimitsFirst): ...


class Gemma3ChatHandler(MTMDChatHandler): ...


class GLM41VChatHandler(MTMDChatHandler): ...


class Qwen3ASRChatHandler(MTMDChatHandler): ...
