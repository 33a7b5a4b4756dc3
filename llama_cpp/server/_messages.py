"""/v1/messages and /v1/messages/count_tokens: their bodies and their work."""

from typing import Any, ClassVar

from pydantic import Field

from .._call import Call
from .._compat.chat import preview, reply_events
from .._wire import anthropic
from ._apis import Json
from ._queue import Loaded
from ._work import with_sampling, without_content
from .types import _AgentRequest, _example, _List, _Object

_QUESTION = [{"role": "user", "content": "Name three rivers."}]


class CountTokensRequest(_AgentRequest):
    model_config = _example(messages=_QUESTION)
    lacking: ClassVar = {
        "compaction": "Ask the model for a summary",
        "container": "Run code in a tool of your own",
        "mcp_servers": "Call them from the client, as tools",
        "thread": "Send the whole conversation",
    }

    messages: _List[_Object]
    """If the last is the assistant's, the reply continues it."""
    system: str | _List[_Object] = ""
    tools: _List[_Object] = Field(default=[])
    """Tools with an input_schema."""
    tool_choice: _Object = Field(default={"type": "auto"})
    thinking: _Object | None = None
    """By default the template decides."""
    output_config: _Object = Field(default={})
    """Its format is a json_schema for the answer. Its effort is given to the template."""
    output_format: _Object | None = None
    """The older name of output_config.format."""


class MessageRequest(CountTokensRequest):
    model_config = _example(messages=_QUESTION, max_tokens=64)

    max_tokens: int | None = Field(default=None, ge=0)
    """By default the answer may fill the context. With 0 the prompt is only read, for later requests to reuse."""
    stop_sequences: _List[str] = Field(default=[])
    stream: bool = False


def create_message(body: MessageRequest, loaded: Loaded, call: Call) -> Any:
    request = dict(body)
    keywords = with_sampling(anthropic.chat_keywords(request), body, loaded)
    keywords |= {"stream": body.stream, "stop": body.stop_sequences, "max_tokens": body.max_tokens}
    if body.max_tokens == 0:
        events = without_content(reply_events(loaded.llama, keywords | {"max_tokens": 1}, call))
    else:
        events = reply_events(loaded.llama, keywords, call)
    return (anthropic.message_chunks if body.stream else anthropic.message)(events, request)


def count_message_tokens(body: CountTokensRequest, loaded: Loaded, call: Call) -> Json:
    keywords = with_sampling(anthropic.chat_keywords(dict(body)), body, loaded)
    return {"input_tokens": preview(loaded.llama, keywords, call).n_tokens}
