"""A prompt as a list of ids, in which media takes up negative ones."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._native.handle import Handle
from .._native.projector import Bitmap, MediaChunk, Projector, Text


class MediaSpan(NamedTuple):
    """With M-RoPE a picture takes fewer positions than cells."""

    start: int
    n_cells: int
    n_positions: int

    @property
    def end(self) -> int:
        return self.start + self.n_cells


class Prompt(list[int]):
    """Each media cell holds 31 bits of its chunk's content hash, so equal ids mean equal content."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        super().__init__(tokens)
        self.media: dict[MediaSpan, MediaChunk] = {}
        self.preserved_tokens: frozenset[int] = frozenset()
        self.on_text: Callable[[str, Sequence[int]], None] | None = None
        self._chunks: Handle | None = None

    @classmethod
    def with_media(cls, projector: Projector, parts: Sequence[Text | Bitmap], add_special: bool) -> "Prompt":
        prompt = cls()
        prompt._chunks, chunks = projector.split(parts, add_special)
        for chunk in chunks:
            if isinstance(chunk, MediaChunk):
                prompt.media[MediaSpan(len(prompt), chunk.n_cells, chunk.n_positions)] = chunk
                digest = hashlib.shake_128(chunk.key).digest(4 * chunk.n_cells)
                prompt.extend((np.frombuffer(digest, "<i4") | np.int32(-(2**31))).tolist())
            else:
                prompt.extend(chunk)
        return prompt

    def close(self) -> None:
        self.media = {}
        if self._chunks:
            self._chunks.close()
            self._chunks = None
