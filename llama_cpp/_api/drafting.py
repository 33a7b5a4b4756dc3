"""Turns whatever `draft_model` is into the one function that the engine calls."""

import functools
import itertools
from contextlib import closing
from typing import Any

from .._engine.drafts import Drafter
from .._engine.engine import Engine
from .._engine.picker import Picker
from .._engine.scope import Scope
from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native.context import Ids
from .._native.sampler import SamplingOptions
from ..llama_speculative import LlamaPromptLookupDecoding

_GREEDY = SamplingOptions(temperature=0)
_LONGEST_MODEL_DRAFT = 8
_VOCABULARY_SAMPLES = 512


def drafter_for(engine: Engine, draft_model: Any, scope: Scope) -> Drafter | None:
    # Taking back a wrong draft would cost a recurrent model a checkpoint a step, which is more than drafts save.
    if draft_model is None or engine.model.is_recurrent:
        return None
    if type(draft_model) is LlamaPromptLookupDecoding:
        return Drafter(engine.model, draft_model._propose)
    if isinstance(draft_model, Engine):
        return Drafter(engine.model, functools.partial(_continue_greedily, draft_model, engine.model.n_vocab, scope))
    if not callable(draft_model):
        raise ArgumentTypeError("draft_model must be a LlamaDraftModel, a Llama, or the path of a small GGUF.")
    return Drafter(engine.model, lambda ids, _limit: draft_model(ids))


def check_draft_model(target: Engine, draft: Engine) -> None:
    """Vocabularies of one family differ only in their padding at the end."""
    draft.check_generates()
    sizes = target.model.n_vocab, draft.model.n_vocab
    samples = range(0, min(sizes), max(min(sizes) // _VOCABULARY_SAMPLES, 1))
    alike = sum(target.model.token_text(token) == draft.model.token_text(token) for token in samples)
    if max(sizes) > 1.01 * min(sizes) or alike < 0.98 * len(samples):
        raise InvalidArgumentError("The draft model has another vocabulary. Choose a small model of the same family.")


def _continue_greedily(engine: Engine, n_vocab: int, scope: Scope, ids: Ids, limit: int) -> list[int]:
    limit = min(limit, _LONGEST_MODEL_DRAFT, engine.runner.capacity - len(ids))
    if limit < 1 or ids.max() >= engine.model.n_vocab:
        return []
    request = engine.request_for_ids(ids, [], scope)

    def prepare() -> None:
        request.picker = Picker(engine.model, _GREEDY)

    with closing(engine.run(request, prepare)) as tokens:
        return list(itertools.takewhile(lambda token: token < n_vocab, itertools.islice(tokens, limit)))
