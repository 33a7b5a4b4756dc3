"""`LlamaSampler`: a chain of llama.cpp's own samplers, which a program puts together."""

import ctypes
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import starmap
from typing import Any

from typing_extensions import Self

from .. import llama_cpp as raw
from .._errors import EngineError, GrammarError, NoLogitsError
from .._native.context import Floats
from .._native.grammar import Grammar, as_grammar
from .._native.handle import Handle
from .._native.model import Model
from .._native.sampler import Sampler, SamplingOptions
from .context import LlamaContext
from .model import LlamaModel
from .owner import Owner
from .stages import EngineStage, LlamaTokenDataArray, Stage


def _typed(address: int) -> Any:
    return ctypes.cast(address, raw.llama_sampler_p_ctypes)


def _own(chain: Any, parent: Handle | None) -> Handle:
    address = ctypes.addressof(chain.contents)
    return Handle("sampler", address, lambda pointer: raw.llama_sampler_free(_typed(pointer)), parent)


def _c_strings(texts: Sequence[str]) -> tuple[Any, int]:
    return (ctypes.c_char_p * len(texts))(*[text.encode() for text in texts]), len(texts)


class LlamaSampler(Owner):
    def __init__(self) -> None:
        self._start(raw.llama_sampler_chain_init(raw.llama_sampler_chain_default_params()))

    def _start(self, chain: Any, parent: Handle | None = None) -> None:
        self._handle = _own(chain, parent)
        self._stages: list[Stage] = []
        self._models: list[Model] = []  # Members borrow their vocabularies.

    @classmethod
    def _from_options(
        cls, model: Model, options: SamplingOptions, process: Callable[[Floats], Floats] | None = None
    ) -> Self:
        stage, sampler = EngineStage(model, options, process), cls.__new__(cls)
        with model.handle.lock:
            sampler._start(raw.llama_sampler_chain_init(raw.llama_sampler_chain_default_params()), model.handle)
        sampler._add_stage(stage)
        return sampler

    @property
    def sampler(self) -> Any:
        return None if self._handle.closed else _typed(self._handle.pointer)

    def close(self) -> None:
        super().close()
        while self._stages:
            self._stages.pop().close()
        self._models.clear()

    def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        with ExitStack() as locks:
            for handle in (*(model.handle for model in self._models), self._handle):
                locks.enter_context(handle.lock)
                handle.check_open()
            result = function(_typed(self._handle.pointer), *arguments)
        for stage in self._stages:
            if stage.failures:
                raise stage.failures.pop()
        return result

    def _add(self, make: Callable[..., Any], *arguments: object) -> None:
        def add(chain: Any) -> None:
            if not (member := make(*arguments)):
                raise EngineError(f"{make.__name__} refused its arguments. The log says why.")
            raw.llama_sampler_chain_add(chain, member)

        self._run(add)

    def _add_for(self, model: LlamaModel, make: Callable[..., Any], *arguments: object) -> None:
        with model._handle.lock:
            self._add(make, model._native.vocab, *arguments)
            self._models.append(model._native)

    def _add_stage(self, stage: Stage) -> None:
        self._stages.append(stage)
        self._add(stage.make_native)

    def add_greedy(self) -> None:
        self._add(raw.llama_sampler_init_greedy)

    def add_dist(self, seed: int) -> None:
        self._add(raw.llama_sampler_init_dist, seed)

    def add_softmax(self) -> None:
        warnings.warn("add_softmax is deprecated and does nothing: add_dist takes logits", DeprecationWarning, 2)

    def add_top_k(self, k: int) -> None:
        self._add(raw.llama_sampler_init_top_k, k)

    def add_top_p(self, p: float, min_keep: int = 1) -> None:
        self._add(raw.llama_sampler_init_top_p, p, min_keep)

    def add_min_p(self, p: float, min_keep: int = 1) -> None:
        self._add(raw.llama_sampler_init_min_p, p, min_keep)

    def add_typical(self, p: float, min_keep: int = 1) -> None:
        self._add(raw.llama_sampler_init_typical, p, min_keep)

    def add_temp(self, temp: float) -> None:
        self._add(raw.llama_sampler_init_temp, temp)

    def add_temp_ext(self, t: float, delta: float, exponent: float) -> None:
        self._add(raw.llama_sampler_init_temp_ext, t, delta, exponent)

    def add_xtc(self, p: float, t: float, min_keep: int, seed: int) -> None:
        self._add(raw.llama_sampler_init_xtc, p, t, min_keep, seed)

    def add_top_n_sigma(self, n: float) -> None:
        self._add(raw.llama_sampler_init_top_n_sigma, n)

    def add_mirostat(self, n_vocab: int, seed: int, tau: float, eta: float, m: int) -> None:
        self._add(raw.llama_sampler_init_mirostat, n_vocab, seed, tau, eta, m)

    def add_mirostat_v2(self, seed: int, tau: float, eta: float) -> None:
        self._add(raw.llama_sampler_init_mirostat_v2, seed, tau, eta)

    def add_penalties(
        self, n_vocab: int, penalty_last_n: int, penalty_repeat: float, penalty_freq: float, penalty_present: float
    ) -> None:
        penalties = (penalty_repeat, penalty_freq, penalty_present)
        self._add(raw.llama_sampler_init_penalties, n_vocab, penalty_last_n, *penalties)

    def add_logit_bias(self, n_vocab: int, logit_bias: Mapping[int, float]) -> None:
        biases = (raw.llama_logit_bias * len(logit_bias))(*starmap(raw.llama_logit_bias, logit_bias.items()))
        self._add(raw.llama_sampler_init_logit_bias, n_vocab, len(biases), biases)

    def add_dry(
        self,
        model: LlamaModel,
        dry_multiplier: float,
        dry_base: float,
        dry_allowed_length: int,
        dry_penalty_last_n: int,
        seq_breakers: Sequence[str],
    ) -> None:
        settings = (dry_multiplier, dry_base, dry_allowed_length, dry_penalty_last_n)
        self._add_for(model, raw.llama_sampler_init_dry, *settings, *_c_strings(seq_breakers))

    def add_infill(self, model: LlamaModel) -> None:
        self._add_for(model, raw.llama_sampler_init_infill)

    def add_grammar(self, model: LlamaModel, grammar: Any) -> None:
        self._add_for(model, raw.llama_sampler_init_grammar, *_checked_grammar(model, as_grammar(grammar)))

    def add_grammar_lazy_patterns(
        self, model: LlamaModel, grammar: Any, trigger_patterns: Sequence[str], trigger_tokens: Sequence[int]
    ) -> None:
        tokens = (raw.llama_token * len(trigger_tokens))(*trigger_tokens)
        arguments = (*_checked_grammar(model, as_grammar(grammar)), *_c_strings(trigger_patterns), tokens, len(tokens))
        self._add_for(model, raw.llama_sampler_init_grammar_lazy_patterns, *arguments)

    def add_custom(self, apply_func: Callable[[Any], object]) -> None:
        """`apply_func` gets a pointer to the `llama_token_data_array`. What it raises comes out of `sample`."""
        self._add_stage(Stage(apply_func))

    def get_seed(self) -> int:
        seeds = (stage.seed for stage in self._stages if isinstance(stage, EngineStage))
        return next(seeds, int(self._run(raw.llama_sampler_get_seed)))

    def sample(self, ctx: LlamaContext, idx: int = -1) -> int:
        """Pick a token from row `idx` of the last batch, and accept it."""
        try:
            logits = ctx._native.logits(idx, 1)[0]
        except EngineError:
            ctx._handle.check_open()
            raise NoLogitsError(f"The last batch left no logits at index {idx}. Decode a batch first.") from None
        tokens = LlamaTokenDataArray(n_vocab=len(logits))
        tokens.copy_logits(logits)
        candidates = tokens.candidates
        self._run(raw.llama_sampler_apply, candidates)
        if not 0 <= candidates.selected < candidates.size:
            raise EngineError("The sampler selected no token. End it with add_greedy, add_dist or add_mirostat.")
        token: int = candidates.data[candidates.selected].id
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        for model in self._models:
            model.checked_tokens([token])
        self._run(_accept, token)

    def reset(self) -> None:
        self._run(raw.llama_sampler_reset)

    def clone(self) -> Self:
        if self._stages:
            raise NotImplementedError("A sampler with custom members, or from Llama._init_sampler, cannot be cloned.")
        twin = type(self).__new__(type(self))
        twin._start(self._run(raw.llama_sampler_clone))
        twin._models += self._models
        return twin


def _checked_grammar(model: LlamaModel, grammar: Grammar | None) -> tuple[bytes, bytes]:
    if grammar is None:
        raise GrammarError("The grammar is None. Pass a LlamaGrammar.")
    # Our parser says where a grammar is broken, and refuses those that would exhaust llama.cpp's stack.
    Sampler(model._native, SamplingOptions(grammar=grammar)).close()
    return grammar.source(), grammar.root.encode()


def _accept(chain: Any, token: int) -> None:
    for index in range(raw.llama_sampler_chain_n(chain)):
        member = raw.llama_sampler_chain_get(chain, index)
        if raw.llama_sampler_name(member) == b"grammar":
            # Accepting a token that the grammar rules out would end the process.
            candidate = raw.llama_token_data(token)
            raw.llama_sampler_apply(member, raw.llama_token_data_array(ctypes.pointer(candidate), 1, -1))
            if math.isinf(candidate.logit):
                raise GrammarError(f"The grammar does not allow token {token} here. sample() accepts by itself.")
    raw.llama_sampler_accept(chain, token)
