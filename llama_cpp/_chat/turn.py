"""One turn of the assistant: from a planned prompt to the response or its stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from .._engine.callbacks import StoppingCriteriaList
from .._engine.picker import callables
from .._engine.prompt import Prompt
from .._native.projector import Text
from .messages import utf8
from .request import ChatRequest, read_request, stop_list
from .responses import convert_completion_to_chat, convert_completion_to_chat_function
from .templates.literal import Masks
from .tools.parsed import Parser, Reader
from .tools.stops import WordStops, ends_turn

if TYPE_CHECKING:
    from ..llama import Llama

Encode = Callable[[list[Text], bool], Prompt]


@dataclass
class Turn:
    prompt: str
    add_special: bool = True
    stop: str | list[str] | None = None  # besides the caller's
    options: dict[str, Any] = field(default_factory=dict)  # for create_completion, over the caller's
    visible_tokens: frozenset[int] = frozenset()  # special tokens that `parse` has to see
    parse: Parser | None = None
    forced: str | None = None  # without a parser: the tool whose arguments the whole text is
    legacy: bool = False  # fill `function_call` even if the request did not ask in the old way
    release: Callable[[], None] = lambda: None  # frees what `parse` holds
    criteria: list[Any] = field(default_factory=list)  # stopping criteria besides the caller's


Planner = Callable[["Llama", ChatRequest], Turn]


def tokens_among(llama: Llama, *markers: str) -> frozenset[int]:
    """Every token that the markers are written with, for `Turn.visible_tokens`."""
    tokenize = llama._engine.model.tokenize
    return frozenset(token for marker in markers if marker for token in tokenize(utf8(marker), False, True))


def take_turn(
    llama: Llama, messages: Any, options: Mapping[str, Any], plan: Planner, encode: Encode | None = None
) -> Any:
    request = read_request(messages, options)
    masks = Masks(llama._engine.model) if request.literal else None
    if masks:
        kept = len(request.messages) - request.prefill
        request = replace(request, messages=[*map(masks.hide, request.messages[:kept]), *request.messages[kept:]])
    turn = plan(llama, request)
    with ExitStack() as on_failure:
        on_failure.callback(turn.release)
        settings = {**request.completion, **turn.options, "stop": _stops_that_cut(llama, request, turn)}
        if turn.criteria:
            theirs = callables("stopping_criteria", settings.get("stopping_criteria"))
            settings["stopping_criteria"] = StoppingCriteriaList([*turn.criteria, *theirs])
        reader = turn.parse and Reader(turn.parse, request.legacy or turn.legacy, turn.release)
        llama._engine.check_text_may_fit(len(turn.prompt))
        parts = masks.split(turn.prompt) if masks else [Text(utf8(turn.prompt), True)]
        prompt = encode(parts, turn.add_special) if encode else _tokenize(llama, parts, turn.add_special)
        on_failure.callback(prompt.close)
        if reader:
            tokens = reader.tokens
            prompt.preserved_tokens = turn.visible_tokens
            prompt.on_text = lambda _text, ids: tokens.extend(ids)
        result: Any = llama.create_completion(prompt=prompt, **settings)
        on_failure.pop_all()
    stream = bool(settings["stream"])
    if reader:
        return reader.chunks(result) if stream else reader.response(result)
    if turn.forced:
        return convert_completion_to_chat_function(turn.forced, result, stream)
    return convert_completion_to_chat(result, stream)


def _stops_that_cut(llama: Llama, request: ChatRequest, turn: Turn) -> list[str]:
    """The stops for create_completion. Those that must spare a call become the turn's criterion and parser instead."""
    stops, own = request.completion["stop"], stop_list(turn.stop)
    if not (request.callable and (turn.parse or turn.forced)):
        return [*stops, *own]
    in_words = [stop for stop in (*stops, *filterfalse(ends_turn, own)) if stop]
    if in_words and turn.parse and request.choice == "auto":
        model, shown = llama._engine.model, turn.visible_tokens
        watcher = WordStops(in_words, turn.parse, lambda token: model.piece(token, token in shown))
        turn.parse, turn.criteria = watcher.parse, [*turn.criteria, watcher]
    return list(filter(ends_turn, own))


def _tokenize(llama: Llama, parts: list[Text], add_special: bool) -> Prompt:
    tokens: list[int] = []
    for index, part in enumerate(parts):
        # A Hugging Face tokenizer reads special tokens whatever it is told.
        tokenize = llama.tokenize if part.special else llama._engine.model.tokenize
        tokens += tokenize(part.text, add_bos=add_special and index == 0, special=part.special)
    return Prompt(tokens)
