"""The keywords of the completion methods: their types, the signatures that programs inspect, and their other names."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from .. import llama_types as types
from .._engine.callbacks import LogitsProcessor, StoppingCriteria
from .._errors import ArgumentTypeError
from .._native.sampling_options import FurtherSampling
from ..llama_grammar import LlamaGrammar

_Method = TypeVar("_Method", bound=Callable[..., Any])
Processors = LogitsProcessor | Sequence[LogitsProcessor] | None
Overflow = Literal["error", "drop_oldest"]
Tools = Sequence[types.ChatCompletionTool | Callable[..., Any]]
Criteria = StoppingCriteria | Sequence[StoppingCriteria] | None


class Further(FurtherSampling, total=False):
    """The keywords that llama-cpp-python lacks."""

    n: int | None
    max_completion_tokens: int | None
    stream_options: types.StreamOptions | None
    lora: str | Sequence[str] | Mapping[str, float] | None
    on_progress: Callable[[int, int], object] | None
    timings: bool | None
    present_penalty: float | None
    active_loras: Sequence[Mapping[str, Any]] | None


class FurtherChat(Further, total=False):
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_format: Literal["auto", "none"] | None
    parallel_tool_calls: bool | None
    assistant_prefill: bool | None
    add_generation_prompt: bool | None
    literal_special_tokens: bool | None
    overflow: Overflow | None


class _Common(Further, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    typical_p: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    tfs_z: float | None
    mirostat_mode: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    model: str | None
    logits_processor: Processors
    grammar: LlamaGrammar | None
    logit_bias: Mapping[int, float] | None


class CompletionKeywords(_Common, total=False):
    """All but `stream`, on which the overloads differ."""

    suffix: str | None
    logprobs: int | None
    echo: bool | None
    stopping_criteria: Criteria


class ParseKeywords(_Common, FurtherChat, total=False):
    logprobs: bool | None
    top_logprobs: int | None


class ToolLoopKeywords(ParseKeywords, total=False):
    tool_choice: types.ChatCompletionToolChoiceOption | None
    response_format: types.ChatCompletionRequestResponseFormat | type | None


class ChatKeywords(ToolLoopKeywords, total=False):
    functions: Sequence[types.ChatCompletionFunction] | None
    function_call: types.ChatCompletionRequestFunctionCall | None
    tools: Tools | None


def public_signature(further: type | None = None) -> Callable[[_Method], _Method]:
    """Programs filter their keywords by `inspect.signature`. Show them each of `further`, and not `_call`."""

    def decorate(method: Any) -> Any:
        signature, keyword = inspect.signature(method), inspect.Parameter.KEYWORD_ONLY
        kept = [
            p for p in signature.parameters.values() if p.name != "_call" and not (further and p.kind is p.VAR_KEYWORD)
        ]
        types = further.__annotations__ if further else {}
        named = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in types.items()]
        method.__signature__ = signature.replace(parameters=kept + named)
        return method

    return decorate


def with_further(further: type, given: Mapping[str, Any], /, **keywords: Any) -> dict[str, Any]:
    """All keywords, each under its one name. Handlers know only llama-cpp-python's, so ours go along only when set."""
    if unknown := given.keys() - further.__annotations__.keys():
        advice = nearest(min(unknown), [*keywords, *further.__annotations__])
        raise ArgumentTypeError(f"The completion got an unexpected keyword argument {min(unknown)!r}.{advice}")
    keywords |= {name: value for name, value in given.items() if value is not None}
    if not isinstance(keywords.get("stream_options") or {}, Mapping):
        raise ArgumentTypeError('stream_options must be a dict such as {"include_usage": True}.')
    if keywords.get("timings") not in (None, True, False):
        raise ArgumentTypeError(f"timings must be True or False, not {type(keywords['timings']).__name__}.")
    if (tell := keywords.get("on_progress")) is not None and (not callable(tell) or inspect.iscoroutinefunction(tell)):
        raise ArgumentTypeError("on_progress must be a plain function of (done, total). It is called, and not awaited.")
    for alias, name in (("max_completion_tokens", "max_tokens"), ("present_penalty", "presence_penalty")):
        keywords[name] = keywords.pop(alias, keywords[name])
    if (active := keywords.pop("active_loras", None)) is not None:
        try:
            keywords["lora"] = {entry["name"]: entry.get("scale", 1.0) for entry in active}
        except (AttributeError, KeyError, TypeError):
            raise ArgumentTypeError('active_loras must be a list of {"name": ..., "scale": ...}.') from None
    return keywords


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence to append that names the keyword which was probably meant, or nothing."""
    return "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name.lower(), known, n=1))


def as_keywords(further: type, options: Mapping[str, Any]) -> dict[str, Any]:
    """`with_further` for a caller that has all options in one mapping."""
    ours = {name: value for name, value in options.items() if name in further.__annotations__}
    return with_further(further, ours, **{name: value for name, value in options.items() if name not in ours})


def wants_usage(keywords: Mapping[str, Any]) -> bool:
    return bool((keywords.get("stream_options") or {}).get("include_usage"))
