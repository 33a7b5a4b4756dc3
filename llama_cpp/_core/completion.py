"""One text completion, from its prompt to its events. A plain result is the joined stream."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing

from .._call import Call
from .._engine.logprobs import TokenScore
from .._engine.prompt import Prompt
from .._engine.text import Piece, TextStream
from .._errors import InvalidArgumentError
from .._native.log import logger
from .._native.model import Model
from .backend import Generates, Generation, Step, Tokenizer
from .detokenizer import Detokenizer, LogprobWriter, token_by_token
from .events import Done, Event, Events, Logprobs, Start, Text, Timings, TokenLogprob, Usage
from .options import CompletionOptions


def complete(
    backend: Generates,
    tokenizer: Tokenizer,
    prompt: Prompt,
    options: CompletionOptions,
    call: Call,
    on_finish: Callable[[list[int]], None],
) -> Events:
    """`on_finish` gets the generated tokens of a completion that was not aborted, before its last events go out."""
    started, model, scoring = time.perf_counter(), backend.model, options.logprobs is not None
    if options.echo and prompt.media:
        raise InvalidArgumentError("echo cannot repeat a prompt that holds media.")
    room = backend.capacity - len(prompt.ids)
    max_tokens = min(options.max_tokens or room, room)
    generation = Generation(
        prompt,
        options.sampling,
        max_tokens,
        lora=options.lora,
        logit_bias=options.logit_bias,
        n_top_logprobs=options.logprobs,
        scores_prompt=options.echo and scoring,
        can_wait=not options.stream and set(options.stop) <= {model.token_text(model.eos)},
        stop=options.stop,
        logits_processor=options.logits_processor,
        stopping_criteria=options.stopping_criteria,
        draft_model=options.draft_model,
    )
    detokenizer = Detokenizer(model, tokenizer, prompt.ids, options.visible_tokens)
    writer = LogprobWriter(tokenizer, 0 if options.echo else len(prompt.ids if prompt.text is None else prompt.text))
    text = TextStream(options.stop)
    generated: list[int] = []
    entries: list[TokenLogprob] = []  # of the tokens that `text` still holds
    ready: list[Event] = []

    def release(pieces: list[Piece]) -> None:
        for piece in pieces:
            if scoring:
                ready.extend(token_by_token(piece, entries[: len(piece.tokens)], bool(text.matched)))
                del entries[: len(piece.tokens)]
            else:
                ready.append(Text(*piece))

    # The request ends before the last events go out, so that a reader who stops at them holds nothing.
    with closing(backend.run(generation, call)) as steps:
        step = first = last = next(steps)
        ready.append(Start(options.model, usage=Usage(len(prompt.ids), 0, step.cached_tokens)))
        if options.echo:
            if scoring:
                unlisted = None if options.scores_every_token else model.bos
                ready.append(Logprobs(_prompt_entries(model, tokenizer, prompt, step.prompt_scores, writer, unlisted)))
            ready.append(
                Text(tokenizer.detokenize(prompt.ids).decode(errors="ignore") if prompt.text is None else prompt.text)
            )
        while step.token is not None and step.token not in model.end_tokens:
            generated.append(step.token)
            last = step
            data = detokenizer.push(step.token)
            if scoring:
                entries.append(writer.add(data, step.score))
            release(text.push(step.token, data))
            if text.matched or len(generated) >= max_tokens:
                reason = "stop" if text.matched else "length"
                break
            if options.stream:
                yield from ready
                ready.clear()
            step = next(steps)
        else:
            reason = step.finish or "stop"
            if options.scores_every_token and step.token is not None:
                entries.append(writer.add(b"", step.score))

    usage, seconds = Usage(len(prompt.ids), len(generated), step.cached_tokens), time.perf_counter() - started
    logger.info("%d prompt tokens and %d generated (%d cached) in %.3f s", *usage, seconds)
    if reason != "abort":
        on_finish(generated)
    release(text.flush())
    yield from ready
    if scoring and not options.stream:
        # A whole reply also lists the tokens of its stop string.
        yield Logprobs([entry._replace(data=None) for entry in entries])
    yield Done(reason, usage, text.matched, seconds, timings=_timings(usage, first, last) if options.timings else None)


def _timings(usage: Usage, first: Step, last: Step) -> Timings:
    # A prompt that was not read to its end has no rate.
    for_prompt = 0.0 if first.finish == "abort" else first.effort.seconds
    n_prompt, for_rest = usage.prompt_tokens - usage.cached_tokens, last.effort.seconds - first.effort.seconds
    drafts = last.effort.n_drafted, last.effort.n_accepted
    return Timings(usage.cached_tokens, n_prompt, for_prompt, usage.completion_tokens, for_rest, *drafts)


def _prompt_entries(
    model: Model, tokenizer: Tokenizer, prompt: Prompt, scores: Sequence[TokenScore] | None, writer: LogprobWriter,
    unlisted: int | None,
) -> list[TokenLogprob]:  # fmt: skip
    detokenizer, entries = Detokenizer(model, tokenizer), list[TokenLogprob]()
    for token, score in zip(prompt.ids, [None, *(scores or ())], strict=False):
        if token != unlisted:
            entries.append(writer.add(detokenizer.push(token), score if entries else None))
    return entries
