"""Finds out that a long history cannot fit without rendering all of it, which many templates do in quadratic time."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from .._errors import InvalidArgumentError
from .request import ChatRequest

_LONG, _WINDOW, _KEPT = 128, 32, 8
_CODE, _STRING = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL), re.compile(r""""(\\.|[^"\\])*"|'(\\.|[^'\\])*'""")
_MACRO = re.compile(r"\{%[-+]?\s*macro\b.*?\bendmacro\s*[-+]?%\}", re.DOTALL)


def fewest_tokens(
    request: ChatRequest, templates: Iterable[str], count: Callable[[ChatRequest], int], room: int
) -> int:
    """A lower bound of the prompt's tokens. It stops once it has passed `room`, or is unlikely to.

    Each window of the history is rendered between its first and last messages. A template therefore sees the window
    as old, and what it drops from old messages is not counted.
    """
    messages = request.messages
    if len(messages) < _LONG or any(_may_count_far(source, request) for source in templates):
        return 0
    # Exchanges that each begin with the assistant can follow one another in any selection.
    roles = [message["role"] for message in messages]
    starts = [0, *(i for i in range(1, len(roles)) if roles[i] == "assistant" != roles[i - 1])]
    exchanges = list(map(range, starts, [*starts[1:], len(roles)]))
    ends = set(range(_KEPT))
    for role in set(roles):
        places = [i for i, other in enumerate(roles) if other == role]
        ends.update(places[:_KEPT], places[-_KEPT:])
    frame = {i for exchange in exchanges if not ends.isdisjoint(exchange) for i in exchange}
    if len(frame) > _LONG:
        return 0

    def tokens(window: list[int]) -> int:
        return count(replace(request, messages=[messages[i] for i in sorted([*frame, *window])]))

    sizes = [0 if i in frame else len(repr(message)) for i, message in enumerate(messages)]
    size, seen, added = sum(sizes), 0, 0.0
    try:
        base, window = tokens([]), []
        for exchange in exchanges:
            window += [i for i in exchange if i not in frame]
            if len(window) >= _WINDOW:
                added += 0.9 * (tokens(window) - base)  # a little less, for tokens that join across messages
                seen, window = seen + sum(sizes[i] for i in window), []
                if base + added > room or base + added * size / seen < room:
                    break
    except InvalidArgumentError:
        return 0  # the whole history may render even so, or else raises the same
    return int(base + added)


def _may_count_far(source: str, request: ChatRequest) -> bool:
    """Whether the template has a number by which it could keep the last so many messages, or characters."""
    # A macro gives text, so one that reads no message, such as those that write out a schema, selects none.
    source = _MACRO.sub(lambda macro: macro[0] if re.search("role|content|message", macro[0]) else "", source)
    code = _STRING.sub("", " ".join(_CODE.findall(source)))
    code += " ".join(f" {value}" for name, value in request.variables.items() if name in code)
    return any(len(digits) > 3 or int(digits) >= _KEPT for digits in re.findall(r"(?<![\w])\d+", code))
