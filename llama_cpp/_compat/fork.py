"""Names from JamePeng's fork of llama-cpp-python, mapped onto ours. Its chat handlers are presets in `multimodal`."""

from typing import Any

from .. import llama_cpp as raw
from .._engine.engine import Engine
from .._native import log
from .._native.params import whole_number


def take_constructor_aliases(extra: dict[str, Any], options: dict[str, Any]) -> set[str]:
    """Put the fork's keywords among `extra` into `options`, and return the names that nobody knows."""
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
        options["use_mlock"] = mode in (raw.LLAMA_LOAD_MODE_MLOCK, raw.LLAMA_LOAD_MODE_MMAP_MLOCK)
    if extra.get("log_filters") is not None:
        log.set_filters(extra["log_filters"])
    return set(extra) - {"embeddings", "flash_attn_type", "load_mode", "log_filters"}


class Checkpoints:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def clear(self) -> None:
        for sequence in self._engine.scheduler.sequences:
            self._engine.exclusively(lambda held: held.checkpoints.clear(), sequence)
