"""Functions of llama-cpp-python's raw API that the headers no longer have, or have in another form.

The generated modules re-export these. They declare the native functions that are called here.
"""

import ctypes
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ._library import load

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_UNKNOWN_SIZE = ctypes.c_size_t(-1).value


def _deprecate(name: str, advice: str) -> None:
    warnings.warn(f"{name} is deprecated; {advice}", DeprecationWarning, stacklevel=3)


def renamed(name: str, successor: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`successor` under its former name, with a warning."""

    @functools.wraps(successor, updated=())
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        _deprecate(name, f"use {successor.__name__} instead")
        return successor(*arguments, **keywords)

    call.__name__ = call.__qualname__ = name
    return call


def llama_set_adapter_lora(ctx: int, adapter: int, scale: float, /) -> int:
    _deprecate("llama_set_adapter_lora", "use llama_set_adapters_lora instead")
    adapters, scales = ctypes.pointer(ctypes.c_void_p(adapter)), ctypes.pointer(ctypes.c_float(scale))
    return int(load("llama").llama_set_adapters_lora(ctx, adapters, 1, scales))


def llama_copy_state_data(ctx: int, dst: Any, /) -> int:
    _deprecate("llama_copy_state_data", "use llama_state_get_data instead")
    return int(load("llama").llama_state_get_data(ctx, dst, _UNKNOWN_SIZE))


def llama_set_state_data(ctx: int, src: Any, /) -> int:
    _deprecate("llama_set_state_data", "use llama_state_set_data instead")
    return int(load("llama").llama_state_set_data(ctx, src, _UNKNOWN_SIZE))


def llama_set_warmup(ctx: int, warmup: bool, /) -> None:
    _deprecate("llama_set_warmup", "llama.cpp has no warm-up mode any more, so the call does nothing")


def llama_sampler_init_grammar_lazy(
    vocab: int,
    grammar_str: bytes,
    grammar_root: bytes,
    trigger_words: Any,
    num_trigger_words: int,
    trigger_tokens: Any,
    num_trigger_tokens: int,
    /,
) -> Any:
    _deprecate("llama_sampler_init_grammar_lazy", "use llama_sampler_init_grammar_lazy_patterns instead")
    words = trigger_words[:num_trigger_words] if trigger_words else []
    # The grammar takes over where the first group starts.
    pattern = ctypes.c_char_p(rb"[\s\S]*?(%b)[\s\S]*" % b"|".join(map(re.escape, words)))
    return load("llama").llama_sampler_init_grammar_lazy_patterns(
        vocab, grammar_str, grammar_root, ctypes.pointer(pattern), bool(words), trigger_tokens, num_trigger_tokens
    )


def _bitmap_of(loader: str, *arguments: object, options: object) -> int | None:
    mtmd = load("mtmd")
    if options is None:
        options = mtmd.mtmd_helper_init_opt_default()
    bitmap: int | None = getattr(mtmd, loader)(*arguments, options).bitmap
    return bitmap


def mtmd_helper_bitmap_init_from_file(ctx: int, fname: bytes, placeholder: bool, opt: Any = None, /) -> int | None:
    """The bitmap alone. The function of this name with `_wrapper` appended gives the C function's whole result."""
    return _bitmap_of("mtmd_helper_bitmap_init_from_file", ctx, fname, placeholder, options=opt)


def mtmd_helper_bitmap_init_from_buf(
    ctx: int, buf: Any, length: int, placeholder: bool, opt: Any = None, /
) -> int | None:
    """As `mtmd_helper_bitmap_init_from_file`, for a file's bytes."""
    return _bitmap_of("mtmd_helper_bitmap_init_from_buf", ctx, buf, length, placeholder, options=opt)
