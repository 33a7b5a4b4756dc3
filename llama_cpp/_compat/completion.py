"""A text completion on a `Llama`: its chain of seeds, its cache, and the methods that a program may have replaced."""

import time
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from .._call import Call
from .._core.backend import Generates, Generation, Step
from .._core.completion import complete
from .._core.events import Events, Text
from .._core.options import CompletionOptions, checked_seed, following_seed, is_random, sampler_seed
from .._core.prompts import completion_prompt
from .._engine.logprobs import TokenScore, score
from .._engine.picker import with_bias
from .._engine.prompt import Prompt
from .._engine.request import Effort
from .._engine.sequence import common_prefix
from .._errors import CancelledError, StateError
from .._native.log import logger
from .._wire import openai
from .detour import Detour, Handover, call_method, handovers, is_replaced
from .host import Host, drafter_of, tokenizer_of
from .keywords import wants_usage
from .stateful import last_logits

_PASSED_TO_GENERATE = (
    *("top_k", "top_p", "min_p", "typical_p", "repeat_penalty", "frequency_penalty", "presence_penalty"),
    *("mirostat_mode", "mirostat_tau", "mirostat_eta"),
)


def answer(llama: Host, keywords: Mapping[str, Any], call: Call) -> Any:
    """One choice of `create_completion`: the response, or its chunks."""
    if handover := handovers.get(id(keywords["prompt"])):
        events = _noting_tokens(
            completion_events(llama, handover.prompt, keywords, call, handover.visible_tokens), handover
        )
    else:
        events = completion_events(llama, keywords["prompt"], keywords, call)
    return (
        openai.completion_chunks(events, wants_usage(keywords))
        if keywords["stream"]
        else openai.completion_response(events)
    )


def completion_events(
    llama: Host, given: Any, keywords: Mapping[str, Any], call: Call, visible_tokens: frozenset[int] = frozenset()
) -> Events:
    """If `given` is a `Prompt`, this closes it."""
    backend, tokenizer = llama._backend, tokenizer_of(llama)
    with closing(given if isinstance(given, Prompt) else Prompt([])):
        backend.check_can("generate")
        options = CompletionOptions.of(
            keywords,
            penalty_last_n=llama.last_n_tokens_size,
            model=llama.model_path,
            draft_model=drafter_of(llama),
            spm_infill=llama.spm_infill,
            visible_tokens=visible_tokens,
            scores_every_token=bool(keywords.get("_scores_every_token")),
        )
        prompt = completion_prompt(backend, tokenizer, given, options)
        cache = llama.cache if backend.n_parallel == 1 else None
        if cache is not None and not backend.is_default_lora(options.lora):
            cache = None
        if cache is not None:
            _load_cached_prefix(llama, cache, prompt.ids)
        seed = following_seed(llama._seed) if keywords.get("seed") is None else checked_seed(keywords["seed"])
        llama.set_seed(seed)
        sampling = replace(options.sampling, seed=sampler_seed(seed))

        def on_finish(generated: list[int]) -> None:
            with suppress(CancelledError):  # both may evaluate a few tokens again, and the text is complete
                backend.history.tidy_up()
                if cache is not None:
                    cache[[*prompt.ids, *generated]] = llama.save_state()

        source: Generates = backend
        if is_replaced(llama, "generate"):
            source = _ThroughGenerate(llama, keywords)
        else:
            llama._latest_sampler = sampling
        yield from complete(source, tokenizer, prompt, replace(options, sampling=sampling), call, on_finish)


def through_create_completion(
    llama: Host, prompt: Prompt, keywords: Mapping[str, Any], call: Call, visible_tokens: frozenset[int]
) -> Events:
    """`completion_events` for a chat, by way of a program's own `create_completion`."""
    handovers[id(prompt.ids)] = handover = Handover(prompt, visible_tokens)
    result = call_method(llama, "create_completion", call, prompt=prompt.ids, **keywords)

    def events() -> Events:
        with closing(prompt), closing(openai.completion_events(result if keywords["stream"] else [result])) as bare:
            for event in bare:
                if isinstance(event, Text):
                    event, handover.tokens = Text(event.text, handover.tokens), []
                yield event

    return events()


def _noting_tokens(events: Events, handover: Handover) -> Events:
    with closing(events):
        for event in events:
            handover.tokens += event.tokens if isinstance(event, Text) else ()
            yield event


def _load_cached_prefix(llama: Host, cache: Any, ids: list[int]) -> None:
    try:
        state = cache[list(ids)]
        if common_prefix(state.input_ids[: state.n_tokens], ids) > llama._backend.history.shared_with(ids):
            seed = llama._seed
            llama.load_state(state)
            if is_random(seed) or is_random(llama._seed):
                llama.set_seed(seed)  # whether an answer repeats must not depend on who filled the cache
    except KeyError:
        pass
    except StateError as error:
        logger.warning("Passing over a cache entry: %s", error)


class _ThroughGenerate:
    """Takes a completion's tokens from a program's own `generate`, which may or may not call ours."""

    def __init__(self, llama: Host, keywords: Mapping[str, Any]) -> None:
        self._llama, self._keywords = llama, keywords
        self.model, self.capacity = llama._backend.model, llama._backend.capacity

    def run(self, generation: Generation, call: Call) -> Generator[Step, None, None]:
        sampling, backend = generation.sampling, self._llama._backend
        passed = {name: getattr(sampling, name) for name in _PASSED_TO_GENERATE}
        passed |= {
            "temp": sampling.temperature,
            "tfs_z": self._keywords.get("tfs_z", 1.0),
            "grammar": self._keywords.get("grammar"),
        }
        passed["logits_processor"] = with_bias(self.model, generation.logits_processor, generation.logit_bias)
        detour = Detour(call, backend, replace(generation, logit_bias=None, can_wait=False))
        tokens = iter(
            detour.run(
                self._llama.generate, generation.prompt.ids, stopping_criteria=generation.stopping_criteria, **passed
            )
        )
        effort = Effort()
        with openai.closing_if_possible(tokens):
            while True:
                asked = time.perf_counter()
                token, report = detour.run(next, tokens, None), detour.report
                effort = Effort(effort.seconds + time.perf_counter() - asked)
                known = (report.cached_tokens, report.prompt_scores) if report else (0, None)
                if token is None or call.cancelled:
                    backend.check_open()
                    ran_out = report and report.finish == "length"
                    reason = "abort" if call.cancelled else "length" if ran_out else "stop"
                    yield Step(None, None, *known, reason, effort)
                    return
                yield Step(int(token), self._score(detour, token, generation.n_top_logprobs), *known, effort=effort)

    def _score(self, detour: Detour, token: int, n_top: int | None) -> TokenScore | None:
        while detour.report and detour.report.scores:
            if (found := detour.report.scores.popleft()).token == token:
                return found
        return None if n_top is None else score(last_logits(self._llama._backend), token, n_top)
