"""The token-level surface of `Llama`: `eval`, `sample`, `generate`, and the state of sequence 0."""

from __future__ import annotations

import dataclasses
import operator
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np

from .._engine import snapshot
from .._engine.drafts import DraftCounts, Speculation
from .._engine.jump_forward import GrammarDrafter
from .._engine.logprobs import log_softmax
from .._engine.options import SAMPLING_OPTIONS, sampler_seed
from .._engine.picker import Picker
from .._engine.prompt import Prompt
from .._errors import ArgumentTypeError, CancelledError, InvalidArgumentError, NoLogitsError
from .._native.context import Floats, Ids
from .._native.params import whole_number
from .._native.sampler import SamplingOptions
from .base import LlamaBase
from .drafting import drafter_for
from .job import take_job

if TYPE_CHECKING:
    from .._engine.adapters import Adapters
    from .._engine.callbacks import LogitsProcessorList, StoppingCriteriaList
    from .._engine.state import LlamaState
    from ..llama_grammar import LlamaGrammar

# With several sequences, a completion keeps its place in the batch while its consumer is this many tokens behind.
_LOOKAHEAD = 32
_PORTION = 16


class Stateful(LlamaBase):
    _assigned_sampler: Any = None
    _last_sampling: SamplingOptions | None = None

    @property
    def n_tokens(self) -> int:
        """How many of `input_ids` have been evaluated. Lower it to rewind."""
        return self._engine.sequence.n

    @n_tokens.setter
    def n_tokens(self, count: int) -> None:
        self._edit_sequence(self._engine.sequence.set_length, whole_number("n_tokens", count, 0, self._n_ctx))

    @property
    def input_ids(self) -> Ids:
        return self._engine.sequence.ids

    @input_ids.setter
    def input_ids(self, ids: Ids) -> None:
        if ids is not None:  # programs assign None to drop the buffer
            self._edit_sequence(self._engine.sequence.set_ids, np.asarray(ids).reshape(-1)[: self._n_ctx])

    @property
    def scores(self) -> Floats:
        """With `logits_all`, row i holds the logits that follow token i."""
        return self._open_engine().runner.scores

    @scores.setter
    def scores(self, rows: Floats) -> None:
        if rows is not None and self._logits_all:
            self.scores[: len(rows)] = rows[: self._n_ctx]

    @property
    def _logits_all(self) -> bool:
        return self._engine.runner.logits_all

    @_logits_all.setter
    def _logits_all(self, wanted: bool) -> None:
        self._engine.exclusively(self._engine.runner.keep_all_logits, bool(wanted))

    @property
    def _requires_eval(self) -> bool:
        return self._engine.sequence.logits is None

    @_requires_eval.setter
    def _requires_eval(self, stale: bool) -> None:
        if stale:
            self._engine.sequence.logits = None
        else:
            self._adopt_logits()

    @property
    def _input_ids(self) -> Ids:
        return self.input_ids[: self.n_tokens]

    @property
    def _scores(self) -> Floats:
        return self.scores[: self.n_tokens]

    @property
    def eval_tokens(self) -> deque[int]:
        return deque(self._input_ids.tolist(), self._n_ctx)

    @property
    def eval_logits(self) -> deque[list[float]]:
        """The logits after each token or, without `logits_all`, after the last."""
        if self._logits_all:
            return deque(self._scores.tolist(), self._n_ctx)
        return deque([self._last_logits().tolist()] if self.n_tokens else [], 1)

    def reset(self) -> None:
        """Forget all that was evaluated."""
        self._engine.exclusively(self._engine.vacate)

    def eval(self, tokens: Sequence[int]) -> None:
        """Evaluate `tokens` after the first `n_tokens` of `input_ids`."""
        engine = self._engine
        if added := engine.model.checked_tokens(tokens):
            self._evaluate(added)
        else:
            self._take_back_draft()
            engine.exclusively(engine.runner.memory.rewind, engine.sequence, self.n_tokens)

    def sample(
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
        idx: int | None = None,
    ) -> int:
        """Pick a token to follow the last evaluated one or, with `logits_all`, the one at `idx`."""
        sampling = self._sampling(locals())
        self._engine.check_callable()
        if not self.n_tokens:
            raise NoLogitsError("There is nothing to sample from. Call eval() first.")
        last = self.n_tokens - 1
        cell = last if idx is None else whole_number("idx", idx, 0, last)
        if cell != last and not self._logits_all:
            raise InvalidArgumentError("Only the last token's logits are kept. Pass logits_all=True to sample others.")
        logits = self._last_logits() if cell == last else self.scores[cell]
        if self._assigned_sampler is not None:
            return int(self._assigned_sampler.sample(self._ctx, cell - self.n_tokens))  # type: ignore[attr-defined]
        with closing(Picker(self._engine.model, sampling, logits_processor)) as picker:
            return picker.pick(self.input_ids[: cell + 1], logits) or 0

    def generate(
        self,
        tokens: Sequence[int],
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        temp: float = 0.80,
        repeat_penalty: float = 1.0,
        reset: bool = True,
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        penalize_nl: bool = True,
        logits_processor: LogitsProcessorList | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        grammar: LlamaGrammar | None = None,
    ) -> Generator[int, Sequence[int] | None, None]:
        """Yield the tokens that follow `tokens` until the caller stops. Tokens passed to `send` join the text.

        With `reset=False` they follow what has been evaluated; otherwise they replace it.
        """
        job = take_job(self._engine)
        sampling = self._sampling(locals(), job.options.sampling if job else None, job.seed if job else None)
        engine, prompt = self._engine, self._as_prompt(tokens if reset else [*self._input_ids.tolist(), *tokens])
        if not reset:
            self._adopt_logits()
        if job and prompt == job.prompt:
            prompt = job.prompt
        scope, adapters = (job.scope, job.adapters) if job else (engine.begin_call(), engine.adapters.mix())
        request = engine.new_request(prompt, scope, adapters)
        request.on_sequence_zero = not reset
        request.keeps_adapters = not reset
        self._assigned_sampler, self._last_sampling = None, sampling

        def prepare() -> None:
            n_top = job.options.logprobs if job else None
            if job:
                job.prompt_has_owner = prompt is job.prompt
                request.report, request.ends_at = job.report, request.n + job.max_tokens
                if engine.n_parallel > 1:
                    job.gathers = job.can_wait
                    request.lookahead, request.portion = _LOOKAHEAD, _PORTION if job.gathers else 1
            request.picker = Picker(engine.model, sampling, logits_processor, stopping_criteria, n_top)
            self._draft_counts = counts = DraftCounts()
            request.speculation = speculation = Speculation(request.ids[: request.n], counts)
            # Not for a program's own loop, which may read the context between tokens and expect no draft in it.
            if job and sampling.grammar and self._jumps_forward:
                speculation.add(GrammarDrafter(engine.model, request.picker.sampler))
            if drafter := drafter_for(engine, self._draft_source(), self._spec_config, scope):
                speculation.add(drafter)

        yield from engine.run(request, prepare)

    def save_state(self) -> LlamaState:
        self._take_back_draft()
        return self._engine.exclusively(snapshot.save, self._engine, self._seed)

    def load_state(self, state: LlamaState) -> None:
        if not getattr(state, "fingerprint", None):  # llama.cpp may refuse it, and then the old one is put back
            self._take_back_draft()
        self._engine.exclusively(snapshot.load, self._engine, state)
        self.set_seed(state.seed)

    @staticmethod
    def logits_to_logprobs(logits: Floats | list[Any], axis: int = -1) -> Floats:
        return log_softmax(logits, axis)

    @staticmethod
    def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
        return next((i for i, pair in enumerate(zip(a, b, strict=False)) if pair[0] != pair[1]), min(len(a), len(b)))

    def _sampling(
        self, arguments: Mapping[str, Any], base: SamplingOptions | None = None, seed: int | None = None
    ) -> SamplingOptions:
        """The options among the arguments of `sample`, `generate` or `_init_sampler`."""
        given = {name: value for name, value in arguments.items() if name in SAMPLING_OPTIONS}
        given |= {"temperature": arguments["temp"], "seed": sampler_seed(self._seed if seed is None else seed)}
        return dataclasses.replace(base or SamplingOptions(penalty_last_n=self.last_n_tokens_size), **given)

    def _edit_sequence(self, edit: Callable[[Any], None], value: object) -> None:
        """A paused stream that holds sequence 0 steps aside first, and resumes unharmed."""

        def apply() -> None:
            self._engine.runner.suspend(self._engine.sequence)
            edit(value)

        if self._engine.sequence.request:
            self._take_back_draft()
        self._engine.exclusively(apply)

    def _take_back_draft(self) -> None:
        """Make the context end with the last of `n_tokens`, by evaluating that again, or all since a checkpoint."""
        runner, sequence = self._engine.runner, self._engine.sequence
        at_risk = sequence.holds_draft and runner.memory.may_lose_cells
        adapters = runner.adapters
        can_repeat = adapters and adapters.tag == sequence.adapters and (self.n_parallel == 1 or not sequence.request)
        if (at_risk or sequence.ended_in_draft) and can_repeat and sequence.n:
            self._evaluate((), for_logits=True, adapters=adapters)

    def _as_prompt(self, tokens: Iterable[int]) -> Prompt:
        if isinstance(tokens, Prompt):
            return tokens
        try:
            if isinstance(tokens, (str, bytes)):
                raise TypeError(f"{type(tokens).__name__} is text")
            return Prompt(map(operator.index, tokens))
        except TypeError as error:
            raise ArgumentTypeError(f"Tokens must be a sequence of integers: {error}.") from None

    def _evaluate(self, added: Sequence[int], *, for_logits: bool = False, adapters: Adapters | None = None) -> None:
        engine = self._engine
        scope = engine.begin_call()
        ids = np.concatenate((self._input_ids, np.array(added, np.intc)))
        request = engine.request_for_ids(
            ids, [span for span in engine.sequence.spans if span.end <= self.n_tokens], scope
        )
        request.on_sequence_zero = request.keeps_adapters = True
        request.adapters = adapters or request.adapters
        request.wants_embeddings = engine.context.params.embeddings and not for_logits
        for _ in engine.run(request):
            pass
        if request.report.finish == "abort":
            raise CancelledError("The evaluation was aborted. n_tokens says how far it got.")

    def _adopt_logits(self) -> None:
        engine = self._engine
        if engine.sequence.filled_by_user and engine.n_parallel == 1:
            engine.exclusively(engine.runner.memory.adopt_logits, engine.sequence)

    def _last_logits(self) -> Floats:
        self._adopt_logits()
        if self._engine.sequence.ended_in_draft:
            self._take_back_draft()
        while (logits := self._engine.sequence.logits) is None:
            self._evaluate((), for_logits=True)
        return logits
