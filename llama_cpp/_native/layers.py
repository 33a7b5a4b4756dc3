"""Reads the hidden states of one text at one layer, in a context of its own."""

import ctypes
from ctypes import c_int32, c_void_p

import numpy as np

from .. import llama_cpp as raw
from .._errors import EngineError
from .bridge import Function
from .buffers import address_of
from .context import Context, Floats, Ids, Span
from .handle import Handle

_new = Function("shim_tap_new", c_void_p, c_void_p, c_int32, c_void_p)
_free = Function("shim_tap_free", c_void_p)
_aim = Function("shim_tap_aim", c_void_p, c_void_p, c_int32)
_found = Function("shim_tap_found", c_void_p)

# Other requests wait for one batch at a time, and the last layer needs room for a row of logits for each token.
_LONGEST_BATCH = 256


class LayerReader:
    def __init__(self, ordinary: Context, tokens: Ids, index: int) -> None:
        """The new context is like the `ordinary` one, and only as long as the text."""
        model, self._tokens, self._index, self.n_read = ordinary.model, tokens, index, 0
        self.rows: Floats = np.empty((len(tokens), model.n_embd), np.single)
        in_order = ordinary.has_memory and ordinary.is_causal
        # llama.cpp drops the rows that yield no output, but only within the last layer.
        self._outputs_all = not in_order or index == model.ask(raw.llama_model_n_layer)

        params = raw.llama_context_params.from_buffer_copy(ordinary.made_with)
        params.attention_type = (
            raw.LLAMA_ATTENTION_TYPE_CAUSAL if ordinary.is_causal else raw.LLAMA_ATTENTION_TYPE_NON_CAUSAL
        )
        params.n_batch = params.n_ubatch = min(ordinary.n_ubatch, _LONGEST_BATCH) if in_order else len(tokens)
        params.n_ctx, params.n_seq_max, params.n_rs_seq = max(len(tokens), params.n_batch), 1, 0
        params.n_outputs_max = 0 if self._outputs_all else 1
        params.embeddings, params.pooling_type = not in_order, raw.LLAMA_POOLING_TYPE_NONE
        arguments = model.handle, index, ctypes.addressof(params)
        self._tap = Handle.create("layer reader", _new, *arguments, free=_free, parent=model.handle)
        try:
            self.context = Context(model, params, parent=self._tap)
        except BaseException:
            self.close()
            raise

    def read_batch(self, end: int) -> None:
        """At most up to the token `end`. After a failure it starts again, as a recurrent state cannot be taken back."""
        context, start, self.n_read = self.context, self.n_read, 0
        if start == 0 and context.has_memory:
            context.truncate(0, 0)
        tokens = self._tokens[start : min(end, start + context.n_ubatch)]
        with self._tap.lock:
            _aim(self._tap, address_of(self.rows[start:]), len(tokens))
        context.decode([Span(0, start, tokens, len(tokens) if self._outputs_all else 1)])
        with self._tap.lock:
            if not _found(self._tap):
                architecture = context.model.metadata.get("general.architecture")
                raise EngineError(f"llama.cpp does not show hidden state {self._index} of a {architecture} model.")
        self.n_read = start + len(tokens)

    def close(self) -> None:
        self._tap.close()
