"""The text completion methods of `Llama`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import fork
from .choices import with_choices
from .completion import complete
from .stateful import Stateful

if TYPE_CHECKING:
    from .._engine.callbacks import LogitsProcessorList, StoppingCriteriaList
    from ..llama_grammar import LlamaGrammar
    from ..llama_types import CreateCompletionResponse, CreateCompletionStreamResponse

_Method = TypeVar("_Method", bound=Callable[..., Any])


def call_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A method's `locals()`, with each option under its one name."""
    keywords = {name: value for name, value in arguments.items() if name != "self"}
    if (most := keywords.pop("max_completion_tokens")) is not None:
        keywords["max_tokens"] = most
    fork.resolve_call_aliases(keywords)
    return keywords


def _with_signature_of(method: _Method) -> Callable[[Callable[..., Any]], _Method]:
    """Programs filter their keywords by `inspect.signature`, so a forwarding method must show the real ones."""
    return lambda forwarder: cast(_Method, functools.wraps(method, assigned=())(forwarder))


class TextCompletions(Stateful):
    def create_completion(
        self,
        prompt: str | list[int],
        suffix: str | None = None,
        max_tokens: int | None = 16,
        temperature: float = 0.8,
        top_p: float = 0.95,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        logprobs: int | None = None,
        echo: bool = False,
        stop: str | Sequence[str] | None = (),
        frequency_penalty: float = 0.0,
        presence_penalty: float = 0.0,
        repeat_penalty: float = 1.0,
        top_k: int = 40,
        stream: bool = False,
        seed: int | None = None,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        stopping_criteria: StoppingCriteriaList | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logit_bias: dict[int, float] | None = None,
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
    ) -> CreateCompletionResponse | Iterator[CreateCompletionStreamResponse]:
        """Continue `prompt`, a text or a list of token ids. With `stream`, return an iterator of chunks."""
        return cast("CreateCompletionResponse", with_choices(self, self._complete, call_keywords(locals())))

    @_with_signature_of(create_completion)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The same as `create_completion`."""
        # Programs wrap `create_completion` on the instance, and expect keywords there.
        named = _SIGNATURE.bind(self, *args, **kwargs).arguments
        return self.create_completion(**{name: value for name, value in named.items() if name != "self"})

    @_with_signature_of(create_completion)
    def _create_completion(self, *args: Any, **kwargs: Any) -> Any:
        result = TextCompletions.create_completion(self, *args, **kwargs)
        return iter([result]) if isinstance(result, dict) else result

    def _complete(self, prompt: Any, **keywords: Any) -> Any:
        responses = complete(self, prompt, keywords, self._engine.begin_call())
        if keywords["stream"]:
            return responses
        with closing(responses):
            return next(responses)


_SIGNATURE = inspect.signature(TextCompletions.create_completion)
