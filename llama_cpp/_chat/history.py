"""Finds out that a long history cannot fit without rendering all of it, which many templates do in quadratic time."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from .._errors import InvalidArgumentError
from .messages import RESULT_ROLES
from .request import ChatRequest

_LONG, _FIRST_TRY = 128, 32
_STAND_INS = 64  # more tokens than those take


def fewest_tokens(request: ChatRequest, count: Callable[[ChatRequest], int], room: int) -> int:
    """A lower bound of the prompt's tokens, from ever longer ends of the history. It stops once it has passed `room`.

    Only an end is sure to be printed as it is in the whole: a template may hide a message because of a later one.
    """
    messages = request.messages
    if len(messages) < _LONG:
        return 0
    sizes = list(accumulate((len(repr(message)) for message in reversed(messages)), initial=0))
    length, least = _FIRST_TRY, 0
    while least <= room and length < 0.8 * len(messages):
        start = next((i for i in range(len(messages) - length, 0, -1) if messages[i]["role"] not in RESULT_ROLES), 0)
        # Without these, a template might add a long system message of its own, or miss a question.
        roles = [messages[0]["role"]] * (messages[0]["role"] in ("system", "developer"))
        roles += ["user"] * (messages[start]["role"] == "assistant")
        end = [*({"role": role, "content": "a"} for role in roles), *messages[start:]]
        try:
            least = max(count(replace(request, messages=end)) - _STAND_INS, 1) if start else 0
        except InvalidArgumentError:
            return 0  # the whole history may render even so, or else raises the same
        if not least:
            break
        # On to the length that would just overflow, if the rest were like this.
        length = max(bisect_left(sizes, sizes[len(messages) - start] * 1.1 * room / least), length * 3 // 2)
    return least
