"""Anthropic's Messages API: a request as the keywords of a chat, and events as a message."""

import json
import re
import secrets
from contextlib import closing
from typing import Any

from .._chat.messages import as_dict, require_text, to_json
from .._core.events import Done, Events, Start, Usage
from .._errors import InvalidArgumentError
from .._native.params import whole_number
from .blocks import Block, Closed, Grew, Opened, in_blocks
from .openai import Chunks, Json
from .transcript import (
    Content,
    Transcript,
    chat_tool,
    named_tool,
    objects,
    picture_part,
    text_part,
    thinking_keywords,
    unsupported,
)

# Claude Code puts it first, and changes it with each request, which would leave no prefix to reuse.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: \w+=[^;\s]*;)*\s*")
# Some clients drop thoughts that have no signature. Ours is never checked.
_SIGNATURE = "unsigned"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def chat_keywords(request: Json) -> Json:
    """All that decides the prompt."""
    transcript = Transcript()
    for part in _content(request["system"], "system"):
        if part["type"] != "text":
            raise InvalidArgumentError("system takes only text.")
        if text := _BILLING_HEADER.sub("", part["text"]):
            transcript.say("system", [text_part(text)])
    for given, where in objects(request["messages"], "messages"):
        _read_message(given, where, transcript)
    messages = transcript.messages()
    prefill = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    if prefill and not messages[-1]["content"]:
        prefill, messages = False, messages[:-1]
    if not messages:
        raise InvalidArgumentError("messages is empty.")

    tools = []
    for tool, where in objects(request["tools"], "tools"):
        if tool.get("type") not in (None, "custom"):
            raise unsupported(tool, where, "tools with an input_schema")
        tools.append(chat_tool(tool, "input_schema", where))
    choice = request["tool_choice"]
    kind = require_text(choice, "type", "tool_choice")
    if kind not in (*_CHOICES, "tool"):
        raise unsupported(choice, "tool_choice", "auto, any, tool and none")

    return _thinking(request["thinking"], request["output_config"]) | {
        "messages": messages,
        "assistant_prefill": prefill,
        "tools": tools or None,
        "tool_choice": named_tool(choice) if kind == "tool" else _CHOICES[kind] if tools or kind == "any" else None,
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        "response_format": _response_format(request["output_config"].get("format") or request["output_format"]),
    }


def _read_message(given: Json, where: str, transcript: Transcript) -> None:
    role, content = require_text(given, "role", where), given.get("content")
    if role not in ("user", "assistant", "system"):
        raise InvalidArgumentError(f"The role of {where} must be one of user, assistant, system, not {role!r}.")
    said: Content = []
    for block, place in objects([text_part(content)] if isinstance(content, str) else content, f"{where}.content"):
        match role, block.get("type"):
            case "assistant", "thinking":
                transcript.think(require_text(block, "thinking", place))
            case "assistant", "redacted_thinking":
                pass  # only Anthropic can read it
            case "assistant", "tool_use":
                arguments = to_json(as_dict(block.get("input"), f"{place}.input"), f"{place}.input")
                transcript.call(require_text(block, "id", place), require_text(block, "name", place), arguments)
            case "user", "tool_result":
                result = _content(block.get("content") or "", f"{place}.content")
                # Templates have no field for it.
                failed = [text_part("Error:")] if block.get("is_error") else []
                transcript.result(require_text(block, "tool_use_id", place), failed + result, place)
            case _, "thinking" | "redacted_thinking" | "tool_use" | "tool_result":
                raise InvalidArgumentError(f"{place} is a {block['type']} block, which the {role} cannot send.")
            case _:
                said += _parts(block, place)
    # Last, since nothing may stand between a call and its result.
    if said:
        transcript.say(role, said)


def _content(given: Any, where: str) -> Content:
    if isinstance(given, str):
        return [text_part(given)]
    return [part for block, place in objects(given, where) for part in _parts(block, place)]


