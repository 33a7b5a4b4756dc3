"""Names from JamePeng's fork of llama-cpp-python, mapped onto ours. Its chat handlers are presets in `_chat`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import llama_cpp as raw
from .._errors import ArgumentTypeError
from .._native import log
from .._native.params import whole_number

if TYPE_CHECKING:
    from .._engine.engine import Engine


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


def resolve_call_aliases(keywords: dict[str, Any]) -> None:
    if (penalty := keywords.pop("present_penalty")) is not None:
        keywords["presence_penalty"] = penalty
    if (active := keywords.pop("active_loras")) is not None:
        try:
            keywords["lora"] = {entry["name"]: entry.get("scale", 1.0) for entry in active}
        except (AttributeError, KeyError, TypeError):
            raise ArgumentTypeError('active_loras must be a list of {"name": ..., "scale": ...}.') from None


class _Checkpoints:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def clear(self) -> None:
        for sequence in self._engine.scheduler.sequences:
            self._engine.exclusively(lambda held: held.checkpoints.clear(), sequence)


def _model_getter(function: Any, *, of_vocab: bool = False) -> Any:
    def getter(self: ForkNames) -> int:
        return self._engine.model.ask(function, of_vocab=of_vocab)

    return getter


class ForkNames:
    _engine: Engine

    n_ctx_train = _model_getter(raw.llama_model_n_ctx_train)
    n_embd_inp = _model_getter(raw.llama_model_n_embd_inp)
    n_embd_out = _model_getter(raw.llama_model_n_embd_out)
    n_layer = _model_getter(raw.llama_model_n_layer)
    n_head = _model_getter(raw.llama_model_n_head)
    n_head_kv = _model_getter(raw.llama_model_n_head_kv)
    n_swa = _model_getter(raw.llama_model_n_swa)
    n_params = _model_getter(raw.llama_model_n_params)
    token_eot = _model_getter(raw.llama_vocab_eot, of_vocab=True)
    token_sep = _model_getter(raw.llama_vocab_sep, of_vocab=True)
    token_pad = _model_getter(raw.llama_vocab_pad, of_vocab=True)
    token_mask = _model_getter(raw.llama_vocab_mask, of_vocab=True)
    set_verbosity = staticmethod(log.set_verbosity)
    get_verbosity = staticmethod(log.get_verbosity)

    @property
    def is_hybrid(self) -> bool:
        """Whether going back in the history takes a checkpoint."""
        return self._engine.runner.memory.needs_checkpoints

    @property
    def _hybrid_cache_mgr(self) -> _Checkpoints | None:
        return _Checkpoints(self._engine) if self.is_hybrid else None
