"""What a completion or a chat reply is made of: one `Start`, the text as it comes, and one `Done`."""

import time
import uuid
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Usage(NamedTuple):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


class Timings(NamedTuple):
    """What the model spent on one request. The prompt's time ends with the first token, and the rest is `predicted`."""

    n_cached: int
    n_prompt: int  # without the cached ones
    prompt_seconds: float
    n_predicted: int
    predicted_seconds: float
    n_drafted: int = 0
    n_accepted: int = 0


@dataclass(frozen=True, slots=True)
class Start:
    """It comes with the first token, so that a request that cannot run raises before it."""

    model: str
    id: str = field(default_factory=lambda: f"cmpl-{uuid.uuid4()}")
    created: int = field(default_factory=lambda: int(time.time()))
    # The request offered its tools as `functions`, or named one, and expects the first call in that older form too.
    function_call: bool = False
    # The whole reply is the arguments of the tool that the request named.
    only_arguments: bool = False
    dropped_messages: int | None = None  # under overflow="drop_oldest"
    usage: Usage | None = None  # of the prompt


class Text(NamedTuple):
    text: str
    tokens: Sequence[int] = ()


class Reasoning(NamedTuple):
    text: str


class ToolCall(NamedTuple):
    """More of the arguments of the reply's call number `number`. Only its first event has the name and the id."""

    number: int
    arguments: str
    name: str = ""
    id: str = ""


class TokenLogprob(NamedTuple):
    token: str
    offset: int
    logprob: float | None
    # The likeliest tokens as their bytes, the likeliest first. Unless there are none, this token is among them.
    top: Sequence[tuple[bytes, float]] | None
    # The token's part of the text, so the parts add up to it. None for a token of the stop string.
    data: bytes | None


class Logprobs(NamedTuple):
    """Of the tokens behind the event that follows."""

    entries: Sequence[TokenLogprob]


class Done(NamedTuple):
    reason: str  # "stop", "length", "tool_calls" or "abort"
    usage: Usage | None  # None if a program's own hook made the reply, and gave none
    stop: str | None = None  # the stop string that ended it
    seconds: float = 0.0
    hook_usage: dict[str, Any] | None = None  # as such a hook gave it, perhaps with keys of its own
    timings: Timings | None = None  # if they were asked for


Event = Start | Text | Reasoning | ToolCall | Logprobs | Done
Events = Generator[Event, None, None]
