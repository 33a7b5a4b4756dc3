"""Chat handlers, and the registry that finds them by name."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar

from .. import llama_types as types
from .._call import Call
from .._chat.planning import plan_turn
from .._chat.templates import jinja
from .._chat.templates.formats import FORMATS
from .._chat.templates.formatter import ChatFormatter, TemplateFormatter
from .._chat.tools import chatml, functionary
from .._chat.turn import Planner, Turn
from .._core.chat import Conversation, prepare_turn
from .._core.events import Events
from .._core.overflow import drops_oldest, prepare_newest
from .._core.reply import read_reply
from .._engine.prompt import Prompt
from .._errors import InvalidArgumentError
from .._wire import openai
from .completion import completion_events, through_create_completion
from .detour import Detour, is_replaced
from .host import Host, begin, tokenizer_of
from .keywords import wants_usage
from .residence import while_awake

Reply = types.CreateChatCompletionResponse | Iterator[types.CreateChatCompletionStreamResponse]


class LlamaChatCompletionHandler(Protocol):
    """Whatever answers `Llama.create_chat_completion`: with a response, or with its chunks if `stream` is set."""

    def __call__(
        self,
        *,
        llama: Any,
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
        """Answer a conversation. `Llama.create_chat_completion` says more about each option.

        Args:
            llama: The `Llama` that was asked.
            messages: The conversation.
            functions: The older form of `tools`.
            function_call: The older form of `tool_choice`.
            tools: Functions that the model may call.
            tool_choice: Whether it must call one, or which.
            temperature: Higher is more varied.
            top_p: Keep the best tokens that make up this much probability.
            top_k: Keep so many of the best tokens.
            min_p: Drop tokens less likely than this share of the best one's probability.
            typical_p: Keep the most typical tokens that make up this much probability.
            stream: Return an iterator of chunks.
            stop: Strings that end the answer.
            response_format: The JSON that the content must be.
            max_tokens: The most tokens to generate.
            presence_penalty: Is subtracted once from the logit of a recent token.
            frequency_penalty: Is subtracted for each time that the token was generated.
            repeat_penalty: The factor by which recent tokens are lowered.
            tfs_z: Has no effect.
            mirostat_mode: The version of Mirostat, or 0.
            mirostat_tau: The surprise that Mirostat aims at.
            mirostat_eta: Mirostat's learning rate.
            model: The name in the response.
            logits_processor: Functions from `(input_ids, scores)` to new scores.
            grammar: What the text must follow.
            logprobs: Give each token's log-probability.
            top_logprobs: How many alternatives to list for each token.
            seed: Makes the sampling repeat.
            logit_bias: Amounts to add, by token id.
            **kwargs: The keyword-only options of `create_chat_completion` that the caller set.
        """
        ...


# Programs inspect a handler's parameters, and may pass them by position.
_SIGNATURE = inspect.Signature(
    [
        parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD)
        if parameter.kind is parameter.KEYWORD_ONLY
        else parameter
        for parameter in inspect.signature(LlamaChatCompletionHandler.__call__).parameters.values()
    ]
)


class Handler(ABC):
    """A handler of ours. `Llama` asks it for events, unless a program has replaced its `__call__`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Reply:
        """The same as `LlamaChatCompletionHandler.__call__`. Unknown keywords go to the template."""
        bound = _SIGNATURE.bind(self, *args, **kwargs)
        bound.apply_defaults()
        (_, llama, *_), keywords = bound.args, bound.arguments | bound.kwargs
        keywords = {name: value for name, value in keywords.items() if name not in ("self", "llama", "kwargs")}
        reply: Reply = while_awake(
            llama, lambda: as_reply(self._reply_events(llama, keywords, begin(llama, None)), keywords)
        )
        return reply

    __call__.__signature__ = _SIGNATURE  # type: ignore[attr-defined]

    def _reply_events(self, llama: Host, keywords: Mapping[str, Any], call: Call) -> Events:
        """The prompt is made at once, media and all. The model runs when the events are read."""
        turn, prompt = self._prepare(llama, keywords, call)
        with ExitStack() as on_failure:
            on_failure.callback(turn.release)
            on_failure.callback(prompt.close)
            complete = through_create_completion if is_replaced(llama, "create_completion") else completion_events
            events = read_reply(turn, complete(llama, prompt, turn.options, call, turn.visible_tokens))
            on_failure.pop_all()
        return events

    def _prepare(
        self, llama: Host, keywords: Mapping[str, Any], call: Call, room: int | None = None
    ) -> tuple[Turn, Prompt]:
        def prepare(messages: Any) -> tuple[Turn, Prompt]:
            options = {name: value for name, value in keywords.items() if name not in ("messages", "overflow")}
            conversation = self._read_conversation(llama, messages, options)
            return prepare_turn(llama._backend, tokenizer_of(llama), conversation, call, room)

        if drops_oldest(keywords.get("overflow")):
            work = partial(prepare_newest, llama._backend, keywords, prepare, call)
        else:
            work = partial(prepare, keywords["messages"])
        prepared: tuple[Turn, Prompt] = Detour(call).run(work) if self._has_hooks() else work()
        return prepared

    @abstractmethod
    def _read_conversation(self, llama: Host, messages: Any, keywords: dict[str, Any]) -> Conversation: ...

    @abstractmethod
    def _has_hooks(self) -> bool:
        """Whether a program's own code helps to make the prompt."""

    def _is_jinja(self, render: ChatFormatter | None) -> bool:
        return isinstance(render, TemplateFormatter) and not render._renders_its_own_way and not self._has_hooks()


