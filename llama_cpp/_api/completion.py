"""One text completion, from its prompt to its chunks. A plain result is the joined stream."""

from __future__ import annotations

import time
import uuid
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from .._engine.callbacks import LogitsProcessorList
from .._engine.logprobs import TokenScore, score
from .._engine.options import CompletionOptions, checked_seed, following_seed, is_random
from .._engine.picker import LogitBias, callables
from .._engine.prompt import Prompt
from .._engine.scope import Scope
from .._engine.text import Piece, TextStream
from .._errors import CancelledError, InvalidArgumentError, StateError
from .._native.log import logger
from .job import Job
from .prompts import completion_prompt
from .speller import Entry, LogprobEntries, Speller, as_logprobs

if TYPE_CHECKING:
    from .stateful import Stateful

_PASSED_TO_GENERATE = (
    *("top_k", "top_p", "min_p", "typical_p", "repeat_penalty", "frequency_penalty", "presence_penalty"),
    *("mirostat_mode", "mirostat_tau", "mirostat_eta"),
)


def complete(llama: Stateful, given: Any, keywords: Mapping[str, Any], scope: Scope) -> Generator[Any, None, None]:
    """The chunks of a stream, or else the one response."""
    job = None
    try:
        engine = llama._engine
        engine.check_callable()
        engine.check_generates()
        options = CompletionOptions.of(keywords, llama.last_n_tokens_size)
        prompt = completion_prompt(llama, given, options.suffix)
        adapters = engine.adapters.mix(options.lora)
        cache = llama.cache if engine.n_parallel == 1 and adapters == engine.adapters.mix() else None
        if cache is not None:
            _load_cached_prefix(llama, prompt)
        room = engine.runner.capacity - len(prompt)
        seed = following_seed(llama._seed) if keywords["seed"] is None else checked_seed(keywords["seed"])
        llama.set_seed(seed)
        job = Job(engine, prompt, options, scope, adapters, seed, min(options.max_tokens or room, room))
        yield from _Completion(llama, job, given, keywords, cache).responses()
    finally:
        if isinstance(given, Prompt) and not (job and job.prompt is given and job.prompt_has_owner):
            given.close()


def _load_cached_prefix(llama: Stateful, prompt: Prompt) -> None:
    try:
        state = llama.cache[list(prompt)]  # type: ignore[index]
        offered = llama.longest_token_prefix(state.input_ids[: state.n_tokens].tolist(), prompt)
        if offered > llama.longest_token_prefix(llama._input_ids.tolist(), prompt):
            seed = llama._seed
            llama.load_state(state)
            if is_random(seed) or is_random(llama._seed):
                llama.set_seed(seed)  # whether an answer repeats must not depend on who filled the cache
    except KeyError:
        pass
    except StateError as error:
        logger.warning("Passing over a cache entry: %s", error)


