"""From a conversation to the prompt of its next turn, and the options of the completion that answers it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import filterfalse
from typing import TYPE_CHECKING, Any, NamedTuple

from .._call import Call
from .._chat.history import fewest_tokens
from .._chat.messages import utf8
from .._chat.request import ChatRequest, read_request
from .._chat.templates.literal import Masks
from .._chat.tools.stops import WordStops, ends_turn
from .._chat.turn import Planner, Turn
from .._engine.callbacks import StoppingCriteriaList
from .._engine.picker import callables
from .._engine.prompt import Prompt
from .._engine.text import checked_stops
from .._errors import too_long
from .._native.model import Model
from .._native.projector import Text
from .backend import Backend, Tokenizer
from .options import COMPLETION_KEYWORDS
from .prompts import check_may_fit

if TYPE_CHECKING:
    from .._chat.multimodal.media import Media


class Conversation(NamedTuple):
    messages: Any
    keywords: Mapping[str, Any]  # those that mean nothing here are variables of the template
    plan: Planner
    media: "Media | None" = None
    is_jinja: bool = False  # `plan` renders a template, and no code of the program's has a hand in that


def prepare_turn(
    backend: Backend, tokenizer: Tokenizer, conversation: Conversation, call: Call, room: int | None = None
) -> tuple[Turn, Prompt]:
    """The caller closes the prompt, and releases the turn or hands it to `read_reply`.

    A prompt that is costly to make is refused once it is known to exceed `room`, by default the context.
    """
    model, room = backend.model, room or backend.capacity
    request = read_request(conversation.messages, conversation.keywords, COMPLETION_KEYWORDS)
    masks = Masks(model) if request.literal else None
    if masks:
        kept = len(request.messages) - request.prefill
        request = replace(request, messages=[*map(masks.hide, request.messages[:kept]), *request.messages[kept:]])
    if conversation.is_jinja:
        _refuse_long_history(backend, tokenizer, conversation, request, masks, call, room)
    turn = conversation.plan(model, request)
    try:
        turn.legacy |= request.legacy
        turn.options = {**request.completion, **turn.options, "stop": _stops_that_cut(model, request, turn)}
        if turn.criteria:
            theirs = callables("stopping_criteria", turn.options.get("stopping_criteria"))
            turn.options["stopping_criteria"] = StoppingCriteriaList([*turn.criteria, *theirs])
        check_may_fit(backend, len(turn.prompt))
        parts = masks.split(turn.prompt) if masks else [Text(utf8(turn.prompt), True)]
        if masks:
            turn.prompt = b"".join(part.text for part in parts).decode()
        if media := conversation.media:
            with media.decoded_among(parts, room, call) as pieces:
                turn.prompt = media.rewrite(turn.prompt).replace(media.marker, "<__media__>")  # as mtmd writes it
                return turn, backend.tokenize(pieces, media.projector)
        ids: list[int] = []
        for index, part in enumerate(parts):
            # A Hugging Face tokenizer reads special tokens whatever it is told.
            reader = tokenizer if part.special else model
            ids += reader.tokenize(part.text, add_bos=turn.add_special and index == 0, special=part.special)
        return turn, Prompt(ids)
    except BaseException:
        turn.release()
        raise


def _refuse_long_history(
    backend: Backend, tokenizer: Tokenizer, conversation: Conversation, request: ChatRequest, masks: Masks | None,
    call: Call, room: int,
) -> None:  # fmt: skip
    model, media = backend.model, conversation.media

    def count(shortened: ChatRequest) -> int:
        call.raise_if_cancelled()
        (trial := conversation.plan(model, shortened)).release()
        check_may_fit(backend, len(trial.prompt))
        text = media.rewrite(trial.prompt).replace(media.marker, "") if media else trial.prompt
        parts = masks.split(text) if masks else [Text(utf8(text), True)]
        reader = model if media or masks else tokenizer
        return sum(len(reader.tokenize(part.text, False, part.special)) for part in parts)

    if (least := fewest_tokens(request, count, room)) > room:
        advice = 'Leave out old messages, raise n_ctx, or pass overflow="drop_oldest".'
        raise too_long(f"at least {least}", backend.capacity, advice)._with(n_tokens=least)


def _stops_that_cut(model: Model, request: ChatRequest, turn: Turn) -> list[str]:
    """The completion's stops. Those that must spare a call become the turn's criterion and parser instead."""
    stops, own = request.completion["stop"], checked_stops(turn.stop)
    if not (request.callable and (turn.parse or turn.forced)):
        return [*stops, *own]
    in_words = [stop for stop in (*stops, *filterfalse(ends_turn, own)) if stop]
    if in_words and turn.parse and request.choice == "auto":
        visible = turn.visible_tokens
        turn.word_stops = watcher = WordStops(in_words, turn.parse, lambda token: model.piece(token, token in visible))
        turn.parse, turn.criteria = watcher.parse, [*turn.criteria, watcher]
    return list(filter(ends_turn, own))
