"""Events as the dictionaries of OpenAI's completion, chat and embedding APIs."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import accumulate, pairwise
from typing import Any

from .._core.events import Done, Events, Logprobs, Reasoning, Start, Text, Timings, TokenLogprob, ToolCall, Usage
from ..llama_types import CreateEmbeddingResponse

Json = dict[str, Any]
Chunks = Generator[Json, None, None]
# None where no logprobs were asked for.
_Entries = list[TokenLogprob] | None


def closing_if_possible(chunks: Any) -> AbstractContextManager[Any]:
    """For a stream that a program's own code has made."""
    return closing(chunks) if hasattr(chunks, "close") else nullcontext()


def completion_response(events: Events) -> Json:
    start, texts, entries, done = _gather(events)
    choice = _text_choice("".join([text.text for text in texts]), entries, done.reason)
    return _head(start, "text_completion") | {"choices": [choice]} | _usage(done) | timings(done)


def completion_chunks(events: Events, include_usage: bool) -> Chunks:
    entries: _Entries = None
    with closing(events):
        for event in events:
            match event:
                case Start():
                    head = _head(event, "text_completion")
                case Logprobs():
                    entries = list(event.entries)
                case Text():
                    yield head | {"choices": [_text_choice(event.text, entries, None)]}
                case Done():
                    yield head | {"choices": [_text_choice("", None, event.reason)]} | timings(event)
                    if include_usage:
                        yield head | {"choices": []} | _usage(event) | timings(event)


def completion_events(responses: Iterable[Json]) -> Events:
    """The other way: from the chunks, or the one response, that a program's own code has made."""
    reason = response = timed = None
    counted: Json = {}
    with closing_if_possible(responses):
        for number, response in enumerate(responses):
            if number == 0:
                yield Start(response["model"], response["id"], response["created"])
            for choice in response["choices"][:1]:
                if logprobs := choice.get("logprobs"):
                    yield Logprobs(_read_logprobs(logprobs, choice["text"]))
                reason = choice["finish_reason"]
                if choice["text"] or not reason:
                    yield Text(choice["text"])
            counted = response if response.get("usage") else counted
            timed = _read_timings(response) or timed
    if response is not None:
        yield Done(reason or "stop", read_usage(counted), hook_usage=counted.get("usage"), timings=timed)


def chat_response(events: Events) -> Json:
    start, parts, entries, done = _gather(events)
    calls: dict[int, Json] = {}
    for part in parts:
        if isinstance(part, ToolCall) and part.name:
            calls[part.number] = _call(start, part)
        elif isinstance(part, ToolCall):
            calls[part.number]["function"]["arguments"] += part.arguments
    content = "".join([part.text for part in parts if isinstance(part, Text)])
    message: Json = {"role": "assistant", "content": content or (None if calls else "")}
    if reasoning := "".join([part.text for part in parts if isinstance(part, Reasoning)]):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls.values())
        message |= {"function_call": dict(calls[0]["function"])} if start.function_call else {}
    choice = {"index": 0, "message": message, "logprobs": _chat_logprobs(entries), "finish_reason": done.reason}
    return _head(start, "chat.completion") | {"choices": [choice]} | _usage(done) | timings(done)


def chat_chunks(events: Events, include_usage: bool) -> Chunks:
    entries: _Entries = None
    with closing(events):
        for event in events:
            delta: Json = {}
            match event:
                case Start():
                    start, head, delta = event, _head(event, "chat.completion.chunk"), {"role": "assistant"}
                    # llama-cpp-python gives a named tool's deltas every key.
                    blank = dict.fromkeys(("role", "content", "function_call", "tool_calls") * event.only_arguments)
                case Logprobs():
                    entries = [*(entries or ()), *event.entries]
                    continue
                case Text():
                    delta = {"content": event.text}
                case Reasoning():
                    delta = {"reasoning_content": event.text}
                case ToolCall():
                    number, call = event.number, _call(start, event)
                    delta = {"tool_calls": [{"index": number, **call}]}
                    delta |= {"function_call": dict(call["function"])} if start.function_call and not number else {}
            reason = event.reason if isinstance(event, Done) else None
            choice = {"index": 0, "delta": blank | delta, "logprobs": _chat_logprobs(entries), "finish_reason": reason}
            entries = None
            yield head | {"choices": [choice]} | (timings(event) if isinstance(event, Done) else {})
            if include_usage and isinstance(event, Done) and event.usage:
                yield head | {"choices": []} | _usage(event) | timings(event)


def chat_events(responses: Iterable[Json]) -> Events:
    """The other way, likewise. Logprobs are left out."""
    reason = usage = None
    with closing_if_possible(responses):
        for number, response in enumerate(responses):
            if number == 0:
                yield Start(response["model"], dropped_messages=response.get("dropped_messages"))
            for choice in response["choices"][:1]:
                said, reason = choice.get("delta") or choice.get("message") or {}, choice.get("finish_reason") or reason
                yield Reasoning(said.get("reasoning_content") or "")
                yield Text(said.get("content") or "")
                legacy = [{"function": said["function_call"]}] if said.get("function_call") else []
                for place, call in enumerate(said.get("tool_calls") or legacy):
                    arguments, name = (call["function"].get(key) or "" for key in ("arguments", "name"))
                    yield ToolCall(call.get("index", place), arguments, name, call.get("id") or "")
            usage = read_usage(response) or usage
    yield Done("tool_calls" if reason == "function_call" else reason or "stop", usage)


