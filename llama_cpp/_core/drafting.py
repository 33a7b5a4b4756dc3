"""From a constructor's `draft_model` and `speculative` to what they load, and to the drafters of a request."""

import dataclasses
import math
import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from .._call import Call
from .._engine.drafters import FunctionDrafter, HeadDrafter, NgramDrafter, PromptLookup
from .._engine.drafts import NO_TOKENS, Draft, Drafter
from .._engine.engine import Engine
from .._engine.picker import Picker
from .._engine.request import Policy
from .._engine.sequence import Sequence
from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native.context import Ids
from .._native.heads import Heads, HeadSettings
from .._native.model import Model
from .._native.ngrams import Ngrams, NgramSettings
from .._native.sampler import SamplingOptions
from ..llama_speculative import LlamaPromptLookupDecoding, SpecConfig, SpeculativeType

_GREEDY = SamplingOptions(temperature=0)
_VOCABULARY_SAMPLES = 512
# A draft model is loaded like the main one, but for what describes that model alone.
_DRAFT_OPTIONS: dict[str, Any] = dict.fromkeys(("kv_overrides", "mmproj_path", "progress_callback", "embedding"))
_DRAFT_OPTIONS |= {"load_mtp": False, "n_rs_seq": 0}
_OWN_ROPE = dict.fromkeys(("rope_freq_base", "rope_freq_scale"), 0)
_DRAFT_KEYWORDS = (
    *("use_mmap", "use_mlock", "split_mode", "main_gpu", "tensor_split", "rpc_servers", "kv_overrides"),
    *("flash_attn", "offload_kqv", "op_offload", "rope_freq_base", "rope_freq_scale"),
)
# The draft model's cost is taken from its size, up to this: whoever names one wants it to be used.
_HIGHEST_TOKEN_COST = 0.15


def take_config(options: dict[str, Any], draft_model: object) -> SpecConfig | None:
    """A checked copy of `speculative`, if that turns a drafter on. Adds to `options` what it needs of the model."""
    config = options["speculative"]
    if config is None:
        return None
    if not isinstance(config, SpecConfig):
        raise ArgumentTypeError(f"speculative must be a SpecConfig, not {type(config).__name__}.")
    config.validate()
    if not config.enabled():
        return None
    if draft_model is not None:
        raise InvalidArgumentError("Pass either draft_model or speculative, not both.")
    if unknown := [name for name in config.draft_model_kwargs if name not in _DRAFT_KEYWORDS]:
        raise InvalidArgumentError(f"draft_model_kwargs cannot set {unknown}. It takes: {', '.join(_DRAFT_KEYWORDS)}.")
    kind = config._kind()
    if options["embedding"] and (kind.is_mtp() or kind.is_eagle3()):
        raise InvalidArgumentError(f"The spec_type {kind.to_str()} cannot be used with embedding=True.")
    if kind.is_mtp() and config.draft_model_path is None:
        options["load_mtp"] = True
    if kind.is_draft():
        options["n_rs_seq"] = options["n_rs_seq"] or config.draft_n_max
    return dataclasses.replace(config, spec_type=kind, draft_model_kwargs=dict(config.draft_model_kwargs))


def draft_options(
    options: Mapping[str, Any], config: SpecConfig | None, draft_model: object, n_ctx: int
) -> dict[str, Any]:
    """The keywords that the draft model or the heads are loaded with."""
    result = {**options, **_DRAFT_OPTIONS, "n_ctx": n_ctx}
    if config is None:
        return result | _OWN_ROPE | {"model_path": draft_model}
    result |= {"load_mtp": True} if config.spec_type is SpeculativeType.DRAFT_MTP else _OWN_ROPE
    for name in ("model_path", "n_threads", "n_threads_batch", "type_k", "type_v"):
        if (value := getattr(config, f"draft_{name}")) is not None:
            result[name] = value
    layers = config.draft_n_gpu_layers
    result["n_gpu_layers"] = ("all" if options["n_gpu_layers"] else 0) if layers == "auto" else layers
    return result | {"cpu_moe": config.draft_cpu_moe, "n_cpu_moe": config.draft_n_cpu_moe} | config.draft_model_kwargs