def _parts(block: Json, where: str) -> Content:
    if (kind := block.get("type")) == "text":
        return [text_part(require_text(block, "text", where))]
    if kind not in ("image", "document"):
        raise unsupported(block, where, "text, image, document, thinking, tool_use and tool_result")
    source = as_dict(block.get("source"), place := f"{where}.source")
    if kind == "image":
        if source.get("type") == "base64":
            return [picture_part(f"data:;base64,{require_text(source, 'data', place)}")]
        if source.get("type") == "url":
            return [picture_part(require_text(source, "url", place))]
        raise unsupported(source, place, "base64 and url")
    heading = [text_part(require_text(block, key, where)) for key in ("title", "context") if block.get(key)]
    if source.get("type") == "text":
        return [*heading, text_part(require_text(source, "data", place))]
    if source.get("type") == "content":
        return heading + _content(source.get("content"), f"{place}.content")
    raise unsupported(source, place, "documents as text or content, and no PDF")


def _thinking(thinking: Json | None, output_config: Json) -> Json:
    effort = require_text(output_config, "effort", "output_config") if output_config.get("effort") else None
    if thinking is None:
        return thinking_keywords(None, effort)
    match thinking.get("type"):
        case "enabled":
            budget = whole_number("thinking.budget_tokens", thinking.get("budget_tokens"), 0)
            return thinking_keywords(True, effort, budget)
        case "adaptive" | "between_tools" | "disabled":
            return thinking_keywords(thinking["type"] != "disabled", effort)
    raise unsupported(thinking, "thinking", "enabled, adaptive, between_tools and disabled")


def _response_format(given: Any) -> Json | None:
    if given is None:
        return None
    if (wanted := as_dict(given, "output_config.format")).get("type") != "json_schema":
        raise unsupported(wanted, "output_config.format", "json_schema")
    return {"type": "json_object", "schema": as_dict(wanted.get("schema"), "output_config.format.schema")}


def message(events: Events, request: Json) -> Json:
    """`request` has the `max_tokens` and the `stop_sequences`, by which the ending is named."""
    start, *steps, done = in_blocks(events)
    assert isinstance(start, Start)
    assert isinstance(done, Done)
    content = [_block(step.block) for step in steps if isinstance(step, Closed)]
    return _head(start) | {"content": content, **_ending(done, request), "usage": _usage(done.usage)}


def message_chunks(events: Events, request: Json) -> Chunks:
    with closing(in_blocks(events)) as steps:
        for step in steps:
            match step:
                case Start():
                    yield {"type": "message_start", "message": _head(step)}
                case Opened(block):
                    opened = _block(block) | ({"signature": ""} if block.kind == "reasoning" else {})
                    yield {"type": "content_block_start", "index": block.index, "content_block": opened}
                case Grew(block, text):
                    kind, key = _DELTAS[block.kind]
                    yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
                case Closed(block):
                    if block.kind == "reasoning":
                        delta = {"type": "signature_delta", "signature": _SIGNATURE}
                        yield {"type": "content_block_delta", "index": block.index, "delta": delta}
                    yield {"type": "content_block_stop", "index": block.index}
                case Done():
                    yield {"type": "message_delta", "delta": _ending(step, request), "usage": _usage(step.usage)}
                    yield {"type": "message_stop"}


def _head(start: Start) -> Json:
    head = {"id": f"msg_{secrets.token_hex(16)}", "type": "message", "role": "assistant", "model": start.model}
    return {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(start.usage)}


def _block(block: Block) -> Json:
    if block.kind == "text":
        return text_part(block.text)
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    # A model can write the escape of half a surrogate pair, which no response can carry.
    arguments = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(block.arguments() or {}, ensure_ascii=False))
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(arguments)}


def _ending(done: Done, request: Json) -> Json:
    reason, stop, most = "end_turn", None, request["max_tokens"]
    if done.reason == "tool_calls":
        reason = "tool_use"
    elif done.reason == "length" and done.usage and (most is None or done.usage.completion_tokens < most):
        reason = "model_context_window_exceeded"
    elif done.reason in ("length", "abort"):
        reason = "max_tokens"
    elif done.stop in request["stop_sequences"]:  # and not one of the template's own
        reason, stop = "stop_sequence", done.stop
    return {"stop_reason": reason, "stop_sequence": stop}


def _usage(usage: Usage | None) -> Json:
    n_prompt, n_generated, n_cached = usage or Usage()
    # Here the three kinds of input add up to the prompt.
    counts = {"input_tokens": n_prompt - n_cached, "cache_read_input_tokens": n_cached}
    return counts | {"cache_creation_input_tokens": 0, "output_tokens": n_generated}
