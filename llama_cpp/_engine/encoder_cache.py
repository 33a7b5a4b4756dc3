"""Encoder outputs by content, so that a picture seen before is not encoded again."""

import weakref
from collections import OrderedDict

from .._limits import limits
from .._native.bridge import Flag
from .._native.context import Floats
from .._native.projector import MediaChunk, Projector


class EncoderCache:
    """One LRU for each projector, which goes when the projector does."""

    def __init__(self) -> None:
        self._outputs: weakref.WeakKeyDictionary[Projector, OrderedDict[bytes, Floats]] = weakref.WeakKeyDictionary()

    def encode(self, chunk: MediaChunk, cancel: Flag) -> Floats:
        outputs = self._outputs.setdefault(chunk.projector, OrderedDict())
        rows = outputs.pop(chunk.key, None)
        outputs[chunk.key] = rows = chunk.encode(cancel) if rows is None else rows
        size = sum(kept.nbytes for kept in outputs.values())
        while size > limits.encoder_cache_bytes:
            size -= outputs.popitem(last=False)[1].nbytes
        return rows

    def clear(self) -> None:
        self._outputs.clear()
