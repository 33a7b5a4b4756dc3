"""OpenAI's Responses API: a request as the keywords of a chat, and events as a response."""

import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import Any

from .._chat.messages import as_dict, require_text
from .._core.events import Done, Events, Start, Usage
from .._errors import InvalidArgumentError
from .blocks import Block, Closed, Grew, Opened, in_blocks
from .openai import Chunks, Json, dropped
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

_ROLES = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMED_AS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def chat_keywords(request: Json, earlier: Iterable[Json], items: Iterable[Json]) -> Json:
    """`earlier` are the items of the previous responses, and `items` the request's own."""
    transcript = Transcript()
    if request["instructions"]:
        transcript.say("system", [text_part(request["instructions"])])
    for item, where in (*objects(earlier, "previous_response_id"), *objects(items, "input")):
        _read_item(item, where, transcript)
    if not (messages := transcript.messages()):
        raise InvalidArgumentError("input is empty.")

    tools = []
    for tool, where in objects(request["tools"], "tools"):
        if tool.get("type") != "function":
            raise unsupported(tool, where, "function tools")
        tools.append(chat_tool(tool, "parameters", where))
    choice = request["tool_choice"]
    if isinstance(choice, dict):
        choice = _chosen(choice, tools)

    effort = request["reasoning"].get("effort")
    if effort is not None:
        require_text(request["reasoning"], "effort", "reasoning")
    thinks = None if effort is None else effort != "none"
    return thinking_keywords(thinks, effort if thinks else None) | {
        "messages": messages,
        "tools": tools or None,
        "tool_choice": choice if tools or choice not in ("auto", "none") else None,
        "parallel_tool_calls": request["parallel_tool_calls"],
        "response_format": _response_format(request["text"]),
        "max_tokens": request["max_output_tokens"],
        "overflow": "drop_oldest" if request["truncation"] == "auto" else None,
    }


def _read_item(item: Json, where: str, transcript: Transcript) -> None:
    match item.get("type") or "message":
        case "message":
            if (role := require_text(item, "role", where)) not in _ROLES:
                raise InvalidArgumentError(f"The role of {where} must be one of {', '.join(_ROLES)}, not {role!r}.")
            transcript.say(_ROLES[role], _content(item.get("content"), f"{where}.content"))
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            for part, place in objects(item.get(key) or (), f"{where}.{key}"):
                transcript.think(require_text(part, "text", place))
        case "function_call":
            transcript.call(*(require_text(item, key, where) for key in ("call_id", "name", "arguments")))
        case "function_call_output":
            output = _content(item.get("output"), f"{where}.output")
            transcript.result(require_text(item, "call_id", where), output, where)
        case _:
            raise unsupported(item, where, "message, reasoning, function_call, function_call_output and item_reference")


def _content(given: Any, where: str) -> Content:
    if isinstance(given, str):
        return [text_part(given)]
    content = []
    for part, place in objects(given, where):
        match part.get("type"):
            case "input_text" | "output_text":
                content.append(text_part(require_text(part, "text", place)))
            case "refusal":
                content.append(text_part(require_text(part, "refusal", place)))
            case "input_image":
                content.append(picture_part(require_text(part, "image_url", place)))
            case _:
                raise unsupported(part, place, "input_text, output_text, refusal and input_image")
    return content


def _chosen(choice: Json, tools: list[Json]) -> Json:
    if choice.get("type") == "function":
        return named_tool(choice)
    if choice.get("type") != "allowed_tools":
        raise unsupported(choice, "tool_choice", "function and allowed_tools")
    known, allowed = {tool["function"]["name"] for tool in tools}, []
    for tool, where in objects(choice.get("tools"), "tool_choice.tools"):
        if tool.get("type", "function") != "function":
            raise unsupported(tool, where, "function tools")
        if (name := require_text(tool, "name", where)) not in known:
            raise InvalidArgumentError(f"tool_choice allows {name!r}, which is not in tools.")
        allowed.append(named_tool(tool))
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": allowed}}


def _response_format(text: Json) -> Json | None:
    wanted = as_dict(text.get("format") or {"type": "text"}, "text.format")
    match wanted.get("type"):
        case "text":
            return None
        case "json_object":
            return {"type": "json_object"}
        case "json_schema":
            return {"type": "json_object", "schema": as_dict(wanted.get("schema"), "text.format.schema")}
    raise unsupported(wanted, "text.format", "text, json_object and json_schema")


def response_id_of(item_id: str) -> str:
    """An output item's id holds that of its response, so that a store needs no index of items."""
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


def response(events: Events, repeated: Json, count_tokens: Callable[[str], int]) -> Json:
    """`repeated` are the request's fields that a response repeats. `count_tokens` measures the thoughts."""
    whole: Json = deque(response_chunks(events, repeated, count_tokens), maxlen=1)[0]["response"]
    return whole


def response_chunks(events: Events, repeated: Json, count_tokens: Callable[[str], int]) -> Chunks:
    key, numbers = secrets.token_hex(16), count()
    output: list[Json] = []
    n_reasoning = 0

    def chunk(kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

    def about(block: Block) -> Json:
        place = {"item_id": _item_id(block, key), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def streamed(block: Block, stage: str, **fields: Any) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        return chunk(f"{_STREAMED_AS[block.kind]}.{stage}", **about(block), **fields, **logprobs)

    def opening(block: Block) -> Iterator[Json]:
        yield chunk("output_item.added", output_index=block.index, item=_item(block, key, "in_progress"))
        if block.kind != "call":
            yield chunk("content_part.added", **about(block), part=_part(block))

    def ending(block: Block, cut: bool) -> Iterator[Json]:
        if block.kind == "call":
            cut = block.arguments() is None
            yield streamed(block, "done", name=block.name, arguments=block.text)
        else:
            yield streamed(block, "done", text=block.text)
            yield chunk("content_part.done", **about(block), part=_part(block))
        output.append(_item(block, key, "incomplete" if cut else "completed"))
        yield chunk("output_item.done", output_index=block.index, item=output[-1])

    with closing(in_blocks(events)) as steps:
        for step in steps:
            match step:
                case Start():
                    head = {"id": f"resp_{key}", "object": "response", "created_at": step.created, "model": step.model}
                    head |= {"status": "in_progress", "output": [], **repeated, **dropped(step)}
                    head |= dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
                    yield chunk("created", response=head)
                    yield chunk("in_progress", response=head)
                case Opened(block):
                    yield from opening(block)
                case Grew(block, text):
                    yield streamed(block, "delta", delta=text)
                case Closed(block, cut):
                    n_reasoning += count_tokens(block.text) if block.kind == "reasoning" else 0
                    yield from ending(block, cut)
                case Done():
                    if step.reason in ("length", "abort"):
                        end: Json = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
                    else:
                        end = {"status": "completed", "completed_at": int(time.time())}
                        # Agents ask again until they get a message or a call.
                        if all(item["type"] == "reasoning" for item in output):
                            yield from opening(empty := Block(len(output), "text"))
                            yield from ending(empty, False)
                    usage = step.usage and _usage(step.usage, n_reasoning)
                    yield chunk(end["status"], response=head | end | {"output": output, "usage": usage})


def _item_id(block: Block, key: str) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{key}_{block.index}"


def _item(block: Block, key: str, status: str) -> Json:
    item = {"id": _item_id(block, key), "status": status}
    if block.kind == "call":
        return item | {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
    content = [] if status == "in_progress" else [_part(block)]
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": content}
    return {**item, "type": "message", "role": "assistant", "content": content}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: Usage, n_reasoning: int) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": min(n_reasoning, usage.completion_tokens)},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
