"""The plan for one turn of the assistant: its prompt, what constrains the reply, and how that is read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._native.model import Model
from .messages import utf8
from .request import ChatRequest
from .tools.parsed import Parser
from .tools.stops import WordStops


@dataclass
class Turn:
    prompt: str
    add_special: bool = True
    stop: str | list[str] | None = None  # besides the caller's
    options: dict[str, Any] = field(default_factory=dict)  # keywords of the completion, over the caller's
    visible_tokens: frozenset[int] = frozenset()  # special tokens that `parse` has to see
    parse: Parser | None = None
    forced: str | None = None  # without a parser: the tool whose arguments the whole text is
    legacy: bool = False  # fill `function_call` too
    release: Callable[[], None] = lambda: None  # frees what `parse` holds
    criteria: list[Any] = field(default_factory=list)  # stopping criteria besides the caller's
    word_stops: WordStops | None = None
    dropped_messages: int | None = None  # None unless the request allows that


Planner = Callable[[Model, ChatRequest], Turn]


def tokens_among(model: Model, *markers: str) -> frozenset[int]:
    """Every token that the markers are written with, for `Turn.visible_tokens`."""
    return frozenset(token for marker in markers if marker for token in model.tokenize(utf8(marker), False, True))
