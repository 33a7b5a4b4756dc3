"""Checking a conversation, and reading its messages in whichever form they came."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from .._errors import ArgumentTypeError, InvalidArgumentError

Message = dict[str, Any]

RESULT_ROLES = ("tool", "function", "ipython")
# A part whose "text" stands for a picture or a sound. llama.cpp's chat code knows the same type.
MEDIA_MARKER = "media_marker"
# The keys under which a part holds media, which are also the types of such parts.
MEDIA_KEYS: dict[str, Literal["image", "audio", "video"]] = {
    "image_url": "image",
    "image": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "audio": "audio",
    "video_url": "video",
    "video": "video",
}


def as_dict(value: Any, where: str) -> dict[str, Any]:
    """A shallow copy of a mapping, or of one of the OpenAI client's objects."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return dict(value.model_dump(exclude_none=True))
    raise ArgumentTypeError(f"{where} must be a dict, not {type(value).__name__}.")


def as_list(value: Any, where: str) -> list[Any]:
    if isinstance(value, (str, bytes, Mapping)) or not isinstance(value, Iterable):
        raise ArgumentTypeError(f"{where} must be a list, not {type(value).__name__}.")
    return list(value)


def require_text(owner: Mapping[str, Any], key: str, where: str) -> str:
    value = owner.get(key)
    if not isinstance(value, str):
        raise ArgumentTypeError(f'{where} needs a string "{key}", not {type(value).__name__}.')
    return value


def to_json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"{where} cannot be written as JSON: {error}.") from None


def as_json(value: Any, where: str) -> Any:
    """A copy as a reader of its JSON sees it: with lists for tuples, and plain values for the members of enums."""
    return json.loads(to_json(value, where))


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        around = text[max(error.start - 20, 0) : error.end]
        raise InvalidArgumentError(f"The text holds a lone surrogate, half of a pair; remove it: {around!a}") from None


def checked_messages(messages: Any) -> list[Message]:
    """Copies that are safe to change. `content` is a string, None, a list of parts, or a tool's data."""
    return [_checked(message, f"messages[{index}]") for index, message in enumerate(as_list(messages, "messages"))]


