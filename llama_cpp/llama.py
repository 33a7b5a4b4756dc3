"""`Llama`, put together from the parts in `_api`, with the private members that existing programs reach for."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from . import _internals
from . import llama_cpp as raw
from ._api.batch import Batches
from ._api.embedding import Embeddings
from ._api.fork import ForkNames
from ._engine.callbacks import (
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
)
from ._engine.picker import callables
from ._engine.state import LlamaState
from ._native.context import Floats
from .llama_cache import BaseLlamaCache, LlamaCache, LlamaDiskCache, LlamaRAMCache
from .llama_grammar import LlamaGrammar
from .llama_speculative import LlamaDraftModel
from .llama_tokenizer import BaseLlamaTokenizer, LlamaTokenizer
from .llama_types import *  # noqa: F403  programs import the response types from here

__all__ = [
    "BaseLlamaCache",
    "BaseLlamaTokenizer",
    "Llama",
    "LlamaCache",
    "LlamaDiskCache",
    "LlamaDraftModel",
    "LlamaGrammar",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaTokenizer",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "StoppingCriteria",
    "StoppingCriteriaList",
]


class Llama(Batches, Embeddings, ForkNames):
    """A model and its context. Any number of threads may share one; `close()`, `with` or `del` frees it."""

    @cached_property
    def _model(self) -> _internals.LlamaModel:
        return _internals.LlamaModel._wrap(self._engine.model)

    @cached_property
    def _ctx(self) -> _internals.LlamaContext:
        return _internals.LlamaContext._wrap(self._engine.context, self._model)

    @cached_property
    def _batch(self) -> _internals.LlamaBatch:
        self._engine.check_open()
        return _internals.LlamaBatch(n_tokens=self.n_batch, embd=0, n_seq_max=self._engine.context.n_seq_max)

    @property
    def _is_recurrent(self) -> bool:
        return bool(self._engine.model.ask(raw.llama_model_is_recurrent))

    @property
    def _is_hybrid(self) -> bool:
        return bool(self._engine.model.ask(raw.llama_model_is_hybrid))

    @property
    def _sampler(self) -> Any:
        """The sampler that a program assigned, which `sample` then uses; or a new one like the last completion's."""
        if self._assigned_sampler is not None or self._last_sampling is None or self._engine.closed:
            return self._assigned_sampler
        return _internals.LlamaSampler._from_options(self._engine.model, self._last_sampling, None)

    @_sampler.setter
    def _sampler(self, sampler: Any) -> None:
        self._assigned_sampler, self._last_sampling = sampler, None

    def _init_sampler(
        self,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.80,
        repeat_penalty: float = 1.0,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_eta: float = 0.1,
        mirostat_tau: float = 5.0,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> _internals.LlamaSampler:
        sampling = self._sampling(locals())
        processors = LogitsProcessorList(callables("logits_processor", logits_processor))
        sequence = self._engine.sequence

        def process(logits: Floats) -> Floats:
            return processors(sequence.ids[: sequence.n].clip(0), logits)

        return _internals.LlamaSampler._from_options(self._engine.model, sampling, process if processors else None)
