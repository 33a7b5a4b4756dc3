"""A prompt: token ids, among which media takes up negative ones."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from .._native.projector import Bitmap, MediaChunk, Projector, Text


class MediaSpan(NamedTuple):
    """With M-RoPE a picture takes fewer positions than cells."""

    start: int
    n_cells: int
    n_positions: int

    @property
    def end(self) -> int:
        return self.start + self.n_cells


class _Closable(Protocol):
    def close(self) -> None: ...


@dataclass(eq=False)
class Prompt:
    """Each media cell holds 31 bits of its chunk's content hash, so equal ids mean equal content."""

    ids: list[int]
    text: str | None = None  # if it was given as text
    media: dict[MediaSpan, MediaChunk] = field(default_factory=dict)
    _chunks: _Closable | None = None

    @classmethod
    def with_media(cls, projector: Projector, parts: Sequence[Text | Bitmap]) -> "Prompt":
        prompt = cls([])
        prompt._chunks, chunks = projector.split(parts, True)
        for chunk in chunks:
            if isinstance(chunk, MediaChunk):
                prompt.media[MediaSpan(len(prompt.ids), chunk.n_cells, chunk.n_positions)] = chunk
                digest = hashlib.shake_128(chunk.key).digest(4 * chunk.n_cells)
                prompt.ids += (np.frombuffer(digest, "<i4") | np.int32(-(2**31))).tolist()
            else:
                prompt.ids += chunk
        return prompt

    def take(self) -> "Prompt":
        """A copy that owns the media from now on."""
        taken = replace(self)
        self.media, self._chunks = {}, None
        return taken

    def close(self) -> None:
        self.media = {}
        if self._chunks:
            self._chunks.close()
            self._chunks = None
