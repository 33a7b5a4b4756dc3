"""From a model's settings to a `Llama`."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from .. import llama_chat_format as formats
from .. import llama_multimodal as multimodal
from .._compat.chat import handler_of
from .._compat.multimodal.handler import MultimodalHandler
from .._errors import InvalidArgumentError
from .._native.log import warn_of_loss
from ..llama import Llama
from ..llama_cache import LlamaDiskCache, LlamaRAMCache
from ..llama_speculative import LlamaPromptLookupDecoding, SpecConfig
from ..llama_tokenizer import LlamaHFTokenizer
from .settings import ModelSettings

_HANDLERS: dict[str | None, type[MultimodalHandler]] = {
    "llava-1-5": multimodal.Llava15ChatHandler,
    "llava-1-6": multimodal.Llava16ChatHandler,
    "obsidian": multimodal.ObsidianChatHandler,
    "moondream": multimodal.MoondreamChatHandler,
    "nanollava": multimodal.NanoLlavaChatHandler,
    "llama-3-vision-alpha": multimodal.Llama3VisionAlphaChatHandler,
    "minicpm-v-2.6": multimodal.MiniCPMv26ChatHandler,
    "qwen2.5-vl": multimodal.Qwen25VLChatHandler,
    "mtmd": multimodal.MTMDChatHandler,
    "gemma4": multimodal.Gemma4ChatHandler,
}
_OVERRIDE_TYPES: dict[str, Callable[[str], Any]] = {
    "bool": TypeAdapter(bool).validate_python,
    "int": int,
    "float": float,
    "str": str,
}
# A setting that is named as a keyword of `Llama` is passed on, so a new one cannot be forgotten.
_PASSED_ON = ModelSettings.model_fields.keys() & inspect.signature(Llama).parameters.keys() - {"mmproj_path"}


def load(settings: ModelSettings, idle_timeout: float | None = None) -> Llama:
    projector = settings.mmproj_path or settings.clip_model_path
    handler = _chat_handler(settings, projector)
    if projector and settings.chat_format and not isinstance(handler, MultimodalHandler):
        warn_of_loss("The chat format %r reads only text, so the projector is not loaded.", settings.chat_format)
    projector = None if settings.chat_format else projector

    options = {name: getattr(settings, name) for name in _PASSED_ON}
    options |= {"chat_handler": handler, "idle_timeout": idle_timeout, **_drafting(settings)}
    options["kv_overrides"] = settings.kv_overrides and dict(map(_override, settings.kv_overrides))
    if settings.hf_pretrained_model_name_or_path:
        options["tokenizer"] = LlamaHFTokenizer.from_pretrained(settings.hf_pretrained_model_name_or_path)
    if settings.hf_model_repo_id:
        llama = Llama.from_pretrained(settings.hf_model_repo_id, settings.model, mmproj_filename=projector, **options)
    else:
        llama = Llama(settings.model, projector, **options)
    try:
        llama._residence.run(_equip, llama, settings)
    except BaseException:
        llama.close()
        raise
    return llama


def _equip(llama: Llama, settings: ModelSettings) -> None:
    """A wrong projector or format fails here, and not on some client's request."""
    if isinstance(llama.chat_handler, MultimodalHandler):
        llama.chat_handler._init_mtmd_context(llama)
    handler_of(llama)
    if settings.cache:
        kind = LlamaDiskCache if settings.cache_type == "disk" else LlamaRAMCache
        llama.set_cache(kind(capacity_bytes=settings.cache_size))


def _chat_handler(settings: ModelSettings, projector: str | None) -> formats.LlamaChatCompletionHandler | None:
    def needed(name: str, value: str | None) -> str:
        if not value:
            raise InvalidArgumentError(f"The chat format {settings.chat_format} needs {name}.")
        return value

    if kind := _HANDLERS.get(settings.chat_format):
        path = needed("mmproj_path", projector)
        options: dict[str, Any] = {
            "verbose": settings.verbose,
            "image_min_tokens": settings.image_min_tokens or -1,
            "image_max_tokens": settings.image_max_tokens or -1,
            "chat_template_override": settings.chat_template,
        }
        if settings.hf_model_repo_id:
            return kind.from_pretrained(settings.hf_model_repo_id, path, **options)
        return kind(clip_model_path=path, **options)
    if settings.chat_format == "hf-autotokenizer":
        name = needed("hf_pretrained_model_name_or_path", settings.hf_pretrained_model_name_or_path)
        return formats.hf_autotokenizer_to_chat_completion_handler(name)
    if settings.chat_format == "hf-tokenizer-config":
        config = Path(needed("hf_tokenizer_config_path", settings.hf_tokenizer_config_path))
        return formats.hf_tokenizer_config_to_chat_completion_handler(json.loads(config.read_bytes()))
    return None


def _drafting(settings: ModelSettings) -> dict[str, Any]:
    config = SpecConfig(settings.spec_type or "none", settings.spec_draft_n_max, draft_model_path=settings.draft_model)
    if config.enabled():
        return {"speculative": config, "draft_model": None}
    # llama-cpp-python takes any value to mean prompt lookup.
    if settings.draft_model is None or settings.draft_model.lower().endswith(".gguf"):
        return {"draft_model": settings.draft_model}
    return {"draft_model": LlamaPromptLookupDecoding(num_pred_tokens=settings.draft_model_num_pred_tokens)}


def _override(entry: str) -> tuple[str, Any]:
    key, _, typed = entry.partition("=")
    kind, _, value = typed.partition(":")
    try:
        return key, _OVERRIDE_TYPES[kind](value)
    except (KeyError, ValueError):
        message = f"kv_overrides takes key=type:value with a type of {', '.join(_OVERRIDE_TYPES)}, not {entry!r}."
        raise InvalidArgumentError(message) from None
