"""Gathers the items or blocks of a request into chat messages, and reads the fields that both APIs share."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from .._chat.messages import Message, as_dict, as_list, require_text
from .._errors import InvalidArgumentError

Json = dict[str, Any]
Content = list[Json]


class Transcript:
    """Whatever one role says in a row is one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._calls: dict[str, tuple[int, str]] = {}  # by id: the call's number in its turn, and the tool

    def say(self, role: str, content: Content) -> None:
        self._turn_of(role)["content"] += content

    def think(self, text: str) -> None:
        if text:
            self._turn_of("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        calls = self._turn_of("assistant").setdefault("tool_calls", [])
        self._calls[call_id] = len(calls), name
        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, content: Content, where: str) -> None:
        if call_id not in self._calls:
            raise InvalidArgumentError(f"{where} is the result of the call {call_id!r}, but none before has that id.")
        number, name = self._calls[call_id]
        message = {"role": "tool", "tool_call_id": call_id, "name": name, "content": content, "number": number}
        self._messages.append(message)

    def messages(self) -> list[Message]:
        """Most templates print no ids, so results are put in the order of their calls."""
        runs = groupby(self._messages, lambda message: message["role"] == "tool")
        return [_finished(message) for _, run in runs for message in sorted(run, key=lambda m: m.get("number", 0))]

    def _turn_of(self, role: str) -> Message:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def _finished(gathered: Message) -> Message:
    message = {key: value for key, value in gathered.items() if key != "number"}
    if all(part["type"] == "text" for part in message["content"]):
        message["content"] = "\n".join(part["text"] for part in message["content"] if part["text"])
    if "reasoning_content" in message:
        message["reasoning_content"] = "\n".join(message["reasoning_content"])
    return message


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def picture_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def objects(given: Any, where: str) -> Iterator[tuple[Json, str]]:
    """Each object of a list, with its place for error messages."""
    for index, item in enumerate(as_list(given, where)):
        yield as_dict(item, f"{where}[{index}]"), f"{where}[{index}]"


def unsupported(owner: Json, where: str, supported: str) -> InvalidArgumentError:
    kind = owner.get("type")
    return InvalidArgumentError(f"{where} has the type {kind!r}, which this server lacks. It takes {supported}.")


def chat_tool(tool: Json, schema_key: str, where: str) -> Json:
    function = {"name": require_text(tool, "name", where), "description": tool.get("description")}
    function["parameters"] = tool.get(schema_key)
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def named_tool(choice: Json) -> Json:
    return {"type": "function", "function": {"name": require_text(choice, "name", "tool_choice")}}


def thinking_keywords(enabled: bool | None, effort: str | None, budget: int | None = None) -> Json:
    """With `enabled` None the template decides. A budget of 0 also stops a model whose template has no switch."""
    variables = {"enable_thinking": enabled, "reasoning_effort": effort}
    return {
        "reasoning_budget": 0 if enabled is False else budget,
        "chat_template_kwargs": {name: value for name, value in variables.items() if value is not None},
    }
