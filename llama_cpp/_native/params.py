"""From a constructor's keywords to llama.cpp's structs. ctypes wraps a bad number silently, so each is checked."""

import ctypes
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any

from .. import llama_cpp as raw
from .._errors import ArgumentTypeError, InvalidArgumentError
from .process import usable_cores

INT32_MAX = 2**31 - 1
LONGEST_DRAFT = 256
_MAX_THREADS = 512
_MAX_CONTEXT = 2**24
_CACHE_TYPES = {0: "f32", 1: "f16", 30: "bf16", 8: "q8_0", 2: "q4_0", 3: "q4_1", 20: "iq4_nl", 6: "q5_0", 7: "q5_1"}
_CACHE_TYPES[raw.GGML_TYPE_F8_E4M3] = "f8_e4m3"
_CONTEXT_ENUMS = {
    "rope_scaling_type": raw.LLAMA_ROPE_SCALING_TYPE_MAX_VALUE,
    "pooling_type": raw.LLAMA_POOLING_TYPE_RANK,
    "attention_type": raw.LLAMA_ATTENTION_TYPE_NON_CAUSAL,
}
_CONTEXT_REALS = "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"


def whole_number(name: str, value: Any, least: int, most: int = INT32_MAX) -> int:
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}.") from None
    if not least <= number <= most:
        raise InvalidArgumentError(f"{name} must be between {least} and {most}, not {number}.")
    return int(number)


def real_number(name: str, value: Any, least: float = -3e38) -> float:
    try:
        if math.isfinite(value) and least <= value <= 3e38:
            return float(value)
    except (TypeError, OverflowError):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.") from None
    raise InvalidArgumentError(f"{name} must be a finite number of at least {least}, not {value!r}.")


def model_params(options: Mapping[str, Any]) -> raw.llama_model_params:
    params = raw.llama_model_default_params()
    layers = options["n_gpu_layers"]
    if layers in ("auto", "all", -1):
        params.n_gpu_layers = -1 if layers == "auto" else INT32_MAX
    else:
        params.n_gpu_layers = whole_number("n_gpu_layers", layers, -INT32_MAX)
    params.split_mode = whole_number("split_mode", options["split_mode"], 0, raw.LLAMA_SPLIT_MODE_TENSOR)
    params.main_gpu = whole_number("main_gpu", options["main_gpu"], -1)
    params.vocab_only = bool(options["vocab_only"])
    params.load_mtp = bool(options["load_mtp"])
    mapped = options["use_mmap"] and options["lora_path"] is None
    if options["use_mlock"]:
        params.load_mode = raw.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped else raw.LLAMA_LOAD_MODE_MLOCK
    elif mapped and params.n_gpu_layers and not options.get("always_mmap"):
        # It maps, except with an integrated GPU, where the file's pages and their copy would share one memory.
        params.load_mode = raw.LLAMA_LOAD_MODE_AUTO
    else:
        params.load_mode = raw.LLAMA_LOAD_MODE_MMAP if mapped else raw.LLAMA_LOAD_MODE_NONE
    if options["tensor_split"] is not None:
        params.tensor_split = _tensor_split(options["tensor_split"])
    if options["kv_overrides"]:
        if not isinstance(options["kv_overrides"], Mapping):
            raise ArgumentTypeError("kv_overrides must be a dict of metadata keys and their values.")
        overrides = [_override(key, value) for key, value in options["kv_overrides"].items()]
        params.kv_overrides = (raw.llama_model_kv_override * (len(overrides) + 1))(*overrides)
    return params


