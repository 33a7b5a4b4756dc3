"""Drops the oldest turns of a chat that has outgrown its context.

The history may be cut only where its running size passes a multiple of a large step. Those places do not move when it
grows, so many turns in a row get the same cut and reuse their prefix, with no state kept between them.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from .._call import Call
from .._chat.messages import MEDIA_KEYS, RESULT_ROLES, Message, calls_of, checked_messages, parts_of, text_of
from .._chat.turn import Turn
from .._engine.prompt import Prompt
from .._errors import ContextLengthError, InvalidArgumentError
from .._limits import limits
from .backend import Backend

Prepare = Callable[[Any], tuple[Turn, Prompt]]

_STEP = 2 / 3  # of the room for old turns
_REPLY = 7 / 8  # of the context; a larger max_tokens, such as 32,000 of 32,768, means no limit
_FRAMING, _PICTURE = 3, 256  # guesses, in tokens; they place the cuts, and what fits is counted exactly
_THOUGHTS = re.compile(r"\A.*?</think>", re.DOTALL)  # most templates leave out those of old turns


def drops_oldest(overflow: Any) -> bool:
    if overflow not in (None, "error", "drop_oldest"):
        raise InvalidArgumentError(f'overflow must be "error" or "drop_oldest", not {overflow!r}.')
    return bool(overflow == "drop_oldest")


def prepare_newest(backend: Backend, keywords: Mapping[str, Any], prepare: Prepare, call: Call) -> tuple[Turn, Prompt]:
    """`prepare` for the system messages and as many of the newest turns as leave room for the reply."""
    messages, capacity, wanted = checked_messages(keywords["messages"]), backend.capacity, keywords.get("max_tokens")
    room = capacity - (wanted if isinstance(wanted, int) and 0 < wanted <= _REPLY * capacity else capacity // 4)
    n_kept = next((i for i, message in enumerate(messages) if message["role"] not in ("system", "developer")), 0)

    def tokens(text: str) -> int:
        call.raise_if_cancelled()
        shown = text[: capacity * 8].encode(errors="replace")  # any more cannot fit either
        return len(backend.model.tokenize(shown, False, True))

    texts = list(accumulate((_FRAMING + tokens(_words(message)) for message in messages), initial=0))
    media = list(accumulate(map(_count_media, messages), initial=0))
    fixed = texts[n_kept] + tokens(str(keywords.get("tools") or keywords.get("functions") or ""))

    def attempt(cut: int) -> tuple[Turn, Prompt]:
        turn, prompt = prepare([*messages[:n_kept], *messages[cut:]])
        turn.dropped_messages = cut - n_kept
        return turn, prompt

    def if_it_fits(cut: int, room: int) -> tuple[Turn, Prompt] | None:
        if texts[-1] - texts[cut] > 2 * room or media[-1] - media[cut] + media[n_kept] > limits.media_per_request:
            return None
        try:
            turn, prompt = attempt(cut)
        except ContextLengthError:
            return None
        if len(prompt.ids) <= room:
            return turn, prompt
        turn.release()
        prompt.close()
        return None

    def first_that_fits(cuts: list[int]) -> tuple[Turn, Prompt] | None:
        sizes = [texts[cut] - texts[n_kept] + _PICTURE * (media[cut] - media[n_kept]) for cut in cuts]
        step, index = max(int(_STEP * (room - fixed)), room // 8, 1), 0
        while index < len(cuts):
            if found := if_it_fits(cuts[index], room):
                return found
            # Where the next multiple lies past the last turn, the step is halved, so that some history stays.
            while (following := bisect_left(sizes, (sizes[index] // step + 1) * step)) == len(cuts) and step > 1:
                step //= 2
            index = following
        return None

    starts = _question_starts(messages, n_kept)
    # Messages of the user in a row are one turn. Only the last such turn is ever parted, and only if it cannot fit.
    *earlier, last = [cut for cut in starts if cut == n_kept or messages[cut - 1]["role"] != "user"]
    return (
        first_that_fits(earlier)
        or if_it_fits(last, capacity - 1)
        or first_that_fits([cut for cut in starts if cut >= last])
        or attempt(starts[-1])
    )


def _question_starts(messages: list[Message], first: int) -> list[int]:
    """`first`, and each user's message that stands between no call and its result."""
    starts, awaits_result = [], False
    for index in range(len(messages) - 1, first, -1):
        role = messages[index]["role"]
        if role == "user" and not awaits_result:
            starts.append(index)
        awaits_result = role in RESULT_ROLES or (awaits_result and not calls_of(messages[index]))
    return [first, *reversed(starts)]


def _words(message: Message) -> str:
    parts = parts_of(message)
    text = text_of(message) if parts is None else "".join(str(part.get("text", "")) for part in parts)
    text = _THOUGHTS.sub("", text) if message["role"] == "assistant" else text
    return text + "".join(call["name"] + call["arguments"] for call in calls_of(message))


def _count_media(message: Message) -> int:
    return sum(str(part.get("type")) in MEDIA_KEYS for part in parts_of(message) or ())
