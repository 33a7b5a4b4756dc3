"""Chat handlers, and the registry that finds them by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from .._errors import InvalidArgumentError
from .planning import reply
from .templates.formatter import ChatFormatter

if TYPE_CHECKING:
    from .. import llama_types as types
    from .._engine.callbacks import LogitsProcessorList
    from ..llama import Llama
    from ..llama_grammar import LlamaGrammar

    Reply = types.CreateChatCompletionResponse | Iterator[types.CreateChatCompletionStreamResponse]


class LlamaChatCompletionHandler(Protocol):
    """Whatever answers `Llama.create_chat_completion`: with a response, or with its chunks if `stream` is set."""

    def __call__(
        self,
        *,
        llama: Llama,
        messages: list[types.ChatCompletionRequestMessage],
        functions: list[types.ChatCompletionFunction] | None = None,
        function_call: types.ChatCompletionRequestFunctionCall | None = None,
        tools: list[types.ChatCompletionTool] | None = None,
        tool_choice: types.ChatCompletionToolChoiceOption | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        stream: bool = False,
        stop: str | list[str] | None = None,
        seed: int | None = None,
        response_format: types.ChatCompletionRequestResponseFormat | type | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.1,
        model: str | None = None,
        logit_bias: Mapping[Any, float] | None = None,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        **kwargs: Any,
    ) -> Reply: ...


def as_handler(answer: Callable[[Llama, Any, dict[str, Any]], Reply]) -> LlamaChatCompletionHandler:
    """A handler with named parameters, which programs inspect, over `answer(llama, messages, options)`."""

    def chat_completion_handler(
        llama: Llama,
        messages: Any,
        functions: Any = None,
        function_call: Any = None,
        tools: Any = None,
        tool_choice: Any = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: Any = None,
        response_format: Any = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.1,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: Any = None,
        grammar: Any = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        seed: int | None = None,
        logit_bias: Any = None,
        **kwargs: Any,
    ) -> Reply:
        named = {k: v for k, v in locals().items() if k not in ("answer", "llama", "messages", "kwargs")}
        return answer(llama, messages, {**named, **kwargs})

    return chat_completion_handler


def chat_formatter_to_chat_completion_handler(chat_formatter: ChatFormatter) -> LlamaChatCompletionHandler:
    return as_handler(functools.partial(reply, render=chat_formatter))


class LlamaChatCompletionHandlerNotFoundException(InvalidArgumentError):
    """No chat format has that name."""


class LlamaChatCompletionHandlerRegistry:
    """Every instance shows the same handlers."""

    _chat_handlers: ClassVar[dict[str, LlamaChatCompletionHandler]] = {}
    _instances: ClassVar[dict[type, LlamaChatCompletionHandlerRegistry]] = {}

    def __new__(cls) -> LlamaChatCompletionHandlerRegistry:
        return cls._instances.setdefault(cls, super().__new__(cls))

    def register_chat_completion_handler(
        self, name: str, chat_handler: LlamaChatCompletionHandler, overwrite: bool = False
    ) -> None:
        if name in self._chat_handlers and not overwrite:
            raise InvalidArgumentError(
                f"Formatter with name '{name}' is already registered. Use `overwrite=True` to overwrite it."
            )
        self._chat_handlers[name] = chat_handler

    def unregister_chat_handler(self, name: str) -> None:
        if self._chat_handlers.pop(name, None) is None:
            raise InvalidArgumentError(f"No formatter registered under the name '{name}'.")

    def get_chat_completion_handler_by_name(self, name: str) -> LlamaChatCompletionHandler:
        if name not in self._chat_handlers:
            raise LlamaChatCompletionHandlerNotFoundException(
                f"Invalid chat handler: {name} (valid formats: {list(self._chat_handlers)})"
            )
        return self._chat_handlers[name]


def get_chat_completion_handler(name: str) -> LlamaChatCompletionHandler:
    return LlamaChatCompletionHandlerRegistry().get_chat_completion_handler_by_name(name)


Handler = TypeVar("Handler", bound=LlamaChatCompletionHandler)
Formatter = TypeVar("Formatter", bound=ChatFormatter)


def register_chat_completion_handler(name: str) -> Callable[[Handler], Handler]:
    """A decorator that makes a handler available as `chat_format=name`."""

    def register(handler: Handler) -> Handler:
        LlamaChatCompletionHandlerRegistry().register_chat_completion_handler(name, handler)
        return handler

    return register


def register_chat_format(name: str) -> Callable[[Formatter], Formatter]:
    """A decorator that makes a formatter available as `chat_format=name`."""

    def register(formatter: Formatter) -> Formatter:
        register_chat_completion_handler(name)(chat_formatter_to_chat_completion_handler(formatter))
        return formatter

    return register
