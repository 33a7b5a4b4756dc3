"""Text completions, whole or in chunks, in the shapes of OpenAI's chat API."""

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Json = dict[str, Any]


@contextmanager
def closing_stream(chunks: Iterable[Any]) -> Iterator[None]:
    try:
        yield
    finally:
        if close := getattr(chunks, "close", None):
            close()


def chat_logprobs(*parts: Json | None) -> Json | None:
    """The logprobs of one or more consecutive pieces of a completion."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    content = [
        {
            "token": token,
            "bytes": None,
            "logprob": logprob,
            "top_logprobs": [{"token": text, "logprob": value, "bytes": None} for text, value in (top or {}).items()],
        }
        for part in given
        for token, logprob, top in zip(part["tokens"], part["token_logprobs"], part["top_logprobs"], strict=False)
    ]
    return {"content": content, "refusal": None}


def _envelope(source: Json, kind: str, choices: list[Json]) -> Json:
    found = {"id": "chat" + source["id"], "object": kind, "created": source["created"], "model": source["model"]}
    return {**found, "choices": choices}


def chat_response(completion: Json, message: Json, finish_reason: str | None) -> Json:
    choice = {
        "index": 0,
        "message": {"role": "assistant", **message},
        "logprobs": chat_logprobs(completion["choices"][0]["logprobs"]),
        "finish_reason": finish_reason,
    }
    return {**_envelope(completion, "chat.completion", [choice]), "usage": completion["usage"]}


def chat_chunk(chunk: Json, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
    return _envelope(chunk, "chat.completion.chunk", [choice])


def usage_chunk(chunk: Json) -> Json:
    return {**_envelope(chunk, "chat.completion.chunk", []), "usage": chunk["usage"]}


def call_delta(index: int, function: Json, call_id: str | None) -> Json:
    """One entry of a delta's `tool_calls`. Only a call's first has its id."""
    return {"index": index, **({"id": call_id, "type": "function"} if call_id else {}), "function": function}


def convert_completion_to_chat(completion_or_chunks: Any, stream: bool = False) -> Any:
    """The completion's text as the assistant's content."""
    if stream:
        return _content_chunks(completion_or_chunks)
    choice = completion_or_chunks["choices"][0]
    return chat_response(completion_or_chunks, {"content": choice["text"]}, choice["finish_reason"])


def _content_chunks(chunks: Iterable[Json]) -> Generator[Json, None, None]:
    with closing_stream(chunks):
        for number, chunk in enumerate(chunks):
            if number == 0:
                yield chat_chunk(chunk, {"role": "assistant"})
            if not chunk["choices"]:
                yield usage_chunk(chunk)
                continue
            choice = chunk["choices"][0]
            delta = {"content": choice["text"]} if choice["text"] or choice["finish_reason"] is None else {}
            yield chat_chunk(chunk, delta, chat_logprobs(choice["logprobs"]), choice["finish_reason"])


def convert_completion_to_chat_function(tool_name: str, completion_or_chunks: Any, stream: bool) -> Any:
    """The completion's text as the arguments of one call of `tool_name`."""
    if stream:
        return _call_chunks(tool_name, completion_or_chunks)
    choice = completion_or_chunks["choices"][0]
    function = {"name": tool_name, "arguments": choice["text"]}
    call = {"id": _forced_id(tool_name, completion_or_chunks), "type": "function", "function": dict(function)}
    message = {"content": None, "function_call": function, "tool_calls": [call]}
    return chat_response(completion_or_chunks, message, call_ending(choice["finish_reason"], choice["text"]))


def _forced_id(tool_name: str, completion: Json) -> str:
    return f"call__0_{tool_name}_{completion['id']}"


def call_ending(finish_reason: str, last_arguments: str) -> str:
    """The finish_reason of a reply with calls. One that was cut short keeps its own, as its arguments are broken."""
    try:
        json.loads(last_arguments)
    except (ValueError, RecursionError):
        return finish_reason
    return "tool_calls" if finish_reason == "stop" else finish_reason


def _call_chunks(tool_name: str, chunks: Iterable[Json]) -> Generator[Json, None, None]:
    blank = dict.fromkeys(("role", "content", "function_call", "tool_calls"))
    pieces = []
    with closing_stream(chunks):
        for number, chunk in enumerate(chunks):
            if not chunk["choices"]:
                yield usage_chunk(chunk)
                continue
            choice = chunk["choices"][0]
            pieces.append(choice["text"])
            function, call_id = {"arguments": choice["text"]}, None
            if number == 0:
                yield chat_chunk(chunk, {**blank, "role": "assistant"})
                function, call_id = {"name": tool_name, **function}, _forced_id(tool_name, chunk)
            delta = {**blank, "function_call": dict(function), "tool_calls": [call_delta(0, function, call_id)]}
            yield chat_chunk(chunk, delta, chat_logprobs(choice["logprobs"]))
            if choice["finish_reason"]:
                yield chat_chunk(chunk, dict(blank), None, call_ending(choice["finish_reason"], "".join(pieces)))
