"""From texts to the inputs of an embedding or reranking model."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import llama_cpp as raw
from .._call import Call
from .._chat.messages import utf8
from .._errors import ArgumentTypeError, ContextLengthError, InvalidArgumentError
from .._native.chat import control_pattern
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
_PLACEHOLDER = re.compile(r"\{(query|document)\}")
# Of a classifier's several scores, the one with such a label says how relevant a document is. Otherwise the first does.
_RELEVANT_LABELS = (b"yes", b"true", b"relevant", b"positive", b"label_1")


class _Text(NamedTuple):
    """One half of a pair, of which the first `n_kept` tokens fit."""

    text: str
    tokens: list[int]
    n_kept: int = 0

    def kept(self, tokenizer: Tokenizer) -> str:
        if self.n_kept == len(self.tokens):
            return self.text
        return self.text[: len(tokenizer.detokenize(self.tokens[: self.n_kept]).decode(errors="ignore"))]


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
    model, (limit, setting) = backend.model, backend.longest_input()
    template = model.chat_templates.get("chat_template.rerank")
    join = partial(_in_template, model, tokenizer, template) if template else partial(_with_separators, model)
    first, *others = (
        _Text(text or "", _leading_tokens(backend, tokenizer, text or "", add_bos=False)) for text in texts
    )
    results = [_fitted_pair(join, first, other, limit) for other in others]
    if n_cut := sum(was_cut for _, was_cut in results):
        warn_of_loss("%d of %d pairs were cut to %d tokens (%s).", n_cut, len(results), limit, setting, about=limit)
    pairs = _fitted(backend, [model.checked_tokens(pair).tolist() for pair, _ in results], False)
    column = next((i for i, label in enumerate(model.score_labels) if label.lower() in _RELEVANT_LABELS), 0)
    return [float(scores[column]) for scores in backend.embed(pairs, call)], sum(map(len, pairs))


def _fitted(backend: Backend, inputs: list[list[int]], truncate: bool) -> list[list[int]]:
    """Cut over-long inputs, keeping the separator that closes them."""
    (limit, setting), closers = backend.longest_input(), (backend.model.sep, backend.model.eos)
    if not all(inputs):
        raise InvalidArgumentError(f"Input {inputs.index([])} is empty, and this model adds no token of its own.")
    lengths = [len(tokens) for tokens in inputs if len(tokens) > limit]
    if lengths and not truncate:
        message = f"Requested tokens ({lengths[0]}) exceed batch size of {limit} ({setting})."
        raise ContextLengthError(message)._with(n_tokens=lengths[0], n_ctx=limit)
    if lengths:
        warn_of_loss(
            "%d of %d inputs were cut to %d tokens (%s).", len(lengths), len(inputs), limit, setting, about=limit
        )
    return [[*ids[: limit - 1], ids[-1]] if len(ids) > limit and ids[-1] in closers else ids[:limit] for ids in inputs]


def _fitted_pair(
    join: Callable[[_Text, _Text], list[int]], query: _Text, document: _Text, limit: int
) -> tuple[list[int], bool]:
    """The pair's tokens, and whether it was cut. The longer text gives way first."""
    total = len(query.tokens) + len(document.tokens)
    room = min(total, limit)
    while True:
        n_query = min(len(query.tokens), max(room // 2, room - len(document.tokens)))
        pair = join(query._replace(n_kept=n_query), document._replace(n_kept=room - n_query))
        if len(pair) <= limit or not room:
            return pair, room < total
        room = max(room - (len(pair) - limit), 0)


def _with_separators(model: Model, query: _Text, document: _Text) -> list[int]:
    first, second = query.tokens[: query.n_kept], document.tokens[: document.n_kept]
    kind = model.ask(raw.llama_vocab_type, of_vocab=True)
    if kind == raw.LLAMA_VOCAB_TYPE_WPM:
        return [model.bos, *first, model.sep, *second, model.sep]
    # XLM-R has two separators between the texts, which older files do not record.
    is_old_xlmr = kind == raw.LLAMA_VOCAB_TYPE_UGM and "tokenizer.ggml.add_sep_token" not in model.metadata
    end = [model.eos if model.eos >= 0 else model.sep] if model.adds_eos else []
    separator = [model.sep] if model.adds_sep else end if is_old_xlmr else []
    return [model.bos] * model.adds_bos + first + end + separator + second + end


def _in_template(model: Model, tokenizer: Tokenizer, template: str, query: _Text, document: _Text) -> list[int]:
    """The tokens of the filled template as one text. Special tokens in the query and the document stay text."""
    texts, control = {"query": query.kept(tokenizer), "document": document.kept(tokenizer)}, control_pattern(model)
    # Every second piece is one of the template's special tokens, at which a tokenizer cuts anyway.
    pieces = [_PLACEHOLDER.sub(lambda match: texts[match[1]], piece) for piece in control.split(template)]
    if not any(map(control.search, pieces[::2])):
        return tokenizer.tokenize(utf8("".join(pieces)), False, True)
    return [
        token for i, piece in enumerate(pieces) if piece for token in tokenizer.tokenize(utf8(piece), False, i % 2 == 1)
    ]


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
