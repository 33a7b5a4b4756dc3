"""Names from JamePeng's fork of llama-cpp-python, mapped onto ours. Its chat handlers are presets in `multimodal`."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import llama_cpp as raw
from .._engine.engine import Engine
from .._native import log
from .._native.params import whole_number
from .keywords import ChatKeywords, CompletionKeywords, nearest

_ALIASES = ("embeddings", "flash_attn_type", "load_mode", "log_filters", "ctx_checkpoints", "n_keep")
_USUAL_N_KEEP = 256
_IGNORED = {
    *("check_tensors", "chat_template_name", "checkpoint_interval", "checkpoint_on_device"),
    *("ctx_type", "kv_unified", "log_filters_case_sensitive", "n_outputs_max", "n_outputs_max_per_seq"),
    *("n_seq_max", "no_alloc", "no_host", "use_direct_io", "use_extra_bufts"),
    # Not the fork's: LangChain, Haystack and ComfyUI nodes pass these unasked, so their users could not heed a warning.
    *("device", "f16_kv", "n_parts", "hf_tokenizer_path", "pool_size"),
}


def take_other_keywords(extra: dict[str, Any], options: dict[str, Any], constructor: Callable[..., None]) -> None:
    """Put the fork's keywords among `extra` into `options`, and warn of those that nobody knows."""
    if "embeddings" in extra:
        options["embedding"] = options["embedding"] or extra["embeddings"]
    if extra.get("flash_attn_type") is not None and options["flash_attn"] is None:
        options["flash_attn"] = (None, False, True)[
            whole_number("flash_attn_type", extra["flash_attn_type"], -1, 1) + 1
        ]
    if extra.get("load_mode") is not None:
        mode = whole_number("load_mode", extra["load_mode"], raw.LLAMA_LOAD_MODE_AUTO, raw.LLAMA_LOAD_MODE_DIRECT_IO)
        options["use_mmap"] = mode in (
            raw.LLAMA_LOAD_MODE_AUTO,
            raw.LLAMA_LOAD_MODE_MMAP,
            raw.LLAMA_LOAD_MODE_MMAP_MLOCK,
        )
        options["always_mmap"] = mode == raw.LLAMA_LOAD_MODE_MMAP
        options["use_mlock"] = mode in (raw.LLAMA_LOAD_MODE_MLOCK, raw.LLAMA_LOAD_MODE_MMAP_MLOCK)
    if extra.get("ctx_checkpoints") is not None:
        options["ctx_checkpoints"] = max(whole_number("ctx_checkpoints", extra["ctx_checkpoints"], -1), 0)
    if extra.get("n_keep") is not None:
        options["n_keep"] = max(whole_number("n_keep", extra["n_keep"], -1), 0) or _USUAL_N_KEEP
    if extra.get("log_filters") is not None:
        log.set_filters(extra["log_filters"])
    if ignored := extra.keys() & _IGNORED:
        log.logger.warning("Llama ignores these keywords: %s", sorted(ignored))
    for name in sorted(extra.keys() - {*_ALIASES, *_IGNORED}):
        if name in CompletionKeywords.__annotations__ | ChatKeywords.__annotations__:
            advice = " Pass it to each call."
        else:
            advice = nearest(name, inspect.signature(constructor).parameters.keys() - {"self", "kwargs"})
        log.warn_of_loss("Llama ignores the unknown keyword %r.%s", name, advice)


class Checkpoints:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def clear(self) -> None:
        for sequence in self._engine.scheduler.sequences:
            self._engine.exclusively(lambda held: held.checkpoints.clear(), sequence)
