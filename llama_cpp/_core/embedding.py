"""From texts to the inputs of an embedding or reranking model."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .. import llama_cpp as raw
from .._call import Call
from .._chat.messages import utf8
from .._errors import ArgumentTypeError, ContextLengthError, InvalidArgumentError
from .._native.context import Floats
from .._native.log import warn_of_loss
from .._native.model import Model
from ..llama_types import RerankResult
from .backend import Backend, Tokenizer

# The last tokens of a text's beginning may differ from those of the whole text.
_TOKENS_NEAR_A_CUT = 256
_USUAL_TOKEN_LENGTH = 8
# A text may end in a typed separator, which `_fitted` keeps when it cuts.
_CLOSING_TOKEN_LENGTH = 32


def embed(backend: Backend, tokenizer: Tokenizer, given: Any, truncate: bool, call: Call) -> tuple[list[Floats], int]:
    """For each input a vector or, without pooling, a row for each token; and the count of tokens read."""
    backend.check_can("embed")
    inputs = []
    for item in as_batch(given):
        if isinstance(item, str) and truncate:
            item = _leading_tokens(backend, tokenizer, item, add_bos=True)
        elif isinstance(item, str):
            item = tokenizer.tokenize(utf8(item), True, False)
        elif isinstance(item, bytes) or not isinstance(item, Iterable):
            raise ArgumentTypeError(f"An input must be a str or a list of token ids, not {type(item).__name__}.")
        inputs.append(backend.model.checked_tokens(item).tolist())
    inputs = _fitted(backend, inputs, truncate)
    return backend.embed(inputs, call), sum(map(len, inputs))


def relevance(
    backend: Backend, tokenizer: Tokenizer, query: str, documents: Sequence[str], call: Call
) -> tuple[list[float], int]:
    """The scores in input order, and the count of tokens read."""
    backend.check_can("rerank")
    texts = [query, *documents] if isinstance(documents, Iterable) and not isinstance(documents, str) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise ArgumentTypeError("rerank takes a query string and a list of document strings.")
    query_tokens, *document_tokens = (_leading_tokens(backend, tokenizer, text or "", add_bos=False) for text in texts)
    layout, (limit, setting) = _pair_layout(backend.model), backend.longest_input()
    room = limit - sum(len(part) for part in layout if isinstance(part, list))
    if n_cut := sum(len(query_tokens) + len(tokens) > room for tokens in document_tokens):
        warn_of_loss(
            "%d of %d pairs were cut to %d tokens (%s).", n_cut, len(document_tokens), limit, setting, about=limit
        )
    pairs = _fitted(backend, [_pair(layout, query_tokens, tokens, room) for tokens in document_tokens], False)
    return [float(scores[0]) for scores in backend.embed(pairs, call)], sum(map(len, pairs))


def _fitted(backend: Backend, inputs: list[list[int]], truncate: bool) -> list[list[int]]:
    """Cut over-long inputs, keeping the separator that closes them."""
    (limit, setting), closers = backend.longest_input(), (backend.model.sep, backend.model.eos)
    if not all(inputs):
        raise InvalidArgumentError(f"Input {inputs.index([])} is empty, and this model adds no token of its own.")
    lengths = [len(tokens) for tokens in inputs if len(tokens) > limit]
    if lengths and not truncate:
        message = f"Requested tokens ({lengths[0]}) exceed batch size of {limit} ({setting})."
        raise ContextLengthError(message)._with(n_tokens=lengths[0])
    if lengths:
        warn_of_loss(
            "%d of %d inputs were cut to %d tokens (%s).", len(lengths), len(inputs), limit, setting, about=limit
        )
    return [[*ids[: limit - 1], ids[-1]] if len(ids) > limit and ids[-1] in closers else ids[:limit] for ids in inputs]


def _pair_layout(model: Model) -> list[list[int] | str]:
    """The model's own tokens, around the names of the two texts. Special tokens in those stay text."""
    if template := model.chat_templates.get("chat_template.rerank"):
        parts = re.split(r"\{(query|document)\}", template)
        return [part if i % 2 else model.tokenize(part.encode(), False, True) for i, part in enumerate(parts)]
    if model.ask(raw.llama_vocab_type, of_vocab=True) == raw.LLAMA_VOCAB_TYPE_WPM:
        return [[model.bos], "query", [model.sep], "document", [model.sep]]
    end = [model.eos if model.eos >= 0 else model.sep] if model.adds_eos else []
    separator = [model.sep] if model.adds_sep else []
    return [[model.bos] if model.adds_bos else [], "query", end + separator, "document", end]


def _leading_tokens(backend: Backend, tokenizer: Tokenizer, text: str, *, add_bos: bool) -> list[int]:
    """More tokens than one input may have, or all. A book is not read to its end."""
    enough = backend.longest_input()[0] + _TOKENS_NEAR_A_CUT
    length = _USUAL_TOKEN_LENGTH * enough
    while True:
        ending = text[max(length, len(text) - _CLOSING_TOKEN_LENGTH) :]
        tokens = tokenizer.tokenize(utf8(text[:length] + ending), add_bos, False)
        if len(tokens) >= enough or length >= len(text):
            return tokens
        length *= 4


def best_first(scores: Sequence[float], count: int | None) -> list[RerankResult]:
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    return [{"index": index, "relevance_score": scores[index]} for index in order[:count]]


def is_single(given: Any) -> bool:
    if isinstance(given, (list, tuple, np.ndarray)):
        return len(given) > 0 and isinstance(given[0], (int, np.integer))
    return isinstance(given, (str, bytes)) or not isinstance(given, Iterable)


def as_batch(given: Any) -> list[Any]:
    return [given] if is_single(given) else list(given)


def unit_length(vectors: Floats) -> Floats:
    norms = np.linalg.norm(vectors.astype(np.double), axis=-1, keepdims=True)
    scaled: Floats = (vectors / np.where(norms, norms, 1)).astype(np.single)
    return scaled


def _pair(layout: list[list[int] | str], query: list[int], document: list[int], room: int) -> list[int]:
    """The longer text gives way first."""
    query = query[: max(room // 2, room - len(document), 0)]
    texts = {"query": query, "document": document[: max(room - len(query), 0)]}
    return [token for part in layout for token in (texts[part] if isinstance(part, str) else part)]