def read_usage(response: Json) -> Usage | None:
    if not (counts := response.get("usage")):
        return None
    cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Usage(counts.get("prompt_tokens", 0), counts.get("completion_tokens", 0), cached)


def embedding_response(vectors: Sequence[Any], n_tokens: int, model: str) -> CreateEmbeddingResponse:
    return {
        "object": "list",
        "data": [{"object": "embedding", "embedding": vector, "index": i} for i, vector in enumerate(vectors)],
        "model": model,
        "usage": {"prompt_tokens": n_tokens, "total_tokens": n_tokens},
    }


def _gather(events: Events) -> tuple[Start, list[Any], _Entries, Done]:
    everything: list[Any] = list(events)
    start, *parts, done = everything
    scored = [part for part in parts if isinstance(part, Logprobs)]
    entries = [entry for part in scored for entry in part.entries] if scored else None
    return start, [part for part in parts if not isinstance(part, Logprobs)], entries, done


def _head(start: Start, kind: str) -> Json:
    prefix = "" if kind == "text_completion" else "chat"
    return {"id": prefix + start.id, "object": kind, "created": start.created, "model": start.model} | dropped(start)


def dropped(start: Start) -> Json:
    """A field of our own, in every format."""
    return {} if start.dropped_messages is None else {"dropped_messages": start.dropped_messages}


def timings(done: Done) -> Json:
    """llama-server's field, with its arithmetic: the first token comes with the prompt, and so costs no step."""
    if (timed := done.timings) is None:
        return {}
    fields: Json = {"cache_n": timed.n_cached}
    for name, count, n_steps, seconds in (
        ("prompt", timed.n_prompt, timed.n_prompt, timed.prompt_seconds),
        ("predicted", timed.n_predicted, max(timed.n_predicted - 1, 0), timed.predicted_seconds),
    ):
        fields[f"{name}_n"], fields[f"{name}_ms"] = count, seconds * 1000
        fields[f"{name}_per_token_ms"] = seconds * 1000 / n_steps if n_steps else 0.0
        fields[f"{name}_per_second"] = n_steps / seconds if seconds else 0.0
    if timed.n_drafted:
        fields |= {"draft_n": timed.n_drafted, "draft_n_accepted": timed.n_accepted}
    return {"timings": fields}


def _read_timings(response: Json) -> Timings | None:
    """None also for a field of that name which a program's own code has filled in its own way."""
    match response.get("timings"):
        case {
            "cache_n": n_cached, "prompt_n": n_prompt, "prompt_ms": float(prompt_ms), "predicted_n": n_predicted,
            "predicted_ms": float(predicted_ms), **rest,
        }:  # fmt: skip
            drafts: Any = rest.get("draft_n", 0), rest.get("draft_n_accepted", 0)
            return Timings(n_cached, n_prompt, prompt_ms / 1000, n_predicted, predicted_ms / 1000, *drafts)
    return None


def _usage(done: Done) -> Json:
    if done.hook_usage or not done.usage:
        return {"usage": done.hook_usage} if done.hook_usage else {}
    n_prompt, n_generated, n_cached = done.usage
    counts = {"prompt_tokens": n_prompt, "completion_tokens": n_generated, "total_tokens": n_prompt + n_generated}
    return {"usage": {**counts, "prompt_tokens_details": {"cached_tokens": n_cached}}}


def _text_choice(text: str, entries: _Entries, reason: str | None) -> Json:
    return {"text": text, "index": 0, "logprobs": _text_logprobs(entries), "finish_reason": reason}


def _text_logprobs(entries: _Entries) -> Json | None:
    if entries is None:
        return None
    return {
        "tokens": [entry.token for entry in entries],
        "text_offset": [entry.offset for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [_by_spelling(entry) for entry in entries],
    }


def _by_spelling(entry: TokenLogprob) -> Json | None:
    if entry.top is None:
        return None
    top: Json = {}
    for data, logprob in entry.top:
        top.setdefault(data.decode(errors="ignore"), logprob)
    return top | {entry.token: entry.logprob}


def _read_logprobs(logprobs: Json, text: str) -> list[TokenLogprob]:
    """These hold no bytes, so a character that spans tokens counts to the last of them, by the offsets."""
    offsets = logprobs.get("text_offset") or list(accumulate(map(len, logprobs["tokens"][:-1]), initial=0))
    parts = [text[start:end] for start, end in pairwise([*(offset - offsets[0] for offset in offsets), None])]
    return [
        TokenLogprob(
            token,
            0,
            logprob,
            [(other.encode(), value) for other, value in (top or {}).items()],
            None if token and not part else part.encode(),
        )
        for token, logprob, top, part in zip(
            logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], parts, strict=False
        )
    ]


def _call(start: Start, event: ToolCall) -> Json:
    if not event.name:
        return {"function": {"arguments": event.arguments}}
    function = {"name": event.name, "arguments": event.arguments}
    return {"id": event.id or f"call__0_{event.name}_{start.id}", "type": "function", "function": function}


def _chat_logprobs(entries: _Entries) -> Json | None:
    if entries is None:
        return None
    content = [
        {
            "token": token,
            "bytes": list(data),
            "logprob": logprob,
            "top_logprobs": [
                {"token": other.decode(errors="ignore"), "logprob": value, "bytes": list(other)}
                for other, value in top or ()
            ],
        }
        for token, _, logprob, top, data in entries
        if data is not None
    ]
    return {"content": content, "refusal": None}
