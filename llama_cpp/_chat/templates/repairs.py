"""Ways to rearrange a history for a template that takes less. Each keeps what was said, and changes no message."""

from itertools import groupby, takewhile

from ..messages import (
    RESULT_ROLES,
    Message,
    calls_of,
    is_text,
    is_thought,
    joined,
    parts_of,
    text_of,
    with_text,
    without_thought_parts,
)
from ..tools.dialect import GENERIC

_CALL_KEYS = ("tool_calls", "function_call")


def _is_result(message: Message) -> bool:
    return message["role"] in RESULT_ROLES


def _has_calls(message: Message) -> bool:
    return any(key in message for key in _CALL_KEYS)


def _is_words(message: Message) -> bool:
    return message["role"] == "assistant" and not _has_calls(message)


def _leading_system(messages: list[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def texts_joined(messages: list[Message]) -> list[Message]:
    """Many templates read a list of parts in some roles only, or just its first part."""

    def simple(message: Message) -> Message:
        parts = parts_of(message)
        if parts is None or not all(is_text(p) or (is_thought(p) and message["role"] == "assistant") for p in parts):
            return message
        thoughts, text = list(filter(is_thought, parts)), text_of(message)
        return {**message, "content": [*thoughts, {"type": "text", "text": text}] if thoughts else text}

    return list(map(simple, messages))


def developer_as_system(messages: list[Message]) -> list[Message]:
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def one_leading_system(messages: list[Message]) -> list[Message]:
    end = _leading_system(messages)
    return [joined(messages[:end]), *messages[end:]] if end > 1 else messages


def late_system_as_user(messages: list[Message]) -> list[Message]:
    """It stays in its place, so that the prompt before it need not be evaluated again."""
    end = _leading_system(messages)
    return messages[:end] + system_as_user(messages[end:])


def system_as_user(messages: list[Message]) -> list[Message]:
    """Each becomes part of the user's turn beside it, if there is one."""
    found = []
    for _, group in groupby(messages, lambda message: message["role"] in ("system", "user")):
        run = list(group)
        found += [{**joined(run), "role": "user"}] if any(message["role"] == "system" for message in run) else run
    return found


def without_empty_replies(messages: list[Message]) -> list[Message]:
    """The last may be a prefill."""
    return [message for message in messages[:-1] if message["content"] or not _is_words(message)] + messages[-1:]


def without_reasoning(messages: list[Message]) -> list[Message]:
    """For templates that would print it in place of the answer."""
    return [{k: v for k, v in without_thought_parts(m).items() if k != "reasoning_content"} for m in messages]


def merged_turns(messages: list[Message]) -> list[Message]:
    found: list[Message] = []
    for merges, group in groupby(messages, lambda m: (m["role"] == "user" or _is_words(m)) and m["role"]):
        run = list(group)
        found += [joined(run)] if merges else run
    return found


def user_first(messages: list[Message]) -> list[Message]:
    start = len(list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)))
    if start < len(messages) and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def reply_after_results(messages: list[Message]) -> list[Message]:
    """For a user who speaks before the assistant has answered."""
    found: list[Message] = []
    for message in messages:
        if message["role"] == "user" and found and _is_result(found[-1]):
            found.append({"role": "assistant", "content": "..."})
        found.append(message)
    return found


def _rounds(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the results that follow it if it has calls."""
    rounds: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if _is_result(message) and rounds and _has_calls(rounds[-1][0]):
            rounds[-1][1].append(message)
        else:
            rounds.append((message, []))
    return rounds


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """Most templates print no ids, so only its place tells the model which call a result answers."""
    rounds: list[tuple[list[str], list[int]]] = [([], [])]  # the calls' ids, and where their results stand
    for index, message in enumerate(messages):
        if _is_result(message):
            rounds[-1][1].append(index)
        elif calls := calls_of(message):
            if rounds[-1][1] or not (index and _has_calls(messages[index - 1])):
                rounds.append(([], []))
            rounds[-1][0].extend(call["id"] for call in calls)
    found = list(messages)
    for ids, indices in rounds:
        places = {id_: place for place, id_ in enumerate(ids) if id_}
        if len(places) < len(ids):
            continue  # such ids tell nothing
        answered = [places.get(str(messages[index].get("tool_call_id"))) for index in indices]
        free = iter(sorted({*places.values()}.difference(answered)))
        order = [next(free, len(ids)) if place is None else place for place in answered]
        for index, (_, source) in zip(indices, sorted(zip(order, indices, strict=True)), strict=True):
            found[index] = messages[source]
    return found


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    found = []
    for message, results in _rounds(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            found += [message, *results]
            continue
        places = {str(call.get("id")): place for place, call in enumerate(calls) if call.get("id")}
        answers: list[list[Message]] = [[] for _ in calls]
        for place, result in enumerate(results):
            by_id = places.get(str(result.get("tool_call_id"))) if len(places) == len(calls) else None
            answers[min(place, len(calls) - 1) if by_id is None else by_id].append(result)
        for place, call in enumerate(calls):
            opening = {"role": message["role"], "content": ""} if place else message
            found += [{**opening, "tool_calls": [call]}, *answers[place]]
    return found


def words_apart_from_calls(messages: list[Message]) -> list[Message]:
    found = []
    for message in messages:
        if _has_calls(message) and message["content"]:
            found += [{"role": message["role"], "content": message["content"]}, {**message, "content": ""}]
        else:
            found.append(message)
    return found


def words_joined_to_calls(messages: list[Message]) -> list[Message]:
    found: list[Message] = []
    for message in messages:
        found.append(
            joined([found.pop(), message]) if _has_calls(message) and found and _is_words(found[-1]) else message
        )
    return found


def words_in_results(messages: list[Message]) -> list[Message]:
    """For templates with no place at all for words before a call. The calls keep the syntax that the model knows."""
    found = []
    for message, results in _rounds(messages):
        if results and message["content"]:
            results[0] = with_text(results[0], before=f"{text_of(message)}\n\n")
            message = {**message, "content": ""}
        found += [message, *results]
    return found


def _result_as_text(result: Message) -> Message:
    content = with_text(result, before="<tool_response>\n", after="\n</tool_response>")["content"]
    return {"role": "user", "content": content}


def stray_results_as_text(messages: list[Message]) -> list[Message]:
    """For results whose call was trimmed from the history."""
    found = []
    for message, results in _rounds(messages):
        found += [_result_as_text(message)] if _is_result(message) else [message, *results]
    return found


def calls_as_text(messages: list[Message]) -> list[Message]:
    """The history with only the roles and fields that every format knows."""
    found: list[Message] = []
    results: list[Message] = []
    for message in results_in_call_order(messages):
        if _is_result(message):
            results.append(_result_as_text(message))
            continue
        if calls := calls_of(message):
            lines = [text_of(message), *(GENERIC.write(call["name"], call["arguments"]) for call in calls)]
            message = {"role": message["role"], "content": "\n".join(filter(None, lines))}
        if results and message["role"] == "user":  # some templates insist that roles alternate
            found.append(joined([*results, message], "\n"))
        else:
            found += [joined(results, "\n"), message] if results else [message]
        results = []
    return [*found, joined(results, "\n")] if results else found
