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

LLAMA_POOLING_TYPE_UNSPECIFIED = raw.LLAMA_POOLING_TYPE_UNSPECIFIED
LLAMA_POOLING_TYPE_NONE = raw.LLAMA_POOLING_TYPE_NONE
LLAMA_POOLING_TYPE_MEAN = raw.LLAMA_POOLING_TYPE_MEAN
LLAMA_POOLING_TYPE_CLS = raw.LLAMA_POOLING_TYPE_CLS
LLAMA_POOLING_TYPE_LAST = raw.LLAMA_POOLING_TYPE_LAST
LLAMA_POOLING_TYPE_RANK = raw.LLAMA_POOLING_TYPE_RANK

NORM_MODE_NONE = -1
NORM_MODE_MAX_INT16 = 0
NORM_MODE_TAXICAB = 1
NORM_MODE_EUCLIDEAN = 2
NORM_MODE_PNORM = 6

_INT16_PEAK = 32760


class LlamaEmbedding(Llama):
    """A `Llama` with `embedding=True`, whose vectors have length 1 by default."""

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
        """Load an embedding model or a reranker.

        Args:
            model_path: A GGUF file.
            n_ctx: Tokens that the context holds. 0 takes the trained length.
            n_batch: The most tokens in one call of the model.
            n_ubatch: The most tokens in one pass of its graph.
            pooling_type: How a text's vectors become one, as for `Llama`.
            n_gpu_layers: Layers to offload. -1 offloads all.
            verbose: True logs everything, and False only errors.
            **kwargs: The other options of `Llama`.
        """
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
        """A vector for each input or, without pooling, for each of its tokens.

        Args:
            input: A text or a list of token ids, which gives its result alone; or a list of either.
            normalize: The order of the norm to divide by: 1 is taxicab, and 2 or True Euclidean. 0 scales the largest
                value to 32760, and -1 or False leaves the vector alone. A reranker's scores are never scaled.
            truncate: Cut an input that is too long. False raises `ContextLengthError` instead.
            separator: Splits one string into several inputs.
            return_count: Return a pair, whose second part is the number of tokens read.
        """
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
        """`embed`, in a choice of shapes.

        Args:
            input: A text or a list of token ids, or a list of either.
            model: The name in the response. By default it is the model's path.
            normalize: As for `embed`.
            output_format: "json" is OpenAI's shape, "json+" adds the `cosineSimilarity` of each pair, and "array" gives
                only the vectors.
        """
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
        """The documents' raw scores, in input order.

        Args:
            query: What the documents should answer.
            documents: The texts to score.
        """
        return self._relevance(query, documents, None)[0]


def _normalized(vectors: Floats, order: int) -> Floats:
    order = (NORM_MODE_NONE, NORM_MODE_EUCLIDEAN)[order] if isinstance(order, bool) else order
    if order < 0:
        return vectors
    norms = np.linalg.norm(vectors, order or np.inf, axis=-1, keepdims=True) / (1 if order else _INT16_PEAK)
    scaled: Floats = (vectors / np.where(norms, norms, 1)).astype(np.single)
    return scaled
