"""llama-cpp-python's low-level classes, for programs that use them. They are adapters over `_native`."""

from collections.abc import Sequence

import numpy as np

from .batch import LlamaBatch
from .context import LlamaContext
from .model import LlamaModel
from .sampler import LlamaSampler
from .stages import LlamaTokenDataArray

__all__ = ["LlamaBatch", "LlamaContext", "LlamaModel", "LlamaSampler", "LlamaTokenDataArray", "normalize_embedding"]


def normalize_embedding(embedding: Sequence[float]) -> Sequence[float]:
    length = float(np.linalg.norm(embedding))
    return [value / length for value in embedding] if length else embedding
