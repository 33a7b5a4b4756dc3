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


class _Preset(MTMDChatHandler):
    """A class that llama-cpp-python does not have."""

    def _keeps_old_prompts(self, llama: Any) -> bool:
        return False


class GenericMTMDChatHandler(_Preset):
    """For any model, with the GGUF's template or a given one."""

    def __init__(
        self,
        chat_format: str | None = None,
        mmproj_path: Any = None,
        verbose: bool = True,
        chat_template_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Choose the template and the projector.

        Args:
            chat_format: Jinja text, or None for the GGUF's template.
            mmproj_path: The projector's GGUF file.
            verbose: Has no effect.
            chat_template_name: One of the GGUF's named templates.
            **kwargs: The other options of `MTMDChatHandler`.
        """
        options = {"chat_template_override": chat_format, **kwargs}
        super().__init__(mmproj_path=mmproj_path, verbose=verbose, chat_template_name=chat_template_name, **options)


class Gemma4ChatHandler(MTMDChatHandler):
    """For Gemma 4, with the GGUF's template."""

    def __init__(
        self,
        clip_model_path: Any = None,
        verbose: bool = True,
        use_gpu: bool = True,
        *,
        enable_thinking: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """llama-cpp-python has this class too, so the path comes first.

        Args:
            clip_model_path: The projector's GGUF file.
            verbose: Has no effect. Logging follows the model's.
            use_gpu: Run the encoder on a GPU, if there is one.
            enable_thinking: The template's variable of that name. None leaves thinking to the template.
            **kwargs: The other options of `MTMDChatHandler`.
        """
        super().__init__(clip_model_path, verbose, use_gpu, **_with_variables(kwargs, enable_thinking=enable_thinking))


class _Thinking(_Preset):
    def __init__(self, enable_thinking: bool = True, **kwargs: Any) -> None:
        """Choose whether the model thinks.

        Args:
            enable_thinking: The template's variable of that name, which lets the model think before it answers.
            **kwargs: The options of `MTMDChatHandler`, with the projector as `clip_model_path` or `mmproj_path`.
        """
        super().__init__(**_with_variables(kwargs, enable_thinking=enable_thinking))


class _NumberedMedia(_Preset):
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
    """For Qwen3-VL, with the GGUF's template."""

    def __init__(self, force_reasoning: bool = False, add_vision_id: bool = True, **kwargs: Any) -> None:
        """Choose how media is labelled and how the reply opens.

        Args:
            force_reasoning: Open the reply with `<think>`, if the template does not.
            add_vision_id: Write "Picture 1: " or "Video 1: " before each.
            **kwargs: The options of `MTMDChatHandler`, with the projector as `clip_model_path` or `mmproj_path`.
        """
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
    """For Qwen 3.5, with the GGUF's template."""

    def __init__(
        self, add_vision_id: bool = True, enable_thinking: bool = True, preserve_thinking: bool = False, **kwargs: Any
    ) -> None:
        """Choose how media is labelled and whether the model thinks.

        Args:
            add_vision_id: Write "Picture 1: " or "Video 1: " before each.
            enable_thinking: The template's variable of that name, which lets the model think before it answers.
            preserve_thinking: The template's variable of that name, which keeps the thoughts of earlier turns.
            **kwargs: The options of `MTMDChatHandler`, with the projector as `clip_model_path` or `mmproj_path`.
        """
        super().__init__(
            **_with_variables(kwargs, enable_thinking=enable_thinking, preserve_thinking=preserve_thinking)
        )
        self.add_vision_id = add_vision_id


class LFM25VLChatHandler(_Preset):
    """For LFM2.5-VL, with the GGUF's template."""

    def __init__(self, keep_past_thinking: bool = False, **kwargs: Any) -> None:
        """Choose what the prompt keeps of earlier turns.

        Args:
            keep_past_thinking: The template's variable of that name, which keeps their thoughts.
            **kwargs: The options of `MTMDChatHandler`, with the projector as `clip_model_path` or `mmproj_path`.
        """
        super().__init__(**_with_variables(kwargs, keep_past_thinking=keep_past_thinking))


class GraniteDoclingChatHandler(_Preset):
    """For Granite Docling, with the GGUF's template."""

    def __init__(self, controls: dict[str, Any] | None = None, **kwargs: Any) -> None:
        """Choose the template's controls.

        Args:
            controls: The template's variable of that name. None leaves it undefined.
            **kwargs: The options of `MTMDChatHandler`, with the projector as `clip_model_path` or `mmproj_path`.
        """
        super().__init__(**_with_variables(kwargs, controls=controls))


class _TokenLimitsFirst(_Preset):
    def __init__(self, image_min_tokens: int = -1, image_max_tokens: int = -1, **kwargs: Any) -> None:
        """Bound the tokens of a picture.

        Args:
            image_min_tokens: The fewest tokens for a picture, where the projector lets that vary. -1 is its own bound.
            image_max_tokens: The most tokens for a picture, likewise.
            **kwargs: The options of `MTMDChatHandler`, with the projector as `clip_model_path` or `mmproj_path`.
        """
        super().__init__(image_min_tokens=image_min_tokens, image_max_tokens=image_max_tokens, **kwargs)


class GLM46VChatHandler(_Thinking):
    """For GLM-4.6V, with the GGUF's template."""


class MiniCPMv45ChatHandler(_Thinking):
    """For MiniCPM-V 4.5, with the GGUF's template."""


class MiniCPMV46ChatHandler(_Thinking):
    """For MiniCPM-V 4.6, with the GGUF's template."""


class Step3VLChatHandler(_Thinking):
    """For Step3-VL, with the GGUF's template."""


class LFM2VLChatHandler(_TokenLimitsFirst):
    """For LFM2-VL, with the GGUF's template."""


class PaddleOCRChatHandler(_TokenLimitsFirst):
    """For PaddleOCR-VL, with the GGUF's template."""


class Gemma3ChatHandler(_Preset):
    """For Gemma 3, with the GGUF's template."""


class GLM41VChatHandler(_Preset):
    """For GLM-4.1V, with the GGUF's template."""


class Qwen3ASRChatHandler(_Preset):
    """For Qwen3-ASR, with the GGUF's template."""
