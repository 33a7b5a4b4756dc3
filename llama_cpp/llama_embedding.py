"""`LlamaEmbedding`, as programs written for JamePeng's fork know it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import llama_cpp as raw
from ._core.embedding import is_single
from ._errors import InvalidArgumentError
from ._native.context import Floats
from ._wire.openai import embedding_response
from .llama import Llama, _Path

NORM_MODE_NONE = -1
NORM_MODE_MAX_INT16 = 0
NORM_MODE_TAXICAB = 1
NORM_MODE_EUCLIDEAN = 2
NORM_MODE_PNORM = 6

_INT16_PEAK = 32760


class LlamaEmbedding(Llama):
    def __init__(
        self,
        model_path: _Path,
        n_ctx: int = 0,
        n_batch: int = 512,
        n_ubatch: int = 512,
        pooling_type: int = raw.LLAMA_POOLING_TYPE_UNSPECIFIED,
        n_gpu_layers: int = 0,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"n_ctx": n_ctx, "n_batch": n_batch, "n_ubatch": n_ubatch, "pooling_type": pooling_type}
        kwargs |= {"n_gpu_layers": n_gpu_layers, "verbose": verbose, "embedding": True}
        super().__init__(model_path, **kwargs)

    def embed(  # type: ignore[override]
        self,
        input: Any,
        normalize: int = NORM_MODE_EUCLIDEAN,
        truncate: bool = True,
        separator: str | None = None,
        return_count: bool = False,
    ) -> Any:
        """`normalize` is the order of the norm, or a NORM_MODE. `separator` splits one string into several inputs."""
        single = is_single(input) and not (separator and isinstance(input, str))
        inputs = [input] if single else input.split(separator) if isinstance(input, str) else input
        arrays, n_tokens = super().embed(inputs, False, truncate, True, as_numpy=True)
        order = NORM_MODE_NONE if self.pooling_type() == raw.LLAMA_POOLING_TYPE_RANK else normalize
        vectors = [_normalized(array, order).tolist() for array in arrays]
        result = vectors[0] if single else vectors
        return (result, n_tokens) if return_count else result

    def create_embedding(  # type: ignore[override]
        self, input: Any, model: str | None = None, normalize: int = NORM_MODE_EUCLIDEAN, output_format: str = "json"
    ) -> Any:
        """`output_format` is "json" (OpenAI's shape), "json+" (with the cosine of each pair) or "array"."""
        if output_format not in ("json", "json+", "array"):
            raise InvalidArgumentError(f'output_format must be "json", "json+" or "array", not {output_format!r}.')
        vectors, n_tokens = self.embed([input] if is_single(input) else input, normalize, return_count=True)
        if output_format == "array":
            return vectors[0] if is_single(input) else vectors
        response: dict[str, Any] = dict(
            embedding_response(vectors, n_tokens, self.model_path if model is None else model)
        )
        if output_format == "json+" and vectors and self.pooling_type() != raw.LLAMA_POOLING_TYPE_NONE:
            units = _normalized(np.array(vectors, np.single), NORM_MODE_EUCLIDEAN)
            response["cosineSimilarity"] = (units @ units.T).tolist()
        return response

    def rank(self, query: str, documents: Sequence[str]) -> list[float]:
        """The documents' raw scores, in input order."""
        return self._relevance(query, documents, None)[0]


def _normalized(vectors: Floats, order: int) -> Floats:
    order = (NORM_MODE_NONE, NORM_MODE_EUCLIDEAN)[order] if isinstance(order, bool) else order
    if order < 0:
        return vectors
    norms = np.linalg.norm(vectors, order or np.inf, axis=-1, keepdims=True) / (1 if order else _INT16_PEAK)
    scaled: Floats = (vectors / np.where(norms, norms, 1)).astype(np.single)
    return scaled