def as_reply(events: Events, keywords: Mapping[str, Any]) -> Any:
    return openai.chat_chunks(events, wants_usage(keywords)) if keywords["stream"] else openai.chat_response(events)


class _TextHandler(Handler):
    def __init__(self, plan: Callable[..., Turn], formatter: ChatFormatter | None = None) -> None:
        self._plan, self._formatter, self.__name__ = plan, formatter, "chat_completion_handler"

    def _read_conversation(self, llama: Host, messages: Any, keywords: dict[str, Any]) -> Conversation:
        plan: Planner = self._plan
        if self._plan is functionary.plan_v1_or_v2:
            plan = partial(self._plan, getattr(llama.tokenizer_, "hf_tokenizer", None))
        return Conversation(messages, keywords, plan, is_jinja=self._is_jinja(self._formatter))

    def _has_hooks(self) -> bool:
        return is_replaced(self._formatter, "__call__")


def chat_formatter_to_chat_completion_handler(chat_formatter: ChatFormatter) -> LlamaChatCompletionHandler:
    """A handler that answers with the prompt which a formatter writes.

    Args:
        chat_formatter: A function from `messages` and further keywords to a `ChatFormatterResponse`.
    """
    return _TextHandler(partial(plan_turn, chat_formatter), chat_formatter)


class _GenerationTag:
    """A class attribute that imports jinja2 only when it is read."""

    def __get__(self, instance: object, owner: type | None = None) -> type:
        return jinja.generation_tag()


class Jinja2ChatFormatter(TemplateFormatter):
    """Renders a Hugging Face chat template, which is compiled at its first use."""

    IgnoreGenerationTags = _GenerationTag()
    tojson = staticmethod(jinja.tojson)

    @property
    def _renders_its_own_way(self) -> bool:
        return type(self).__call__ is not Jinja2ChatFormatter.__call__

    def to_chat_handler(self) -> LlamaChatCompletionHandler:
        """A handler that answers with this template, for `Llama(chat_handler=...)`."""
        return chat_formatter_to_chat_completion_handler(self)


class LlamaChatCompletionHandlerNotFoundException(InvalidArgumentError):
    """No chat format has that name."""


class LlamaChatCompletionHandlerRegistry:
    """The handlers that `chat_format` can name. Every instance shows the same ones."""

    _chat_handlers: ClassVar[dict[str, LlamaChatCompletionHandler]] = {
        **{name: chat_formatter_to_chat_completion_handler(layout) for name, layout in FORMATS.items()},
        "functionary": _TextHandler(functionary.plan_first_version),
        **dict.fromkeys(("functionary-v2", "functionary-v1"), _TextHandler(functionary.plan_v1_or_v2)),
        "chatml-function-calling": _TextHandler(chatml.plan),
    }
    _instances: ClassVar[dict[type, LlamaChatCompletionHandlerRegistry]] = {}

    def __new__(cls) -> LlamaChatCompletionHandlerRegistry:
        return cls._instances.setdefault(cls, super().__new__(cls))

    def register_chat_completion_handler(
        self, name: str, chat_handler: LlamaChatCompletionHandler, overwrite: bool = False
    ) -> None:
        """Add a handler.

        Args:
            name: What `chat_format` calls it.
            chat_handler: The handler.
            overwrite: Replace one of that name. By default a name that is taken raises `InvalidArgumentError`.
        """
        if name in self._chat_handlers and not overwrite:
            raise InvalidArgumentError(
                f"Formatter with name '{name}' is already registered. Use `overwrite=True` to overwrite it."
            )
        self._chat_handlers[name] = chat_handler

    def unregister_chat_handler(self, name: str) -> None:
        """Remove a handler.

        Args:
            name: Its name. An unknown one raises `InvalidArgumentError`.
        """
        if self._chat_handlers.pop(name, None) is None:
            raise InvalidArgumentError(f"No formatter registered under the name '{name}'.")

    def get_chat_completion_handler_by_name(self, name: str) -> LlamaChatCompletionHandler:
        """Look a handler up.

        Args:
            name: Its name. An unknown one raises `LlamaChatCompletionHandlerNotFoundException`.
        """
        if name not in self._chat_handlers:
            raise LlamaChatCompletionHandlerNotFoundException(
                f"Invalid chat handler: {name} (valid formats: {list(self._chat_handlers)})"
            )
        return self._chat_handlers[name]


def get_chat_completion_handler(name: str) -> LlamaChatCompletionHandler:
    """The registered handler of a chat format.

    Args:
        name: The format, such as "chatml". An unknown one raises `LlamaChatCompletionHandlerNotFoundException`.
    """
    return LlamaChatCompletionHandlerRegistry().get_chat_completion_handler_by_name(name)


_Handler = TypeVar("_Handler", bound=LlamaChatCompletionHandler)
_Formatter = TypeVar("_Formatter", bound=ChatFormatter)


def register_chat_completion_handler(name: str) -> Callable[[_Handler], _Handler]:
    """A decorator that registers a handler.

    Args:
        name: What `chat_format` calls it. It must not be taken.
    """

    def register(handler: _Handler) -> _Handler:
        LlamaChatCompletionHandlerRegistry().register_chat_completion_handler(name, handler)
        return handler

    return register


def register_chat_format(name: str) -> Callable[[_Formatter], _Formatter]:
    """A decorator that registers a formatter.

    Args:
        name: What `chat_format` calls it. It must not be taken.
    """

    def register(formatter: _Formatter) -> _Formatter:
        register_chat_completion_handler(name)(chat_formatter_to_chat_completion_handler(formatter))
        return formatter

    return register
