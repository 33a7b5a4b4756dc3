"""The token-level surface of `Llama`: `eval`, `sample`, `generate`, and the state of sequence 0."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from .. import _internals
from .._call import Call
from .._core.backend import Generation
from .._core.local import LocalBackend
from .._core.options import sampler_seed
from .._core.prompts import token_ids
from .._engine.callbacks import LogitsProcessorList
from .._engine.picker import Picker, callables
from .._engine.prompt import Prompt
from .._engine.shifting import cells_to_drop
from .._errors import InvalidArgumentError, NoLogitsError
from .._native.context import Floats
from .._native.log import warn_of_loss
from .._native.params import whole_number
from .._native.sampler import SamplingOptions
from . import detour
from .host import Host, begin, drafter_of


def sampling_of(llama: Host, given: Mapping[str, Any]) -> SamplingOptions:
    return SamplingOptions(penalty_last_n=llama.last_n_tokens_size, seed=sampler_seed(llama._seed), **given)


def evaluate(llama: Host, tokens: Sequence[int], call: Call | None) -> None:
    backend, engine = llama._backend, llama._backend.engine
    if added := backend.model.checked_tokens(tokens):
        call, context = begin(llama, call), engine.context
        if context.params.embeddings and not llama._options["embedding"] and len(added) > context.longest_batch:
            warn_of_loss(
                "eval got more than %d tokens, and keeps the embeddings of its last batch only.", context.longest_batch
            )
        backend.evaluate(_after_shifting(backend, added), call)
    else:
        backend.take_back_draft()
        engine.exclusively(engine.runner.memory.rewind, engine.sequence, engine.sequence.n)


def _after_shifting(backend: LocalBackend, added: Sequence[int]) -> Sequence[int]:
    """With `n_keep`, make room in sequence 0. What is to be evaluated then begins with the old tokens that stay."""
    sequence, n_keep = backend.engine.sequence, backend.engine.runner.n_keep
    if n_keep is None or not 0 < (n_excess := sequence.n + len(added) - backend.capacity) <= sequence.n:
        return added
    gap = cells_to_drop(sequence.n, n_excess, n_keep, sequence.spans)
    tokens = [*sequence.ids[gap.stop : sequence.n].tolist(), *backend.model.checked_tokens(added)]
    edit_sequence(backend, sequence.set_length, gap.start)
    return tokens


def sample(llama: Host, context: _internals.LlamaContext, idx: int | None, processors: Any, **given: Any) -> int:
    sampling, engine = sampling_of(llama, given), llama._backend.engine
    engine.check_callable()
    if not (n_tokens := engine.sequence.n):
        raise NoLogitsError("There is nothing to sample from. Call eval() first.")
    cell = n_tokens - 1 if idx is None else whole_number("idx", idx, 0, n_tokens - 1)
    if cell != n_tokens - 1 and not engine.runner.logits_all:
        raise InvalidArgumentError("Only the last token's logits are kept. Pass logits_all=True to sample others.")
    logits = last_logits(llama._backend) if cell == n_tokens - 1 else engine.runner.scores[cell]
    if not isinstance(assigned := llama._latest_sampler, (SamplingOptions, type(None))):
        return int(assigned.sample(context, cell - n_tokens))
    with closing(Picker(engine.model, sampling, processors)) as picker:
        return picker.pick(engine.sequence.ids[: cell + 1], logits) or 0


def new_sampler(llama: Host, processors: Any, **given: Any) -> _internals.LlamaSampler:
    chain, sequence = LogitsProcessorList(callables("logits_processor", processors)), llama._backend.engine.sequence

    def process(logits: Floats) -> Floats:
        return chain(sequence.ids[: sequence.n].clip(0), logits)

    return _internals.LlamaSampler._from_options(
        llama._backend.model, sampling_of(llama, given), process if chain else None
    )


def generate(
    llama: Host, tokens: Sequence[int], reset: bool, processors: Any, criteria: Any, call: Call | None, **given: Any
) -> Generator[int, Sequence[int] | None, None]:
    """Called by a program's own `generate`, it goes on with the completion that this one serves."""
    backend, sequence, outer = llama._backend, llama._backend.engine.sequence, detour.current.get()
    if not reset and backend.engine.runner.n_keep is not None:
        tokens = _after_shifting(backend, token_ids(tokens))
    prompt = Prompt(token_ids(tokens if reset else [*sequence.ids[: sequence.n].tolist(), *tokens]))
    if reset and (handover := detour.handovers.get(id(tokens))):
        prompt = handover.prompt
    if outer and outer.generation and outer.backend is backend and not outer.report:
        generation = replace(outer.generation, sampling=replace(outer.generation.sampling, **given))
        prompt = generation.prompt if generation.prompt.ids == prompt.ids else prompt
    else:
        outer, generation = None, Generation(prompt, sampling_of(llama, given), draft_model=drafter_of(llama))
    if not reset:
        adopt_logits(backend)
    llama._latest_sampler = generation.sampling
    generation = replace(
        generation, prompt=prompt, continues=not reset, logits_processor=processors, stopping_criteria=criteria
    )
    report, generated = backend.start(generation, begin(llama, call))
    if outer:
        outer.report = report
    yield from generated


def edit_sequence(backend: LocalBackend, edit: Callable[[Any], None], value: object) -> None:
    """A paused stream that holds sequence 0 steps aside first, and resumes unharmed."""
    engine = backend.engine

    def apply() -> None:
        engine.runner.suspend(engine.sequence)
        edit(value)

    if engine.sequence in engine.scheduler.holders:
        backend.take_back_draft()
    engine.exclusively(apply)


def adopt_logits(backend: LocalBackend) -> None:
    engine = backend.engine
    if engine.sequence.filled_by_user and engine.n_parallel == 1:
        engine.exclusively(engine.runner.memory.adopt_logits, engine.sequence)


def last_logits(backend: LocalBackend) -> Floats:
    adopt_logits(backend)
    if backend.engine.sequence.ended_in_draft:
        backend.take_back_draft()
    while (logits := backend.engine.sequence.logits) is None:
        backend.evaluate((), detour.current_call() or Call())
    return logits
