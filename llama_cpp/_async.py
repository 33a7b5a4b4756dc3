"""`Llama` for asyncio."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from typing_extensions import Self, Unpack

from . import llama_types as types
from ._call import Call
from ._compat.detour import call_method
from ._compat.keywords import ChatKeywords, CompletionKeywords, ParseKeywords, ToolLoopKeywords
from ._native.context import Floats, Ids
from ._threads import AsyncStream, Threads
from .llama import BaseLlamaCache, BaseLlamaTokenizer, Llama, _Inputs, _Messages, _Prompt

__all__ = ["AsyncLlama"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
# So that the next calls have their prompts ready when a sequence comes free.
_CALLS_WAITING_IN_THREADS = 4


def _awaited(
    method: Callable[Concatenate[Llama, _Parameters], _Result], name: str = ""
) -> Callable[Concatenate[AsyncLlama, _Parameters], Coroutine[Any, Any, _Result]]:
    """The method with its signature and docstring, to be awaited. It is looked up anew at each call."""

    @functools.wraps(method)
    async def awaited(self: AsyncLlama, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        result: _Result = await self._run(name or method.__name__, *args, **kwargs)
        return result

    return awaited


def _taking_the_arguments_of(
    _: Callable[_Parameters, Any],
) -> Callable[[Callable[..., _Result]], Callable[Concatenate[Any, _Parameters], _Result]]:
    return lambda method: method


class AsyncLlama:
    """`Llama` for asyncio. Each method is awaited. A stream is awaited, and then read with `async for`.

    Cancelling a task stops its native work. However many tasks call at once, at most `n_parallel` + 4 threads run.

    Attributes:
        llama: The `Llama` inside. Its attributes, such as `chat_handler`, can also be read and set on this object.
    """

    llama: Llama
    metadata: dict[str, str]
    model_path: str
    chat_format: str | None
    chat_handler: Any
    cache: BaseLlamaCache | None
    draft_model: Any
    tokenizer_: BaseLlamaTokenizer
    verbose: bool
    n_batch: int
    n_threads: int
    n_threads_batch: int
    n_parallel: int
    n_tokens: int
    input_ids: Ids
    scores: Floats
    eval_tokens: deque[int]
    eval_logits: deque[list[float]]
    last_speculative_stats: dict[str, float]
    is_hybrid: bool
    is_sleeping: bool
    worker_pid: int | None
    model: int
    ctx: int
    _threads: Threads | None = None

    @_taking_the_arguments_of(Llama)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Load a model, and block the event loop meanwhile. `await AsyncLlama.load(...)` does not block it.

        Args:
            *args: As for `Llama`.
            **kwargs: As for `Llama`.
        """
        self.llama = Llama(*args, **kwargs)

    @classmethod
    @_taking_the_arguments_of(Llama)
    async def load(cls, *args: Any, **kwargs: Any) -> AsyncLlama:
        """Load a model in another thread.

        Args:
            *args: As for `Llama`.
            **kwargs: As for `Llama`.
        """
        return await cls._around(functools.partial(Llama, *args, **kwargs))

    @classmethod
    @_taking_the_arguments_of(Llama.from_pretrained)
    async def from_pretrained(cls, *args: Any, **kwargs: Any) -> AsyncLlama:
        """Download and load a model in another thread.

        Args:
            *args: As for `Llama.from_pretrained`.
            **kwargs: As for `Llama.from_pretrained`.
        """
        return await cls._around(functools.partial(Llama.from_pretrained, *args, **kwargs))

    def abort(self) -> _Done:
        """End every call in progress. It takes effect at once, awaited or not, and from any thread."""
        self.llama.abort()
        return _Done()

    async def close(self) -> None:
        """Free the model. Calls in flight raise `ClosedError`."""
        await Threads(1).run(self.llama.close, Call())

    async def sleep(self) -> None:
        """Free the model's memory until `wake` or the next call. It waits for running calls and open streams."""
        call = Call()
        await Threads(1).run(functools.partial(call_method, self.llama, "sleep", call), call)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run_tools(
        self, messages: _Messages, tools: Sequence[Callable[..., Any]], max_rounds: int = 8,
        **options: Unpack[ToolLoopKeywords],
    ) -> list[Any]:  # fmt: skip
        """As `Llama.run_tools`. An async function is awaited, and any other runs on a thread.

        Args:
            messages: The conversation so far.
            tools: The functions. They run one after another.
            max_rounds: The most replies, the answer included.
            **options: Those of `create_chat_completion`.
        """
        from ._agent.loop import ToolLoop

        loop = ToolLoop(messages, tools, max_rounds, options, self.llama._residence.watch(Call()))
        return await loop.run_async(functools.partial(self._run, "create_chat_completion"))

    render_chat, count_tokens = _awaited(Llama.render_chat), _awaited(Llama.count_tokens)
    create_chat_completion_openai_v1 = _awaited(Llama.create_chat_completion_openai_v1)  # type: ignore[arg-type]
    create_completions = _awaited(Llama.create_completions)
    create_chat_completions = _awaited(Llama.create_chat_completions)
    create_embedding, rerank = _awaited(Llama.create_embedding), _awaited(Llama.rerank)
    tokenize, detokenize, tokenizer = _awaited(Llama.tokenize), _awaited(Llama.detokenize), _awaited(Llama.tokenizer)
    eval, sample, reset = _awaited(Llama.eval), _awaited(Llama.sample), _awaited(Llama.reset)
    save_state, load_state = _awaited(Llama.save_state), _awaited(Llama.load_state)
    set_cache, set_seed = _awaited(Llama.set_cache), _awaited(Llama.set_seed)
    load_lora, unload_lora = _awaited(Llama.load_lora), _awaited(Llama.unload_lora)
    list_loras, n_ctx, pooling_type = _awaited(Llama.list_loras), _awaited(Llama.n_ctx), _awaited(Llama.pooling_type)
    memory_usage, hidden_states = _awaited(Llama.memory_usage), _awaited(Llama.hidden_states)
    wake = _awaited(Llama.wake)
    n_vocab, n_embd = _awaited(Llama.n_vocab), _awaited(Llama.n_embd)
    token_bos, token_eos = _awaited(Llama.token_bos), _awaited(Llama.token_eos)

    if TYPE_CHECKING:  # ParamSpec cannot carry overloads, and a type checker that saw __getattr__ would accept any name

        @overload
        async def create_completion(
            self, prompt: _Prompt, *, stream: Literal[False] = False, **options: Unpack[CompletionKeywords]
        ) -> types.Completion: ...
        @overload
        async def create_completion(
            self, prompt: _Prompt, *, stream: Literal[True], **options: Unpack[CompletionKeywords]
        ) -> AsyncStream[types.CompletionChunk]: ...
        @overload
        async def create_completion(
            self, prompt: _Prompt, *, stream: bool, **options: Unpack[CompletionKeywords]
        ) -> types.Completion | AsyncStream[types.CompletionChunk]: ...
        async def create_completion(self, *args: Any, **kwargs: Any) -> Any: ...

        @overload
        async def create_chat_completion(
            self, messages: _Messages, *, stream: Literal[False] = False, **options: Unpack[ChatKeywords]
        ) -> types.ChatCompletion: ...
        @overload
        async def create_chat_completion(
            self, messages: _Messages, *, stream: Literal[True], **options: Unpack[ChatKeywords]
        ) -> AsyncStream[types.ChatCompletionChunk]: ...
        @overload
        async def create_chat_completion(
            self, messages: _Messages, *, stream: bool, **options: Unpack[ChatKeywords]
        ) -> types.ChatCompletion | AsyncStream[types.ChatCompletionChunk]: ...
        async def create_chat_completion(self, *args: Any, **kwargs: Any) -> Any: ...

        @overload
        async def embed(
            self, input: _Inputs, normalize: bool = ..., truncate: bool = ..., *, as_numpy: Literal[False] = False
        ) -> list[Any]: ...
        @overload
        async def embed(
            self, input: _Inputs, normalize: bool = ..., truncate: bool = ..., *, as_numpy: Literal[True]
        ) -> Floats: ...
        @overload
        async def embed(
            self,
            input: _Inputs,
            normalize: bool = ...,
            truncate: bool = ...,
            return_count: bool = ...,
            *,
            as_numpy: bool = ...,
        ) -> Any: ...
        async def embed(self, *args: Any, **kwargs: Any) -> Any: ...

        async def parse(
            self, messages: _Messages, answer_type: type[_Result], **options: Unpack[ParseKeywords]
        ) -> _Result: ...

        @_taking_the_arguments_of(Llama("").generate)
        async def generate(self, *args: Any, **kwargs: Any) -> AsyncStream[int]: ...

        async def set_verbosity(self, verbosity: bool | int | str) -> None: ...
        async def logits_to_logprobs(self, logits: Floats | list[Any], axis: int = -1) -> Floats: ...
        async def longest_token_prefix(self, a: Sequence[int], b: Sequence[int]) -> int: ...

        n_params = n_ctx_train = n_embd_inp = n_embd_out = n_layer = n_head = n_head_kv = n_swa = n_vocab
        token_eot = token_nl = token_sep = token_pad = token_mask = get_verbosity = n_vocab
        __call__ = create_completion
    else:
        create_completion = _awaited(Llama.create_completion)
        create_chat_completion = _awaited(Llama.create_chat_completion)
        embed, generate, parse = _awaited(Llama.embed), _awaited(Llama.generate), _awaited(Llama.parse)

        async def __call__(self, *args, **kwargs):
            """The same as `create_completion`."""
            return await self._run("__call__", *args, **kwargs)

        def __getattr__(self, name):
            if name == "llama" or name.startswith("_"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            member = getattr(self.llama, name)
            return _awaited(member, name).__get__(self) if callable(getattr(Llama, name, None)) else member

        def __setattr__(self, name, value):
            on_model = "llama" in vars(self) and not name.startswith("_") and hasattr(self.llama, name)
            object.__setattr__(self.llama if on_model else self, name, value)

    @classmethod
    async def _around(cls, load: Callable[[], Llama]) -> Self:
        instance = cls.__new__(cls)
        instance.llama = await Threads(1).run(load, Call())
        return instance

    async def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if self._threads is None or self._threads.loop is not asyncio.get_running_loop():
            self._threads = Threads(self.llama.n_parallel + _CALLS_WAITING_IN_THREADS)
        call = self.llama._residence.watch(Call())
        return await self._threads.run(functools.partial(call_method, self.llama, name, call, *args, **kwargs), call)


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()
