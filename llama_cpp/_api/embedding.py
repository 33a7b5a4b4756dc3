"""The embedding and reranking methods of `Llama`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import llama_cpp as raw
from .._engine import embeddings
from .._errors import ArgumentTypeError
from .._native.context import Floats
from .._native.log import logger
from .._native.params import whole_number
from .base import LlamaBase
from .prompts import utf8

if TYPE_CHECKING:
    from ..llama_types import CreateEmbeddingResponse

    Input = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]

# The last tokens of a text's beginning may differ from those of the whole text.
_TOKENS_NEAR_A_CUT = 256
_USUAL_TOKEN_LENGTH = 8
# A text may end in a typed separator, which `fit_inputs` keeps when it cuts.
_CLOSING_TOKEN_LENGTH = 32


class Embeddings(LlamaBase):
    def embed(
        self,
        input: Input,
        normalize: bool = False,
        truncate: bool = True,
        return_count: bool = False,
        *,
        as_numpy: bool = False,
    ) -> Any:
        """A vector for each text or list of token ids; without pooling, a vector for each of its tokens.

        One input gives its result alone. `as_numpy` gives an array, or a list of arrays where their shapes differ.
        """
        embeddings.check_embeds(self._engine)
        single = is_single(input)
        tokens = [self._tokens(item, truncate) for item in _as_batch(input)]
        inputs = embeddings.fit_inputs(self._engine, tokens, truncate)
        arrays = embeddings.embed(self._engine, inputs)
        if normalize:
            arrays = [_unit_length(array) for array in arrays]
        result: Any = arrays if as_numpy else [array.tolist() for array in arrays]
        if single:
            result = result[0]
        elif as_numpy and self.pooling_type() != raw.LLAMA_POOLING_TYPE_NONE:
            result = np.stack(arrays) if arrays else np.empty((0, self._engine.model.n_embd_out), np.single)
        return (result, sum(map(len, inputs))) if return_count else result

    def create_embedding(self, input: Input, model: str | None = None) -> CreateEmbeddingResponse:
        """`embed`, in the shape of OpenAI's API."""
        vectors, n_tokens = self.embed(_as_batch(input), return_count=True)
        return self._embedding_response(vectors, n_tokens, model)

    def _embedding_response(self, vectors: list[Any], n_tokens: int, model: str | None) -> CreateEmbeddingResponse:
        return {
            "object": "list",
            "data": [{"object": "embedding", "embedding": vector, "index": i} for i, vector in enumerate(vectors)],
            "model": self.model_path if model is None else model,
            "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens},
        }

    def rerank(self, query: str, documents: Sequence[str], top_n: int | None = None) -> list[dict[str, Any]]:
        """Each document's `index` and `relevance_score` for the query, best first."""
        count = None if top_n is None else whole_number("top_n", top_n, 0)
        return best_first(self._relevance(query, documents)[0], count)

    def _relevance(self, query: str, documents: Sequence[str]) -> tuple[list[float], int]:
        """The scores in input order, and the count of tokens read."""
        embeddings.check_reranks(self._engine)
        texts = [query, *documents] if isinstance(documents, Iterable) and not isinstance(documents, str) else [None]
        if not all(isinstance(text, str) for text in texts):
            raise ArgumentTypeError("rerank takes a query string and a list of document strings.")
        query_tokens, *document_tokens = (self._leading_tokens(text or "", add_bos=False) for text in texts)
        layout, (limit, setting) = self._pair_layout(), embeddings.longest_input(self._engine)
        room = limit - sum(len(part) for part in layout if isinstance(part, list))
        if n_cut := sum(len(query_tokens) + len(tokens) > room for tokens in document_tokens):
            logger.warning("%d of %d pairs were cut to %d tokens (%s).", n_cut, len(document_tokens), limit, setting)
        pairs = embeddings.fit_inputs(
            self._engine, [_pair(layout, query_tokens, d, room) for d in document_tokens], False
        )
        return [float(scores[0]) for scores in embeddings.embed(self._engine, pairs)], sum(map(len, pairs))

    def _pair_layout(self) -> list[list[int] | str]:
        """The model's own tokens, around the names of the two texts. Special tokens in those stay text."""
        model = self._engine.model
        if template := model.chat_templates.get("chat_template.rerank"):
            parts = re.split(r"\{(query|document)\}", template)
            return [part if i % 2 else model.tokenize(part.encode(), False, True) for i, part in enumerate(parts)]
        wordpiece = model.ask(raw.llama_vocab_type, of_vocab=True) == raw.LLAMA_VOCAB_TYPE_WPM
        if wordpiece:
            return [[model.bos], "query", [model.sep], "document", [model.sep]]
        end = [model.eos if model.eos >= 0 else model.sep] if model.adds_eos else []
        separator = [model.sep] if model.adds_sep else []
        return [[model.bos] if model.adds_bos else [], "query", end + separator, "document", end]

    def _leading_tokens(self, text: str, add_bos: bool = True) -> list[int]:
        """More tokens than one input may have, or all. Tokenizing cannot be interrupted, so a book is not read out."""
        enough = embeddings.longest_input(self._engine)[0] + _TOKENS_NEAR_A_CUT
        length = _USUAL_TOKEN_LENGTH * enough
        while True:
            ending = text[max(length, len(text) - _CLOSING_TOKEN_LENGTH) :]
            tokens = self.tokenize(utf8(text[:length] + ending), add_bos)
            if len(tokens) >= enough or length >= len(text):
                return tokens
            length *= 4

    def _tokens(self, item: Any, truncate: bool) -> list[int]:
        if isinstance(item, str):
            item = self._leading_tokens(item) if truncate else self.tokenize(utf8(item))
        elif isinstance(item, bytes) or not isinstance(item, Iterable):
            raise ArgumentTypeError(f"An input must be a str or a list of token ids, not {type(item).__name__}.")
        return self._engine.model.checked_tokens(item).tolist()


def best_first(scores: Sequence[float], count: int | None) -> list[dict[str, Any]]:
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return [{"index": index, "relevance_score": scores[index]} for index in order[:count]]


def is_single(given: Any) -> bool:
    if isinstance(given, (list, tuple, np.ndarray)):
        return len(given) > 0 and isinstance(given[0], (int, np.integer))
    return isinstance(given, (str, bytes)) or not isinstance(given, Iterable)


def _as_batch(given: Any) -> list[Any]:
    return [given] if is_single(given) else list(given)


def _unit_length(vectors: Floats) -> Floats:
    norms = np.linalg.norm(vectors.astype(np.double), axis=-1, keepdims=True)
    scaled: Floats = (vectors / np.where(norms, norms, 1)).astype(np.single)
    return scaled


def _pair(layout: list[list[int] | str], query: list[int], document: list[int], room: int) -> list[int]:
    """The longer text gives way first."""
    query = query[: max(room // 2, room - len(document), 0)]
    texts = {"query": query, "document": document[: max(room - len(query), 0)]}
    return [token for part in layout for token in (texts[part] if isinstance(part, str) else part)]
