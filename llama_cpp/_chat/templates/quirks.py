"""Repairs for the few real templates that fail on valid tools or on a valid history."""

import hashlib
import re

from ..messages import Message, text_of

_THOUGHTS = "<|channel|>analysis<|message|>"
_CHANNELS = re.compile(
    r"(?:<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>|(?=<\|start\|>)|\Z))?"
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>final<\|message\|>)?",
    re.DOTALL,
)


def repaired_source(source: str) -> str:
    """Command R+ means an array's "items" and gets the method of that name, on which llama.cpp's Jinja fails."""
    return source.replace("_type(json_spec.items)", "_type(json_spec['items'])")


def accepted_history(source: str, messages: list[Message]) -> list[Message]:
    if f'"{_THOUGHTS}" in message.content' in source:
        return [_without_channels(message) for message in messages]
    if "IDs should be alphanumeric strings with length 9" in source:
        return [_with_short_ids(message) for message in messages]
    return messages


def _without_channels(message: Message) -> Message:
    """gpt-oss refuses a reply of its own in which the thoughts were left in the content."""
    text = text_of(message) if message["role"] == "assistant" else ""
    if not (head := _CHANNELS.match(text)) or not head[0]:
        return message
    return {**({"reasoning_content": head[1]} if head[1] else {}), **message, "content": text[head.end() :]}


def _with_short_ids(message: Message) -> Message:
    """Mistral refuses the ids that other providers and programs make."""

    def short(given: object) -> str:
        text = str(given)
        return text if len(text) == 9 else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    message = dict(message)
    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [{**call, "id": short(call["id"])} if call.get("id") else call for call in calls]
    return message
