"""A model's context: evaluating batches, and the memory that they leave."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_void_p
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .. import llama_cpp as raw
from .._errors import EngineError, load_error
from .bridge import Flag, Function
from .buffers import address_of
from .handle import Handle
from .model import Model, load_watched

Floats = npt.NDArray[np.single]
Ids = npt.NDArray[np.intc]
Checkpoint = npt.NDArray[np.uint8]
WHOLE_CONTEXT = -1

_create = Function("shim_context_create", c_void_p, c_void_p, c_void_p, c_void_p)
_create_batch = Function("shim_batch_create", c_void_p, c_void_p)
_decode = Function("shim_decode", c_void_p, c_void_p, c_char_p, c_void_p, c_int32, c_void_p)
_copy_logits = Function("shim_copy_logits", c_void_p, c_int32, c_int32, c_int64, c_void_p)
_copy_embeddings = Function("shim_copy_embeddings", c_void_p, c_bool, c_int32, c_int64, c_void_p)
_use_adapters = Function("shim_use_adapters", c_void_p, c_void_p, c_int64, c_void_p)
_truncate = Function("shim_memory_truncate", c_void_p, c_int32, c_int32)
_share = Function("shim_memory_share", c_void_p, c_int32, c_int32, c_int32)
_recover = Function("shim_memory_recover", c_void_p, c_bool)
_edge = Function("shim_memory_edge", c_void_p, c_int32, c_bool)
_read_state = Function("shim_state_read", c_void_p, c_int32, c_bool, c_void_p, c_int64)
_write_state = Function("shim_state_write", c_void_p, c_int32, c_bool, c_void_p, c_int64)


class Span(NamedTuple):
    """Consecutive tokens of one sequence. The last `n_outputs` of them yield logits or embeddings."""

    sequence: int
    position: int
    tokens: Ids
    n_outputs: int


def packed(spans: Sequence[Span]) -> "tuple[bytes, array[int]]":
    """The tokens and the layout of a batch, as the shim takes them."""
    layout = array("i")
    for span in spans:
        layout.extend((span.sequence, span.position, len(span.tokens), span.n_outputs))
    return b"".join([span.tokens.tobytes() for span in spans]), layout


def _store(address: int, out: int, *_: object) -> None:
    c_void_p.from_address(out).value = address


def _identity(context: int) -> tuple[object, ...]:
    getters = raw.llama_get_memory, raw.llama_n_ctx, raw.llama_n_batch, raw.llama_n_ubatch, raw.llama_n_seq_max
    return tuple(getter(context) for getter in (*getters, raw.llama_pooling_type, raw.llama_get_causal_attn))


class Context:
    def __init__(
        self, model: Model, params: raw.llama_context_params, parent: Handle | None = None, address: int | None = None
    ) -> None:
        """`parent` is another context of the model, for one that has to close before it.

        With an `address` it takes over that context, which a program made.
        """
        self.model, self.params = model, params
        # Programs edit `params`, and make their next context from it.
        self.made_with = raw.llama_context_params.from_buffer_copy(params)
        self.cancel = Flag()
        self.written_bytes: int | None = None  # what generating on a CPU uses of the compute buffer, if that is known
        try:
            self.handle = Handle.create(
                "context",
                load_watched(_create, self.cancel) if address is None else partial(_store, address),
                model.handle,
                ctypes.addressof(params),
                free=raw.llama_free,
                parent=parent or model.handle,
                interrupt=self.cancel.set,
            )
        except EngineError as error:
            model.handle.check_open()
            raise load_error(error, f"Failed to create llama_context: {error}. A smaller n_ctx may help.") from None
        with self.handle.lock:
            context = self.handle.pointer
            self.n_ctx = raw.llama_n_ctx(context)
            self.n_batch = raw.llama_n_batch(context)
            self.n_ubatch = raw.llama_n_ubatch(context)
            self.n_seq_max = raw.llama_n_seq_max(context)
            self.n_rs_seq = raw.llama_n_rs_seq(context)
            self.pooling_type = raw.llama_pooling_type(context)
            self.is_causal = raw.llama_get_causal_attn(context)
            self.has_memory = raw.llama_get_memory(context) is not None
            self._identity = _identity(context)
        # llama.cpp tries out a batch's places in the cache before it computes. With a window, trying a later
        # micro-batch evicts cells for good that an earlier one has yet to read. So a batch must be one micro-batch.
        self.longest_batch = self.n_ubatch if model.has_window else self.n_batch
        # These caches begin a new micro-batch wherever the shortest span ends.
        self.needs_equal_spans = model.has_window and (model.is_recurrent or not model.n_swa)
        self._embeddings_on = bool(params.embeddings)
        self._batch: Handle | None = None

    def was_replaced(self) -> bool:
        """A program may free it and make another, which then often gets the same address."""
        with self.handle.lock:
            return _identity(self.handle.pointer) != self._identity

    def decode(self, spans: Sequence[Span]) -> None:
        """Evaluate one batch. Its tokens are then numbered from 0, in order, for `logits` and `embeddings`."""
        tokens, layout = packed(spans)
        with self.handle.lock:
            if self._batch is None:
                self._batch = Handle.create(
                    "batch", _create_batch, self.handle, free=raw.llama_batch_ext_free, parent=self.handle
                )
            _decode(self.handle, self._batch, tokens, layout.buffer_info()[0], len(spans), self.cancel.address)

    def logits(self, first: int, count: int) -> Floats:
        rows = np.empty((count, self.model.n_vocab), np.single)
        with self.handle.lock:
            _copy_logits(self.handle, first, count, self.model.n_vocab, address_of(rows))
        return rows

    def embeddings(self, count: int) -> Floats:
        """One row for each of the batch's first `count` sequences or, without pooling, tokens."""
        ranks = self.pooling_type == raw.LLAMA_POOLING_TYPE_RANK
        rows = np.empty((count, max(self.model.n_rank_scores, 1) if ranks else self.model.n_embd_out), np.single)
        pooled = self.pooling_type != raw.LLAMA_POOLING_TYPE_NONE
        with self.handle.lock:
            _copy_embeddings(self.handle, pooled, count, rows.shape[1], address_of(rows))
        return rows

    def output_embeddings(self, wanted: bool) -> None:
        if wanted != self._embeddings_on:
            with self.handle.lock:
                raw.llama_set_embeddings(self.handle.pointer, wanted)
            self._embeddings_on = wanted

    def use_adapters(self, adapters: Iterable[tuple[Handle, float]]) -> None:
        with self.handle.lock:
            pairs = [(adapter.pointer, scale) for adapter, scale in adapters]
            pointers = (c_void_p * len(pairs))(*[pointer for pointer, _ in pairs])
            scales = (ctypes.c_float * len(pairs))(*[scale for _, scale in pairs])
            _use_adapters(self.handle, pointers, len(pairs), scales)

    def truncate(self, sequence: int, position: int) -> bool:
        """Forget the sequence from `position` on. False if this kind of memory cannot be cut there."""
        with self.handle.lock:
            return bool(_truncate(self.handle, sequence, position))

    def recover(self) -> None:
        """Empty the memory and reserve the buffers anew, as a decode that ran out of memory requires."""
        with self.handle.lock:
            _recover(self.handle, self._embeddings_on)

    def share(self, source: int, target: int, end: int) -> None:
        with self.handle.lock:
            _share(self.handle, source, target, end)

    def positions(self, sequence: int) -> range:
        """From the lowest to the highest position that the memory holds of the sequence."""
        with self.handle.lock:
            return range(max(_edge(self.handle, sequence, False) - 1, 0), _edge(self.handle, sequence, True))

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        with self.handle.lock:
            return _read_state(self.handle, sequence, partial, None, 0)

    def read_state(self, sequence: int) -> bytes:
        with self.handle.lock:
            buffer = np.empty(self.state_size(sequence), np.uint8)
            return buffer[: _read_state(self.handle, sequence, False, address_of(buffer), len(buffer))].tobytes()

    def write_state(self, sequence: int, state: bytes) -> None:
        with self.handle.lock:
            _write_state(self.handle, sequence, False, state, len(state))

    def read_checkpoint(self, sequence: int, spare: Checkpoint | None = None) -> Checkpoint:
        """The state without what `truncate` can roll back. It overwrites `spare` if that has the right size."""
        with self.handle.lock:
            size = self.state_size(sequence, partial=True)
            buffer = spare if spare is not None and len(spare) == size else np.empty(size, np.uint8)
            size = _read_state(self.handle, sequence, True, address_of(buffer), size)
            return buffer if size == len(buffer) else buffer[:size]

    def write_checkpoint(self, sequence: int, checkpoint: Checkpoint) -> None:
        with self.handle.lock:
            _write_state(self.handle, sequence, True, address_of(checkpoint), len(checkpoint))

    def close(self) -> None:
        self.handle.close()
