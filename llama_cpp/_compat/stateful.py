"""The token-level surface of `Llama`: `eval`, `sample`, `generate`, and the state of sequence 0."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from .. import _internals
from .._call import Call
from .._core.backend import Backend, Generation
from .._core.options import sampler_seed
from .._core.prompts import token_ids
from .._engine.callbacks import LogitsProcessorList
from .._engine.picker import Picker, callables
from .._engine.prompt import Prompt
from .._native.context import Floats
from .._native.sampler import SamplingOptions
from . import detour
from .host import Host, begin, drafter_of


def sampling_of(llama: Host, given: Mapping[str, Any]) -> SamplingOptions:
    return SamplingOptions(penalty_last_n=llama.last_n_tokens_size, seed=sampler_seed(llama._seed), **given)


def evaluate(llama: Host, tokens: Sequence[int], call: Call | None) -> None:
    if added := llama._backend.model.checked_tokens(tokens):
        llama._backend.history.extend(added, begin(llama, call))
    else:
        llama._backend.history.trim()


def sample(llama: Host, idx: int | None, processors: Any, **given: Any) -> int:
    sampling, backend = sampling_of(llama, given), llama._backend
    ids, logits, place = backend.history.to_sample_from(idx, detour.current_call() or Call())
    if not isinstance(assigned := llama._latest_sampler, (SamplingOptions, type(None))):
        return int(assigned.sample(llama._ctx, place))
    with closing(Picker(backend.model, sampling, processors)) as picker:
        return picker.pick(ids, logits) or 0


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
    backend, outer = llama._backend, detour.current.get()
    prompt = Prompt(token_ids(tokens) if reset else backend.history.continued_by(token_ids(tokens)))
    if reset and (handover := detour.handovers.get(id(tokens))):
        prompt = handover.prompt
    if outer and outer.generation and outer.backend is backend and not outer.report:
        generation = replace(outer.generation, sampling=replace(outer.generation.sampling, **given))
        prompt = generation.prompt if generation.prompt.ids == prompt.ids else prompt
    else:
        outer, generation = None, Generation(prompt, sampling_of(llama, given), draft_model=drafter_of(llama))
    llama._latest_sampler = generation.sampling
    generation = replace(
        generation, prompt=prompt, continues=not reset, logits_processor=processors, stopping_criteria=criteria
    )
    report, generated = backend.start(generation, begin(llama, call))
    if outer:
        outer.report = report
    yield from generated


def last_logits(backend: Backend) -> Floats:
    return backend.history.last_logits(detour.current_call() or Call())
