"""Rearranges a history that a template would refuse, or print only in part.

Templates differ too much to be told apart by their source. So each is tried on a copy of the history whose texts are
numbered marks, and on short samples that show which repairs it needs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from ..._errors import ChatTemplateError
from ..messages import Message, calls_of, parts_of
from . import repairs

Render = Callable[[list[Message], bool], str]  # from messages, and whether they are a mere sample, to the prompt
Repair = Callable[[list[Message]], list[Message]]

# A sample has a letter for each message: system, developer, user, assistant, or a tool's result. Further letters are
# the assistant's: empty, a call, two calls in parallel, words and a call; k and r are a and w with reasoning.
_ROLES = {"s": "system", "d": "developer", "u": "user", "t": "tool"}
# In the order of their use, each with the samples on which a template that needs it fails.
_REPAIRS: Sequence[tuple[Repair, str]] = (
    (repairs.developer_as_system, "du"),
    (repairs.without_empty_replies, "ueu"),
    (repairs.without_reasoning, "uku"),
    (repairs.user_first, "t"),
    (repairs.stray_results_as_text, "ut uat"),
    (repairs.calls_as_text, "uct uctau"),
    (repairs.one_leading_system, "ssu"),
    (repairs.late_system_as_user, "uasu uaus suasu"),
    (repairs.system_as_user, "su"),
    (repairs.one_call_at_a_time, "uptt"),
    (repairs.merged_turns, "uu uaau"),
    (repairs.words_apart_from_calls, "uwt uwtau urt"),
    (repairs.words_joined_to_calls, "uact uactau"),
    (repairs.words_in_results, "uwt uwtau urt"),
    (repairs.user_first, "au sau s"),
    (repairs.reply_after_results, "uctu"),
)
# A mark does not count where the template printed the very list of parts that holds it.
_MARK = re.compile(r"""(?<!text['"]: ['"])7f3a9c(\d+)c9a3f7""")
KNOWN_ROLES = {*_ROLES.values(), "assistant", "function", "ipython"}


def fitted(messages: list[Message], render: Render, *, only_if_refused: bool) -> list[Message]:
    """`messages` themselves if the template prints them all, or if no repair helps."""

    def needed(samples: str) -> bool:
        return any(_missing(_sample(letters), render, True) != 0 for letters in samples.split())

    fewest = _missing(messages, render, False)
    if fewest == 0 or (fewest and only_if_refused) or not messages:
        return messages
    if needed("uau"):
        return messages  # such a template is not meant for conversations
    best, plain = messages, repairs.texts_joined(messages)
    for start, everything in ((plain, False), (repairs.calls_as_text(plain), False), (plain, True)):
        attempt = start
        for repair, samples in _REPAIRS:
            if (repaired := repair(attempt)) != attempt and (everything or needed(samples)):
                attempt = repaired
        missing = _missing(attempt, render, False)
        if missing == 0:
            return attempt
        if missing is not None and (fewest is None or missing < fewest):
            best, fewest = attempt, missing
    return best


def unprinted_roles(messages: list[Message], render: Render, *, if_refused: bool = True) -> set[str]:
    """The unknown roles whose messages the prompt would lack. `if_refused` counts all if there is no prompt."""
    roles = dict.fromkeys(message["role"] for message in messages if message["role"] not in KNOWN_ROLES)
    if not roles:
        return set()
    numbers = {role: str(number) for number, role in enumerate(roles)}
    marked = [{**m, "content": f"7f3a9c{numbers[m['role']]}c9a3f7"} if m["role"] in roles else m for m in messages]
    try:
        shown = set(_MARK.findall(render(_digest(marked), False)))
    except ChatTemplateError:
        return set(roles) if if_refused else set()
    return {role for role in roles if numbers[role] not in shown}


def _missing(messages: list[Message], render: Render, is_sample: bool) -> int | None:
    """How many of the texts the prompt would lack. None if the template refuses the messages."""
    numbers = count()
    marks = (f"7f3a9c{number}c9a3f7" for number in numbers)
    try:
        prompt = render([_marked(message, marks) for message in _digest(messages)], is_sample)
    except ChatTemplateError:
        return None
    return next(numbers) - len(set(_MARK.findall(prompt)))


def _digest(messages: list[Message]) -> list[Message]:
    """Less the exchanges that have the shape of an earlier one, since many templates take quadratic time."""
    roles = [message["role"] for message in messages]
    # Exchanges that each begin with the assistant can follow one another in any selection.
    starts = [0, *(i for i in range(1, len(roles)) if roles[i] == "assistant" != roles[i - 1])]
    exchanges = [messages[start:end] for start, end in zip(starts, [*starts[1:], len(roles)], strict=True)]
    firsts: dict[object, list[Message]] = {}
    for exchange in exchanges[1:-2]:
        firsts.setdefault(tuple(map(_shape, exchange)), exchange)
    kept = [exchanges[0], *firsts.values(), *exchanges[1:][-2:]]
    return [message for exchange in kept for message in exchange]


def _shape(message: Message) -> object:
    content = [str(part.get("type")) for part in parts_of(message) or ()] or ["text"] * bool(message["content"])
    return message["role"], frozenset(message), len(message.get("tool_calls", ())), type(message["content"]), *content


def _marked(message: Message, marks: Iterator[str]) -> Message:
    marked = dict(message)
    if message["role"] not in KNOWN_ROLES:
        return marked
    if parts := parts_of(message):
        marked["content"] = [{**part, "text": next(marks)} if part.get("text") else part for part in parts]
    elif message["content"]:
        marked["content"] = next(marks)
    if calls := calls_of(message):
        functions = [{"name": call["name"], "arguments": f'{{"a": "{next(marks)}"}}'} for call in calls]
        if "tool_calls" in message:
            pairs = zip(message["tool_calls"], functions, strict=True)
            marked["tool_calls"] = [{**call, "function": function} for call, function in pairs]
        else:
            marked["function_call"] = functions[0]
    return marked


def _sample(letters: str) -> list[Message]:
    calls, results = ((f"{number:09}" for number in count()) for _ in range(2))
    messages = []
    for letter in letters:
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": "" if letter in "ecp" else "a"}
        if letter in "cpwr":
            call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
            message["tool_calls"] = [{"id": next(calls), **call} for _ in range(1 + (letter == "p"))]
        if letter in "kr":
            message["reasoning_content"] = "a"
        if letter == "t":
            message.update(tool_call_id=next(results), name="f")
        messages.append(message)
    return messages
