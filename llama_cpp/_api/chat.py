"""The chat methods of `Llama`."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from .._chat.responses import closing_stream, convert_completion_to_chat
from .._errors import ArgumentTypeError, CancelledError
from .choices import with_choices
from .text import TextCompletions, call_keywords

if TYPE_CHECKING:
    from .. import llama_types as types
    from .._engine.callbacks import LogitsProcessorList
    from ..llama import Llama
    from ..llama_grammar import LlamaGrammar


class ChatCompletions(TextCompletions):
    def create_chat_completion(
        self,
        messages: list[types.ChatCompletionRequestMessage],
        functions: list[types.ChatCompletionFunction] | None = None,
        function_call: types.ChatCompletionRequestFunctionCall | None = None,
        tools: list[types.ChatCompletionTool] | None = None,
        tool_choice: types.ChatCompletionToolChoiceOption | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
        response_format: types.ChatCompletionRequestResponseFormat | type | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: dict[int, float] | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        *,
        n: int | None = None,
        max_completion_tokens: int | None = None,
        stream_options: Mapping[str, Any] | None = None,
        lora: str | Sequence[str] | Mapping[str, float] | None = None,
        ignore_eos: bool | None = None,
        penalty_last_n: int | None = None,
        min_keep: int | None = None,
        top_n_sigma: float | None = None,
        dynatemp_range: float | None = None,
        dynatemp_exponent: float | None = None,
        xtc_probability: float | None = None,
        xtc_threshold: float | None = None,
        dry_multiplier: float | None = None,
        dry_base: float | None = None,
        dry_allowed_length: int | None = None,
        dry_penalty_last_n: int | None = None,
        dry_seq_breakers: Sequence[str] | None = None,
        reasoning_budget: int | None = None,
        reasoning_start: str | None = None,
        reasoning_end: str | Sequence[str] | None = None,
        reasoning_budget_message: str | None = None,
        reasoning_start_in_prompt: bool | None = None,
        present_penalty: float | None = None,
        active_loras: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_format: Literal["auto", "none"] | None = None,
        parallel_tool_calls: bool | None = None,
        assistant_prefill: bool | None = None,
        add_generation_prompt: bool | None = None,
        literal_special_tokens: bool | None = None,
    ) -> types.CreateChatCompletionResponse | Iterator[types.CreateChatCompletionStreamResponse]:
        """Answer a conversation, in the shape of OpenAI's API. With `stream`, return an iterator of chunks."""
        keywords = call_keywords(locals())
        if not isinstance(chat_template_kwargs, (Mapping, type(None))):
            raise ArgumentTypeError("chat_template_kwargs must be a dict of template variables.")
        variables = {**(self._options["chat_template_kwargs"] or {}), **(chat_template_kwargs or {})}
        keywords["chat_template_kwargs"] = variables or None
        if isinstance(stop, tuple):
            keywords["stop"] = list(stop)  # handlers add their own with `+`
        return cast("types.CreateChatCompletionResponse", with_choices(self, self._chat, keywords))

    def create_chat_completion_openai_v1(self, *args: Any, **kwargs: Any) -> Any:
        """`create_chat_completion`, returning the objects of the `openai` package."""
        try:
            from openai.types.chat import ChatCompletion, ChatCompletionChunk
        except ImportError:
            raise ImportError("create_chat_completion_openai_v1 needs `pip install openai`.") from None
        result: Any = self.create_chat_completion(*args, **kwargs)
        return (
            _as_object(ChatCompletion, result) if isinstance(result, dict) else _as_objects(ChatCompletionChunk, result)
        )

    def _chat(self, **keywords: Any) -> Any:
        from ..llama_chat_format import get_chat_completion_handler

        # Handlers written for llama-cpp-python know only its keywords, so newer ones go along only when set.
        keywords = {name: value for name, value in keywords.items() if value is not None or name not in _NEWER_KEYWORDS}
        name = self.chat_format or ""
        handler = self.chat_handler or self._chat_handlers.get(name) or get_chat_completion_handler(name)
        scope = self._engine.begin_call()
        with scope.entered():
            try:
                return handler(llama=cast("Llama", self), **keywords)
            except CancelledError:
                self._engine.check_open()
                if not scope.cancelled:
                    raise
            # Aborted while its media was being read: a completion in the cancelled scope gives the empty answer.
            passed = {name: keywords.get(name) for name in ("stream", "stream_options", "model")}
            empty: Any = TextCompletions.create_completion(self, [0], **passed)  # type: ignore[arg-type]
            return convert_completion_to_chat(empty, stream=keywords["stream"])


_NEWER_KEYWORDS = frozenset(
    parameter.name
    for parameter in inspect.signature(ChatCompletions.create_chat_completion).parameters.values()
    if parameter.kind is parameter.KEYWORD_ONLY
)


def _as_object(kind: Any, response: dict[str, Any]) -> Any:
    # OpenAI's types know no "abort", so such a response is built without validation.
    aborted = any(choice["finish_reason"] == "abort" for choice in response["choices"])
    return kind.construct(**response) if aborted else kind(**response)


def _as_objects(kind: Any, chunks: Any) -> Generator[Any, None, None]:
    with closing_stream(chunks):
        for chunk in chunks:
            yield _as_object(kind, chunk)