def _checked(given: Any, where: str) -> Message:
    message = as_dict(given, where)
    role, content = require_text(message, "role", where), message.setdefault("content", None)
    if role in RESULT_ROLES and not is_parts(content):
        to_json(content, f"{where}.content")
    elif isinstance(content, (list, tuple)):
        parts = [_checked_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
        message["content"] = [part for part in parts if part.get("type") != "redacted_thinking"]
    elif content is None and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    elif content is not None and not isinstance(content, str):
        raise ArgumentTypeError(f"{where}.content must be a string or a list of parts, not {type(content).__name__}.")

    # Templates ask whether these keys are there, so an empty one must not be.
    for key in ("tool_calls", "function_call", "reasoning_content", "name", "tool_call_id"):
        if not message.get(key):
            message.pop(key, None)
    if "function_call" in message:
        message["function_call"] = _checked_function(message["function_call"], f"{where}.function_call")
    if "tool_calls" in message:
        message["tool_calls"] = calls = as_list(message["tool_calls"], f"{where}.tool_calls")
        for index, call in enumerate(calls):
            place = f"{where}.tool_calls[{index}]"
            calls[index] = call = as_dict(call, place)
            call["function"] = _checked_function(call.get("function"), f"{place}.function")
    return message


def _checked_part(given: Any, where: str) -> dict[str, Any]:
    part = {"type": "text", "text": given} if isinstance(given, str) else as_dict(given, where)
    kind = part.get("type")
    if kind in ("text", MEDIA_MARKER):
        require_text(part, "text", where)
    elif kind in ("input_text", "output_text", "refusal"):
        return {"type": "text", "text": require_text(part, "refusal" if kind == "refusal" else "text", where)}
    elif kind in ("thinking", "reasoning"):
        thought = part.get(kind, part.get("text")) or ""
        if not isinstance(thought, str):  # Mistral's API nests text parts in it
            chunks = as_list(thought, f"{where}.{kind}")
            thought = "".join(require_text(as_dict(chunk, where), "text", where) for chunk in chunks)
        return {**part, "type": "thinking", "thinking": thought}
    return part


def _checked_function(given: Any, where: str) -> dict[str, Any]:
    function = as_dict(given, where)
    require_text(function, "name", where)
    to_json(function.setdefault("arguments", "{}"), f"{where}.arguments")
    return function


def is_parts(content: Any) -> bool:
    """Tells a list of content parts from a list that a tool returned."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(item: Any) -> bool:
    if not isinstance(item, Mapping):
        return False
    kind = str(item.get("type"))
    return isinstance(item.get("text"), str) if is_text(item) else kind in MEDIA_KEYS and kind in item


def parts_of(message: Message) -> list[dict[str, Any]] | None:
    content = message["content"]
    return content if (is_parts(content) if message["role"] in RESULT_ROLES else isinstance(content, list)) else None


def is_text(part: Mapping[str, Any]) -> bool:
    return part.get("type") in ("text", MEDIA_MARKER)


def is_thought(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "thinking"


def without_thought_parts(message: Message, opening: str = "", closing: str = "") -> Message:
    """The assistant's become its `reasoning_content`. Anyone else's become text, between the given tags."""
    parts = parts_of(message) or []
    if not any(map(is_thought, parts)):
        return message
    if message["role"] != "assistant":
        parts = [{"type": "text", "text": opening + p["thinking"] + closing} if is_thought(p) else p for p in parts]
        return {**message, "content": parts}
    thoughts = "\n".join(part["thinking"] for part in parts if is_thought(part))
    reasoning = {"reasoning_content": thoughts} if thoughts else {}
    rest = [part for part in parts if not is_thought(part)]
    is_plain = len(rest) < 2 and all(map(is_text, rest))
    return {**reasoning, **message, "content": "".join(part["text"] for part in rest) if is_plain else rest}


def text_of(message: Message) -> str:
    """The content as one string, less the assistant's thoughts. A line break goes between two text parts."""
    message = without_thought_parts(message)
    content, parts = message["content"], parts_of(message)
    if parts is None:
        return content if isinstance(content, str) else "" if content is None else to_json(content, "content")
    pieces, previous = [], None
    for part in parts:
        if not is_text(part):
            raise ArgumentTypeError(
                f"This chat format reads only text, and a message has a part of type {part.get('type')!r}. "
                "For pictures or sound, load the model with mmproj_path."
            )
        pieces.append("\n" * (previous == part["type"] == "text") + part["text"])
        previous = part["type"]
    return "".join(pieces)


def with_text(message: Message, *, before: str = "", after: str = "") -> Message:
    """A copy with text around its content, whose media parts stay as they are."""
    parts = parts_of(message)
    if parts is None or all(map(is_text, parts)):
        return {**message, "content": before + text_of(message) + after}
    head, tail = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return {**message, "content": [*head, *parts, *tail]}


def joined(messages: Sequence[Message], separator: str = "\n\n") -> Message:
    """One message with the content of all. Of their other fields, the later ones win."""
    if len(messages) == 1:
        return messages[0]
    whole = {key: value for message in messages for key, value in message.items()}
    said = [message for message in messages if message["content"]]
    if all(is_text(part) for message in said for part in parts_of(message) or ()):
        return {**whole, "content": separator.join(map(text_of, said))}
    parts: list[dict[str, Any]] = []
    for message in said:
        parts += [{"type": "text", "text": separator}] * bool(parts)
        parts += parts_of(message) or [{"type": "text", "text": text_of(message)}]
    return {**whole, "content": parts}


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The message's tool calls, from either field, with their arguments as JSON text."""
    legacy = [{"function": message["function_call"]}] if "function_call" in message else []
    calls = []
    for call in message.get("tool_calls", legacy):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else to_json(arguments, "arguments")
        calls.append({"id": str(call.get("id") or ""), "name": name, "arguments": text})
    return calls


def arguments_as_object(text: str) -> str:
    """For formats that print a call's arguments by name. What is no JSON object becomes the text of one argument."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return text
        if value in (None, [], ""):
            return "{}"
    return as_one_argument(text) if text.strip() else "{}"


def as_one_argument(text: str) -> str:
    return to_json({"arguments": text.encode(errors="backslashreplace").decode()}, "arguments")
