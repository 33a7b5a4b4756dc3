"""/v1/responses: its body, its work, and what it asks of the store."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator
from pydantic_core import from_json, to_json

from .._call import Call
from .._compat.chat import reply_events
from .._wire import responses
from ._apis import Json
from ._failures import Failure
from ._json import encode
from ._queue import Loaded
from ._store import ResponseStore, Stored
from ._work import with_sampling
from .types import _AgentRequest, _example, _List, _Object

_REPEATED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"),
    *("store", "temperature", "text", "tool_choice", "tools", "top_p"),
}


class ResponseRequest(_AgentRequest):
    model_config = _example(input="Name three rivers.", max_output_tokens=64)
    lacking: ClassVar = {
        "background": "Stream the response, or wait for it",
        "conversation": "Use previous_response_id",
        "prompt": "Send its text as instructions and input",
        "top_logprobs": "/v1/chat/completions gives them",
    }

    input: str | _List[_Object] = Field(default=[])
    """A text, or items: message, reasoning, function_call, function_call_output and item_reference."""
    instructions: str | None = None
    """The system message. It is not taken over from the previous response."""
    previous_response_id: str | None = None
    """Continue the conversation of this stored response."""
    store: bool = True
    """Keep the response, to be fetched or continued."""
    stream: bool = False
    max_output_tokens: int | None = Field(default=None, ge=1)
    """By default the answer may fill the context."""
    tools: _List[_Object] = Field(default=[])
    """Function tools."""
    tool_choice: Literal["auto", "required", "none"] | _Object = "auto"
    parallel_tool_calls: bool = True
    text: _Object = Field(default={"format": {"type": "text"}})
    """Its format may be json_object or json_schema."""
    reasoning: _Object = Field(default={})
    """Its effort is given to the template, and none turns thinking off."""
    metadata: dict[str, str] = Field(default={})
    """Comes back in the response."""
    include: _List[str] = Field(default=[])
    """Has no effect."""

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("only /v1/chat/completions gives logprobs")
        return include


def not_found(response_id: str, code: str = "response_not_found", param: str | None = None) -> Failure:
    message = f"{response_id!r} was not found. It was never stored, or has been deleted, or has expired."
    return Failure(404, message, code, param=param)


def earlier_turns(store: ResponseStore, body: ResponseRequest) -> tuple[bytes, ...]:
    if body.previous_response_id is None:
        return ()
    if stored := store.get(body.previous_response_id):
        return stored.turns
    raise not_found(body.previous_response_id, "previous_response_not_found", "previous_response_id")


def create_response(
    body: ResponseRequest, store: ResponseStore, earlier: tuple[bytes, ...], loaded: Loaded, call: Call
) -> Any:
    repeated = {name: getattr(body, name) for name in sorted(_REPEATED)}
    items = (
        [{"role": "user", "content": body.input}] if isinstance(body.input, str) else [*_resolved(store, body.input)]
    )
    keywords = responses.chat_keywords(repeated, [item for turn in earlier for item in from_json(turn)], items)
    events = reply_events(loaded.llama, with_sampling(keywords, body, loaded) | {"stream": body.stream}, call)

    def count_tokens(text: str) -> int:
        return len(loaded.llama.tokenize(text.encode(), add_bos=False))

    def kept(response: Json) -> Json:
        turns = (*earlier, to_json([*items, *response["output"]]))
        fits = body.store and store.put(response["id"], Stored(encode(response), turns))
        return response | {"store": fits}

    def chunks() -> Iterator[Json]:
        with closing(responses.response_chunks(events, repeated, count_tokens)) as stream:
            for chunk in stream:
                # Before the client learns of the end, since it may go on at once.
                is_last = chunk["type"] in ("response.completed", "response.incomplete")
                yield chunk | {"response": kept(chunk["response"])} if is_last else chunk

    if body.stream:
        return chunks()
    response = responses.response(events, repeated, count_tokens)
    return response if call.cancelled else kept(response)


def _resolved(store: ResponseStore, items: list[Json]) -> Iterator[Json]:
    """The items, with stored output in place of each reference to it."""

    @cache
    def output_of(response_id: str) -> dict[str, Json]:
        stored = store.get(response_id)
        return {item["id"]: item for item in from_json(stored.response)["output"]} if stored else {}

    seen = set()
    for item in items:
        if item.get("type") not in ("item_reference", None) or "role" in item or "id" not in item:
            yield item
            continue
        item_id = str(item["id"])
        if item_id in seen:  # or a small body could name gigabytes
            raise Failure(400, f"input refers to {item_id!r} twice.", param="input")
        seen.add(item_id)
        if not (found := output_of(responses.response_id_of(item_id)).get(item_id)):
            raise not_found(item_id, "item_not_found", "input")
        yield found
