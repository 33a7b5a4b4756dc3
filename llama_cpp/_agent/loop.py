"""The loop of replies and tool calls. It does neither itself, so that `Llama` and `AsyncLlama` can both drive it."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from .._call import Call
from .._chat.messages import as_list
from .._errors import ArgumentTypeError, IncompleteReplyError, LlamaError, RoundLimitError
from .._native.log import warn_of_loss
from .._native.params import whole_number
from .answers import only_choice, refuse_options
from .functions import FunctionTool

Json = dict[str, Any]


class ToolLoop:
    def __init__(self, messages: Any, tools: Any, max_rounds: int, options: Mapping[str, Any], call: Call) -> None:
        refuse_options("run_tools", options, "functions", "function_call", "grammar", "assistant_prefill")
        functions = as_list(tools, "tools")
        if not all(map(callable, functions)):
            raise ArgumentTypeError("run_tools calls its tools, so each must be a function, not a schema.")
        offered = list(map(FunctionTool, functions))
        self._tools, self._call = {tool.name: tool for tool in offered}, call
        self._options = {**options, "tools": [tool.definition for tool in offered] or None}
        self._max_rounds = whole_number("max_rounds", max_rounds, 1)
        self.messages = as_list(messages, "messages")

    def run(self, ask: Callable[..., Json]) -> list[Any]:
        with self._keeping_messages():
            for keywords in self._rounds():
                calls = self._read(ask(**keywords))
                for call in calls:
                    self._call.raise_if_cancelled()
                    result = self._result(call)
                    if inspect.iscoroutine(result):
                        result.close()
                        raise ArgumentTypeError(f"The tool {call['function']['name']} is async. Use AsyncLlama.")
                    self._answer(call, result)
                if not calls:
                    break
        return self.messages

    async def run_async(self, ask: Callable[..., Awaitable[Json]]) -> list[Any]:
        with self._keeping_messages():
            for keywords in self._rounds():
                calls = self._read(await ask(**keywords))
                for call in calls:
                    self._call.raise_if_cancelled()
                    result = await asyncio.to_thread(self._result, call)
                    try:
                        result = await result if inspect.isawaitable(result) else result
                    except Exception as error:
                        result = _as_result(error)
                    self._answer(call, result)
                if not calls:
                    break
        return self.messages

    @contextmanager
    def _keeping_messages(self) -> Generator[None, None, None]:
        """Tools have effects, so whoever catches an error needs to know which have run."""
        try:
            yield
        except LlamaError as error:
            error._with(messages=self.messages)
            raise

    def _rounds(self) -> Generator[Json, None, None]:
        for _ in range(self._max_rounds):
            self._call.raise_if_cancelled()
            yield {"messages": list(self.messages), **self._options}
            # A model that must always call could never answer.
            choice = self._options.pop("tool_choice", None)
            if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
                allowed = {"mode": "auto", "tools": choice.get("allowed_tools", choice)["tools"]}
                self._options["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        raise RoundLimitError(f"The model was still calling tools after max_rounds={self._max_rounds} replies.")

    def _read(self, response: Json) -> list[Json]:
        message, is_cut = only_choice(response)
        calls: list[Json] = message.get("tool_calls") or []
        if is_cut and calls:
            advice = "A tool call was cut short by max_tokens or the end of the context. Raise max_tokens or n_ctx."
            raise IncompleteReplyError(advice)._with(text=calls[-1]["function"]["arguments"])
        if is_cut:
            warn_of_loss("The answer of run_tools was cut short by max_tokens or the end of the context.")
        self.messages.append(message)
        return calls

    def _result(self, call: Json) -> Any:
        try:
            result = self._bind(call)()
            return list(result) if inspect.isgenerator(result) else result
        except Exception as error:
            return _as_result(error)

    def _bind(self, call: Json) -> Callable[[], Any]:
        if (name := call["function"]["name"]) not in self._tools:
            raise LookupError(f"There is no tool {name}. The tools are {', '.join(self._tools)}.")
        try:
            return self._tools[name].bind(call["function"]["arguments"])
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}" for fault in error.errors())
            raise ValueError(f"Wrong arguments. {'; '.join(faults)}") from None

    def _answer(self, call: Json, result: Any) -> None:
        text = result if isinstance(result, str) else _as_json(result)
        self.messages.append(
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
        )


def _as_result(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _plain(value: Any) -> Any:
    """For what Pydantic cannot write. The text of a NumPy array leaves out its middle."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_json(result: Any) -> str:
    try:
        return to_json(result, fallback=_plain).decode()
    except PydanticSerializationError:  # bytes that are no text, or a structure that holds itself
        return repr(result)