def context_params(options: Mapping[str, Any]) -> raw.llama_context_params:
    params = raw.llama_context_default_params()
    n_ctx = whole_number("n_ctx", options["n_ctx"], 0, _MAX_CONTEXT)
    params.n_seq_max = whole_number("n_parallel", options["n_parallel"], 1, raw.llama_max_parallel_sequences())
    # llama.cpp aborts unless a batch, which is no larger than the context, has a token for each sequence.
    params.n_batch = max(whole_number("n_batch", options["n_batch"], 1), params.n_seq_max)
    params.n_ubatch = max(whole_number("n_ubatch", options["n_ubatch"], 0) or params.n_batch, params.n_seq_max)
    for name in ("n_threads", "n_threads_batch"):
        count = whole_number(name, options[name] or 0, -1, _MAX_THREADS)
        setattr(params, name, count if count > 0 else min(usable_cores(), _MAX_THREADS))
    for name, most in _CONTEXT_ENUMS.items():
        setattr(params, name, -1 if options[name] is None else whole_number(name, options[name], -1, most))
    for name in _CONTEXT_REALS.split():
        setattr(params, name, real_number(name, options[name], 0 if name.startswith("rope") else -3e38))
    params.yarn_orig_ctx = whole_number("yarn_orig_ctx", options["yarn_orig_ctx"], 0)
    params.n_rs_seq = whole_number("n_rs_seq", options["n_rs_seq"] or 0, 0, LONGEST_DRAFT)
    for name in ("type_k", "type_v"):
        if options[name] is not None:
            setattr(params, name, _cache_type(name, options[name]))
    for name in ("offload_kqv", "op_offload", "swa_full", "no_perf"):
        if options[name] is not None:
            setattr(params, name, bool(options[name]))
    params.embeddings = bool(options["embedding"])
    params.flash_attn_type = flash_attn_type(options["flash_attn"])
    params.kv_unified = params.embeddings or params.n_seq_max > 1
    params.n_ctx = n_ctx and max(n_ctx, params.n_seq_max)
    return params


def flash_attn_type(wanted: object) -> int:
    return raw.LLAMA_FLASH_ATTN_TYPE_AUTO if wanted is None else int(bool(wanted))


def sized(params: raw.llama_context_params, n_ctx_train: int) -> raw.llama_context_params:
    """A copy in which an `n_ctx` of 0 is resolved, with the batch sizes that follow from it."""
    result = raw.llama_context_params.from_buffer_copy(params)
    result.n_ctx = params.n_ctx or (n_ctx_train and max(n_ctx_train, params.n_seq_max))
    result.n_batch = min(params.n_batch, result.n_ctx or params.n_batch)
    result.n_ubatch = min(params.n_ubatch, result.n_batch)
    # llama.cpp aborts unless a micro-batch is longer than the tokens whose states it keeps.
    result.n_rs_seq = max(min(params.n_rs_seq, result.n_ubatch - 2), 0)
    return result


def _cache_type(name: str, value: Any) -> int:
    for number, label in _CACHE_TYPES.items():
        if value in (number, label):
            return number
    known = ", ".join(f"{number} ({label})" for number, label in _CACHE_TYPES.items())
    raise InvalidArgumentError(f"{name}={value!r} is not a type that the KV cache supports. Use one of: {known}.")


def _tensor_split(shares: object) -> Any:
    most = raw.llama_max_devices()
    if not isinstance(shares, Collection):
        raise ArgumentTypeError(f"tensor_split must be a list with a share for each device, not {shares!r}.")
    if len(shares) > most:
        raise InvalidArgumentError(f"tensor_split has {len(shares)} entries, but LLAMA_MAX_DEVICES={most}.")
    return (ctypes.c_float * most)(*[real_number("tensor_split", share, 0) for share in shares])


def _override(key: str, value: object) -> raw.llama_model_kv_override:
    override = raw.llama_model_kv_override()
    override.key = _short_text(f"Key {key!r} of kv_overrides", key, least=1)
    if isinstance(value, bool):
        override.tag, override.value.val_bool = raw.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
    elif isinstance(value, int):
        override.tag = raw.LLAMA_KV_OVERRIDE_TYPE_INT
        override.value.val_i64 = whole_number(f"Value for {key}", value, -(2**31), 2**32 - 1)
    elif isinstance(value, float):
        override.tag, override.value.val_f64 = raw.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
    elif isinstance(value, str):
        override.tag, override.value.val_str = raw.LLAMA_KV_OVERRIDE_TYPE_STR, _short_text(f"Value for {key}", value)
    else:
        raise InvalidArgumentError(f"Unknown value type for {key}: {value!r}. Use a bool, int, float or str.")
    return override


def _short_text(name: str, text: object, least: int = 0) -> bytes:
    if not isinstance(text, str) or "\0" in text or not least <= len(encoded := text.encode(errors="replace")) < 128:
        raise InvalidArgumentError(f"{name} is too long, empty or not text: it must be a str of under 128 bytes.")
    return encoded
