"""llama.cpp's n-gram drafters, for the text of one request."""

import ctypes
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_void_p

import numpy as np

from .bridge import Function
from .buffers import address_of
from .context import Ids
from .handle import Handle
from .model import Model

_new = Function("shim_ngrams_new", c_void_p, c_char_p, c_void_p)
_free = Function("shim_ngrams_free", c_void_p)
_observe = Function("shim_ngrams_observe", c_void_p, c_char_p, c_int64)
_draft = Function("shim_ngrams_draft", c_void_p, c_void_p, c_int32)
_accept = Function("shim_ngrams_accept", c_void_p, c_int32, c_bool)


class NgramSettings(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int32) for name in ("size_n", "size_m", "min_hits", "mod_n_match", "mod_n_min", "mod_n_max")
    )


class Ngrams:
    def __init__(self, model: Model, kind: str, settings: NgramSettings) -> None:
        """`kind` is llama.cpp's name for the drafter, such as "ngram-map-k"."""
        self._handle = Handle.create(
            "drafter", _new, kind.encode(), ctypes.addressof(settings), free=_free, parent=model.handle
        )

    def observe(self, tokens: Ids) -> None:
        """First the prompt, then whatever joins it."""
        with self._handle.lock:
            _observe(self._handle, tokens.tobytes(), len(tokens))

    def draft(self, limit: int) -> Ids:
        tokens = np.empty(limit, np.intc)
        with self._handle.lock:
            return tokens[: _draft(self._handle, address_of(tokens), limit)]

    def accept(self, n_accepted: int, n_checked: int) -> None:
        with self._handle.lock:
            _accept(self._handle, n_accepted, n_accepted == n_checked)

    def close(self) -> None:
        self._handle.close()
