"""Repairs for the few real templates that fail on valid tools or on a valid history."""

import hashlib
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..._errors import ChatTemplateError
from ..messages import Message, arguments_as_object, calls_of, text_of, to_json, with_text
from .jinja import BYTE_ORDER_MARK, needs_tool_list, render, strftime_now

_THOUGHTS = "<|channel|>analysis<|message|>"
_CHANNELS = re.compile(
    r"(?:<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>|(?=<\|start\|>)|\Z))?"
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>final<\|message\|>)?",
    re.DOTALL,
)


def repaired_source(source: str) -> str:
    """For llama.cpp's Jinja."""
    # Command R+ means an array's "items", and gets the method of that name.
    source = source.replace("_type(json_spec.items)", "_type(json_spec['items'])")
    # MiniCPM5 prints an argument as it is, which gives nothing for an object.
    nested = "param_value | tojson if param_value is iterable and param_value is not string"
    source = source.replace("{{- param_value }}", f"{{{{- {nested} else param_value }}}}")
    return source.lstrip(BYTE_ORDER_MARK)


def needed_variables(source: str, tools: Any, functions: Any) -> dict[str, Any]:
    """Those without which Jinja2 cannot render the template."""
    if "Today is ' + datetime" in source:  # FireFunction, which reads its tools as text
        listing = functions if isinstance(functions, str) else to_json(functions or tools or [], "tools")
        return {"functions": listing, "datetime": strftime_now("%b %d %Y")}
    return {"tools": []} if tools is None and needs_tool_list(source) else {}


@lru_cache(maxsize=16)
def python_words(source: str) -> frozenset[str]:
    """Those of None, True and False that the template prints for an argument, as its model has learnt to."""

    def prompt(arguments: dict[str, Any]) -> str:
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        variables = {"bos_token": "", "eos_token": "", "strftime_now": strftime_now}
        return render(source, messages=messages, **variables, **needed_variables(source, None, None))

    with suppress(ChatTemplateError):
        plain, shown = prompt({"a": "a"}), prompt({"a": None, "b": True, "c": False})
        return frozenset(word for word in ("None", "True", "False") if shown.count(word) > plain.count(word))
    return frozenset()


def accepted_history(source: str, messages: list[Message]) -> list[Message]:
    if f'"{_THOUGHTS}" in message.content' in source:
        return [_without_channels(message) for message in messages]
    if "IDs should be alphanumeric strings with length 9" in source:
        return [_with_short_ids(message) for message in messages]
    if "missing a thinking field" in source:  # K2 Horizon, which takes an empty one
        return [{"reasoning": "", **message} if message["role"] == "assistant" else message for message in messages]
    if "List of tools: " in source and "tool_calls" not in source:
        return [_with_calls_in_content(message) for message in messages]
    return messages


def _with_calls_in_content(message: Message) -> Message:
    """The first templates of LFM2 expect a reply as the model wrote it."""

    def written(call: dict[str, str]) -> str:
        arguments = json.loads(arguments_as_object(call["arguments"]))
        pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items()]
        return f"{call['name']}({', '.join(pairs)})"

    if not (calls := calls_of(message)):
        return message
    words = {key: value for key, value in message.items() if key not in ("tool_calls", "function_call")}
    return with_text(words, after=f"<|tool_call_start|>[{', '.join(map(written, calls))}]<|tool_call_end|>")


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
