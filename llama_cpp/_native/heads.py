"""A model's prediction heads (MTP) or an EAGLE-3 model: drafters that read the hidden states of a context."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int32, c_void_p
from typing import Any

import numpy as np

from .. import llama_cpp as raw
from .._errors import EngineError, InvalidArgumentError, OutOfMemoryError, load_error
from . import loading
from .bridge import Function
from .buffers import address_of
from .context import Context, Ids, Span, packed
from .files import checked_gguf
from .handle import Handle
from .model import Model
from .params import context_params, model_params
from .preflight import preflight_heads

_new = Function("shim_heads_new", c_void_p, c_void_p, c_void_p, c_void_p)
_free = Function("shim_heads_free", c_void_p)
_observe = Function("shim_heads_observe", c_void_p, c_char_p, c_void_p, c_int32, c_void_p)
_draft = Function("shim_heads_draft", c_void_p, c_int32, c_int32, c_int32, c_void_p, c_int32, c_void_p)
_forget = Function("shim_heads_forget", c_void_p, c_int32)


class HeadSettings(ctypes.Structure):
    _fields_ = (
        ("n_max", c_int32),
        ("n_min", c_int32),
        ("p_min", c_float),
        ("is_eagle", c_bool),
        ("backend_sampling", c_bool),
    )


class Heads:
    """All that it loads is a child of the target's context, and closes with it."""

    def __init__(self, target: Context, options: Mapping[str, Any], settings: HeadSettings) -> None:
        """`options` are a constructor's keywords for the file that holds the heads, which may be the target's."""
        self._target, self.n_max = target, int(settings.n_max)
        self.context = context = load_context(target, options, settings.is_eagle)
        self.model, path = context.model, context.model.path
        try:
            with target.handle.lock:
                arguments = target.handle, context.handle, ctypes.addressof(settings)
                self._handle = Handle.create("drafter", _new, *arguments, free=_free, parent=context.handle)
        except OutOfMemoryError as error:
            raise load_error(error, f"Failed to load prediction heads from {path}: {error}.") from None
        except (EngineError, InvalidArgumentError) as error:
            raise InvalidArgumentError(f"{path} cannot draft for this model: {error}.") from None

    def observe(self, spans: Sequence[Span]) -> None:
        """Follow the batch that the target has just evaluated."""
        tokens, layout = packed(spans)
        with self._target.handle.lock, self._handle.lock:
            _observe(self._handle, tokens, layout.buffer_info()[0], len(spans), self._target.cancel.address)

    def draft(self, sequence: int, position: int, last: int, limit: int) -> Ids:
        """What may follow `last`, the token at `position`. The target has evaluated all before it."""
        tokens, cancel = np.empty(limit, np.intc), self._target.cancel.address
        with self._target.handle.lock, self._handle.lock:
            return tokens[: _draft(self._handle, sequence, position, last, address_of(tokens), limit, cancel)]

    def forget(self, sequence: int) -> None:
        with self._handle.lock:
            _forget(self._handle, sequence)


def load_context(target: Context, options: Mapping[str, Any], is_eagle: bool) -> Context:
    """The heads' own context, which closes with the target. It is dry if the target is."""
    path, model = checked_gguf(options["model_path"], "Draft model"), target.model
    for_model, for_context = model_params(options), _context_params(target, options, is_eagle)
    is_built_in = path == model.path and model.params.load_mtp
    preflight_heads((model.path, model.params, target.params), None if is_built_in else path, for_model, for_context)
    if not is_built_in:
        loading.place_layers(path, options, for_model, for_context)
        if model.params.no_alloc:
            loading.make_dry(for_model)
        model = Model(path, for_model, parent=target.handle)
    if not is_eagle and not model.ask(raw.llama_model_n_layer_nextn):
        raise InvalidArgumentError(
            f"{path} has no prediction heads (MTP). Give draft_model_path a file that holds them, or choose "
            "an n-gram spec_type."
        )
    for_context.ctx_other = target.handle.pointer
    return Context(model, for_context, parent=target.handle if is_built_in else None)


def _context_params(target: Context, options: Mapping[str, Any], is_eagle: bool) -> raw.llama_context_params:
    params = context_params(options)
    params.ctx_type = raw.LLAMA_CONTEXT_TYPE_DEFAULT if is_eagle else raw.LLAMA_CONTEXT_TYPE_MTP
    # It follows every batch of the target, and needs logits for one token at a time.
    params.n_ctx, params.n_batch, params.n_ubatch = target.n_ctx, target.n_batch, target.n_ubatch
    params.n_seq_max = params.n_outputs_max = target.n_seq_max
    params.n_outputs_max_per_seq = 1
    return params