def offloaded_bytes(config: SpecConfig | None, draft_model: object) -> int:
    """The size of the draft model's file, if the constructor is going to put it on a device."""
    path = draft_model if config is None else config.draft_n_gpu_layers and config.draft_model_path
    return os.path.getsize(path) if isinstance(path, (str, os.PathLike)) and os.path.isfile(path) else 0


def attach_heads(engine: Engine, options: Mapping[str, Any], config: SpecConfig) -> None:
    engine.check_generates()
    if config.draft_n_max >= engine.context.n_batch:
        raise InvalidArgumentError(f"draft_n_max must be below n_batch, {engine.context.n_batch}.")
    is_eagle, sampling = config.spec_type is SpeculativeType.DRAFT_EAGLE3, bool(config.draft_backend_sampling)
    settings = HeadSettings(int(config.draft_n_max), int(config.draft_n_min), config.draft_p_min, is_eagle, sampling)
    engine.runner.memory.heads = heads = Heads(engine.context, options, settings)
    _check_vocabulary(engine.model, heads.model)


def check_draft_model(target: Engine, draft: Engine) -> None:
    draft.check_generates()
    _check_vocabulary(target.model, draft.model)


def _check_vocabulary(target: Model, draft: Model) -> None:
    """Vocabularies of one family differ only in their padding at the end."""
    sizes = target.n_vocab, draft.n_vocab
    samples = range(0, min(sizes), max(min(sizes) // _VOCABULARY_SAMPLES, 1))
    alike = sum(target.token_text(token) == draft.token_text(token) for token in samples)
    if max(sizes) > 1.01 * min(sizes) or alike < 0.98 * len(samples):
        raise InvalidArgumentError("The draft model has another vocabulary. Choose a small model of the same family.")


def drafter_for(engine: Engine, source: Any, config: SpecConfig | None, call: Call) -> Drafter | None:
    """`source` is the `draft_model`, or the engine of whichever draft model is loaded."""
    if isinstance(source, Engine):
        return _ModelDrafter(engine.model, source, config, call)
    if type(source) is LlamaPromptLookupDecoding:
        return PromptLookup(source.max_ngram_size, source.num_pred_tokens)
    if callable(source):
        return FunctionDrafter(engine.model, source)
    if source is not None:
        raise ArgumentTypeError("draft_model must be a LlamaDraftModel, a Llama, or the path of a small GGUF.")
    if heads := engine.runner.memory.heads:
        return HeadDrafter(heads)
    if config is None:
        return None
    settings = NgramSettings(*(int(getattr(config, f"ngram_{name}")) for name, *_ in NgramSettings._fields_))
    return NgramDrafter(Ngrams(engine.model, config._kind().to_str(), settings), config.max_draft_tokens())


class _ModelDrafter(Drafter):
    """A smaller model, whose own engine continues the text greedily."""

    def __init__(self, target: Model, engine: Engine, config: SpecConfig | None, call: Call) -> None:
        self._n_vocab, self._engine, self._call = target.n_vocab, engine, call
        self.token_cost = min(engine.model.size / target.size, _HIGHEST_TOKEN_COST)
        self.longest, self._shortest = (int(config.draft_n_max), int(config.draft_n_min)) if config else (8, 0)
        self._least_logprob = math.log(config.draft_p_min) if config and config.draft_p_min else None

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        engine, least = self._engine, self._least_logprob
        limit = min(max(limit, self._shortest), engine.runner.capacity - len(ids))
        if limit < 1 or ids.max() >= engine.model.n_vocab:
            return Draft(NO_TOKENS)
        request = engine.request_for_ids(
            np.maximum(ids, 0), [], self._call, engine.adapters.mix(), Policy(keeps_team=True)
        )

        def prepare() -> None:
            request.picker = Picker(engine.model, _GREEDY, n_top_logprobs=None if least is None else 0)

        drafted: list[int] = []
        with closing(engine.run(request, prepare)) as tokens:
            for token in tokens:
                if token >= self._n_vocab or (least is not None and request.report.scores.popleft().logprob < least):
                    break
                drafted.append(token)
                if len(drafted) == limit:
                    break
        return Draft(np.array(drafted, np.intc) if len(drafted) >= self._shortest else NO_TOKENS)
