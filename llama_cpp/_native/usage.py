"""The bytes that native objects hold on each device. A model loaded without its weights gives the same figures."""

import os
from collections.abc import Iterator
from ctypes import c_char_p, c_void_p
from typing import NamedTuple

from .. import llama_cpp as raw
from .._errors import AdapterLoadError, EngineError
from .bridge import Function, take_text
from .context import Context
from .files import checked_gguf
from .handle import Handle
from .model import Model
from .preflight import preflight_adapter

HOST = "CPU"

_of_context = Function("shim_context_usage", c_void_p)
_of_lora = Function("shim_lora_usage", c_void_p)
_of_lora_file = Function("shim_lora_file_usage", c_void_p, c_char_p)
_projector_device = Function("shim_projector_device")

# llama.cpp's account leaves out the tables of its tokenizer. These are their bytes for a token, as measured on real
# vocabularies. Byte-pair encoding also has a table of merges.
_TOKEN_BYTES, _TOKEN_BYTES_WITH_MERGES = 150, 300


class Buffer(NamedTuple):
    device: str
    use: str  # "weights", "cache", "compute" or "projector"
    n_bytes: int


def of_context(context: Context, *, every_row: bool = False, with_model: bool = True) -> Iterator[Buffer]:
    """`every_row` says that each token of a batch yields an output."""
    model = context.model
    with context.handle.lock:
        buffers = _read(_of_context(context.handle))
    for device, use, n_bytes in buffers:
        if use == "pageable":
            # Most of the buffer may be room for the logits of a whole batch, which generating never writes.
            yield Buffer(device, "compute", n_bytes if every_row else min(n_bytes, context.written_bytes or n_bytes))
        elif use != "weights" or with_model:
            yield Buffer(device, use, n_bytes)
    if with_model:
        has_merges = model.ask(raw.llama_vocab_type, of_vocab=True) == raw.LLAMA_VOCAB_TYPE_BPE
        yield Buffer(HOST, "weights", model.n_vocab * (_TOKEN_BYTES_WITH_MERGES if has_merges else _TOKEN_BYTES))


def of_adapter(adapter: Handle) -> list[Buffer]:
    with adapter.lock:
        return _read(_of_lora(adapter))


def of_adapter_file(model: Model, path: "str | os.PathLike[str]") -> list[Buffer]:
    preflight_adapter(name := checked_gguf(path, "LoRA", AdapterLoadError))
    try:
        with model.handle.lock:
            return _read(_of_lora_file(model.handle, os.fsencode(name)))
    except EngineError as error:
        raise AdapterLoadError(f"Failed to read LoRA adapter from lora path: {name}. {error}") from None


def of_projector(n_bytes: int, use_gpu: bool) -> Buffer:
    return Buffer(take_text(_projector_device()).decode(errors="replace") if use_gpu else HOST, "projector", n_bytes)


def _read(size: int) -> list[Buffer]:
    rows = (line.split("\t") for line in take_text(size).decode(errors="replace").splitlines())
    return [Buffer(device, use, int(n_bytes)) for device, use, n_bytes in rows]