class _Completion:
    def __init__(self, llama: Stateful, job: Job, given: Any, keywords: Mapping[str, Any], cache: Any) -> None:
        self._llama, self._job, self._given, self._keywords, self._cache = llama, job, given, keywords, cache
        self._options = options = job.options
        self._head = {
            "id": f"cmpl-{uuid.uuid4()}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": llama.model_path if options.model is None else options.model,
        }
        self._generated: list[int] = []
        self._finish = "length"
        self._started = time.perf_counter()
        self._scoring = options.logprobs is not None
        self._prompt_entries: list[Entry] = []
        self._entries: list[Entry] = []
        self._entry_maker = LogprobEntries(
            llama, 0 if options.echo else len(given if type(given) is str else job.prompt)
        )
        if options.echo and job.prompt.media:
            raise InvalidArgumentError("echo cannot repeat a prompt that holds media.")
        if options.echo and self._scoring:
            job.report.prompt_scores = []

    def responses(self) -> Iterator[Any]:
        with closing(self._pieces()) as pieces:
            if not self._options.stream:
                text = "".join([piece.text for piece in pieces])
                yield self._response(text, [*self._prompt_entries, *self._entries], self._finish) | self._usage()
                return
            n_sent = 0
            for piece in pieces:
                entries = self._entries[n_sent : n_sent + len(piece.tokens)] if piece.tokens else self._prompt_entries
                n_sent += len(piece.tokens)
                yield self._response(piece.text, entries, None)
        yield self._response("", None, self._finish)
        if self._options.stream_options.get("include_usage"):
            yield self._head | {"choices": []} | self._usage()

    def _pieces(self) -> Generator[Piece, None, None]:
        job, llama = self._job, self._llama
        text = TextStream(self._options.stop, per_token=self._scoring)
        speller = Speller(llama, job.prompt)
        released: list[Piece] = []
        tokens = iter(self._generate())
        try:
            token = job.first_token(tokens)
            if self._options.echo:
                yield self._echo()
            while token is not None and (job.gathers or not job.scope.cancelled):
                if token in job.engine.model.end_tokens:
                    self._finish = "stop"
                    break
                self._generated.append(int(token))
                data = speller.push(token)
                if self._scoring:
                    self._entries.append(self._entry_maker.add(data, self._score(token)))
                released = text.push(token, data)
                if text.stopped or len(self._generated) >= job.max_tokens:
                    self._finish = "stop" if text.stopped else "length"
                    break
                yield from self._announced(released)
                released, token = [], next(tokens, None)
            else:
                job.engine.check_open()
                self._finish = "abort" if job.scope.cancelled else "length" if job.report.finish == "length" else "stop"
        finally:
            # Before the last pieces go out, so that a consumer who stops at them holds nothing.
            if hasattr(tokens, "close"):
                tokens.close()
        self._wrap_up()
        yield from self._announced([*released, *text.flush()])

    def _generate(self) -> Iterator[int]:
        sampling = self._options.sampling
        passed: dict[str, Any] = {name: getattr(sampling, name) for name in _PASSED_TO_GENERATE}
        passed |= {name: self._keywords[name] for name in ("tfs_z", "grammar", "logits_processor", "stopping_criteria")}
        if bias := self._options.logit_bias:
            processors = callables("logits_processor", passed["logits_processor"])
            passed["logits_processor"] = LogitsProcessorList([*processors, LogitBias(self._job.engine.model, bias)])
        return self._llama.generate(self._job.prompt, temp=sampling.temperature, **passed)

    def _announced(self, pieces: list[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if on_text := self._job.prompt.on_text:
                on_text(piece.text, piece.tokens)
            yield piece

    def _score(self, token: int) -> TokenScore:
        scores = self._job.report.scores
        while scores:
            if (found := scores.popleft()).token == token:
                return found
        # A replaced `generate` made this token by itself.
        return score(self._llama._last_logits(), token, self._options.logprobs or 0)

    def _echo(self) -> Piece:
        llama, prompt = self._llama, self._job.prompt
        if (scores := self._job.report.prompt_scores) is not None:
            speller = Speller(llama, Prompt())
            for token, token_score in zip(prompt, [None, *scores], strict=False):
                if token != llama.token_bos():
                    first = not self._prompt_entries
                    self._prompt_entries.append(
                        self._entry_maker.add(speller.push(token), None if first else token_score)
                    )
        return Piece(
            self._given if isinstance(self._given, str) else llama.detokenize(prompt).decode(errors="ignore"), ()
        )

    def _wrap_up(self) -> None:
        prompt, seconds = self._job.prompt, time.perf_counter() - self._started
        counts = len(prompt), self._job.report.cached_tokens or 0, len(self._generated)
        logger.info("%d prompt tokens (%d cached) and %d generated in %.3f s", *counts, seconds)
        if self._finish == "abort":
            return
        engine = self._job.engine
        with suppress(CancelledError):  # both may evaluate a few tokens again, and the text is complete
            # Programs go on through the raw API, unless another call is about to take the context.
            if engine.n_parallel == 1 and engine.sequence.ended_in_draft and not engine.scheduler.requests():
                self._llama._take_back_draft()
            if self._cache is not None:
                self._cache[[*prompt, *self._generated]] = self._llama.save_state()

    def _response(self, text: str, entries: list[Entry] | None, finish: str | None) -> dict[str, Any]:
        logprobs = as_logprobs(entries) if self._scoring and entries is not None else None
        return self._head | {"choices": [{"text": text, "index": 0, "logprobs": logprobs, "finish_reason": finish}]}

    def _usage(self) -> dict[str, Any]:
        n_prompt, n_generated = len(self._job.prompt), len(self._generated)
        usage = {
            "prompt_tokens": n_prompt,
            "completion_tokens": n_generated,
            "total_tokens": n_prompt + n_generated,
            "prompt_tokens_details": {"cached_tokens": self._job.report.cached_tokens or 0},
        }
        return {"usage": usage}
