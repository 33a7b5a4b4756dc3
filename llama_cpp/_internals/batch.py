"""`LlamaBatch`, which is also what `Llama._batch` is."""

import ctypes
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import llama_cpp as raw
from .._errors import ClosedError, ContextLengthError, InvalidArgumentError, InvalidTokenError


class LlamaBatch:
    """`batch` is laid out as by `llama_batch_init`, but Python owns its memory: there is nothing native to free."""

    def __init__(self, *, n_tokens: int, embd: int, n_seq_max: int, verbose: bool = True) -> None:
        if not (0 < n_tokens < 2**31 and embd >= 0 and n_seq_max > 0):
            raise InvalidArgumentError("A batch needs a positive n_tokens and n_seq_max, and an embd of 0 or more.")
        self._n_tokens, self.embd, self.n_seq_max, self.verbose = n_tokens, embd, n_seq_max, verbose
        sequences = (raw.llama_seq_id * (n_tokens * n_seq_max))()
        rows: Any = (ctypes.POINTER(raw.llama_seq_id) * (n_tokens + 1))()
        rows[0] = sequences  # This keeps them alive.
        offsets = np.arange(n_tokens, dtype=np.uintp) * (ctypes.sizeof(sequences) // n_tokens)
        np.frombuffer(rows, np.uintp)[:n_tokens] = offsets + ctypes.addressof(sequences)
        self.batch: raw.llama_batch | None = raw.llama_batch(
            token=None if embd else (raw.llama_token * n_tokens)(),
            embd=(ctypes.c_float * (n_tokens * embd))() if embd else None,
            pos=(raw.llama_pos * n_tokens)(),
            n_seq_id=(ctypes.c_int32 * n_tokens)(),
            seq_id=rows,
            logits=(ctypes.c_int8 * n_tokens)(),
        )

    def close(self) -> None:
        self.batch = None

    def n_tokens(self) -> int:
        return int(self._opened().n_tokens)

    def reset(self) -> None:
        self._opened().n_tokens = 0

    def set_batch(self, batch: Sequence[int], n_past: int, logits_all: bool) -> None:
        self._write(0, batch, 0, n_past, logits_all)

    def add_sequence(self, batch: Sequence[int], seq_id: int, logits_all: bool) -> None:
        self._write(self.n_tokens(), batch, seq_id, 0, logits_all)

    def _opened(self) -> raw.llama_batch:
        if self.batch is None:
            raise ClosedError("The batch is closed. Make a new one.")
        return self.batch

    def _write(self, start: int, tokens: Sequence[int], sequence: int, position: int, logits_all: bool) -> None:
        batch, end = self._opened(), start + len(tokens)
        if not batch.token:
            raise InvalidArgumentError("This batch holds embeddings. Make it with embd=0 to add tokens.")
        if end > self._n_tokens:
            raise ContextLengthError(f"{end} tokens do not fit a batch of {self._n_tokens}. Split them.")
        try:
            ids = array("i", map(operator.index, tokens))
        except OverflowError:
            raise InvalidTokenError("A token id is beyond 32 bits.") from None
        for row, token in enumerate(ids, start):
            batch.token[row], batch.pos[row] = token, position + row - start
            batch.seq_id[row][0], batch.n_seq_id[row] = sequence, 1
            batch.logits[row] = bool(logits_all) or row == end - 1
        batch.n_tokens = end
