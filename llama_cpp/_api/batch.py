"""Many completions in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any

from .._errors import ArgumentTypeError, InvalidArgumentError
from .chat import ChatCompletions
from .pool import map_in_order

if TYPE_CHECKING:
    from .. import llama_types as types


class Batches(ChatCompletions):
    def create_completions(
        self,
        prompts: Iterable[str | list[int]],
        *,
        return_exceptions: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> list[types.CreateCompletionResponse | Exception]:
        """`create_completion` for each prompt, `n_parallel` at a time, with the results in input order.

        With `return_exceptions`, an item that fails gives its exception in place of a result.
        """
        return self._for_each(self.create_completion, "prompt", prompts, options, return_exceptions, progress)

    def create_chat_completions(
        self,
        conversations: Iterable[list[types.ChatCompletionRequestMessage]],
        *,
        return_exceptions: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> list[types.CreateChatCompletionResponse | Exception]:
        """`create_chat_completion` for each list of messages, as `create_completions` does for prompts."""
        return self._for_each(
            self.create_chat_completion, "messages", conversations, options, return_exceptions, progress
        )

    def _for_each(
        self,
        method: Callable[..., Any],
        keyword: str,
        items: Iterable[Any],
        options: Mapping[str, Any],
        return_exceptions: bool,
        progress: bool,
    ) -> list[Any]:
        if isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
            raise ArgumentTypeError(f"Pass a list or another iterable of inputs, not one {type(items).__name__}.")
        if options.get("stream"):
            raise InvalidArgumentError("A batch cannot be streamed. Open one stream from each thread or task instead.")
        scope = self._engine.begin_call()

        def run(on_result: Callable[[], object]) -> list[Any]:
            return map_in_order(
                lambda item: method(**{keyword: item}, **options),
                items,
                scope,
                self.n_parallel,
                return_exceptions=return_exceptions,
                on_result=on_result,
            )

        if not progress:
            return run(lambda: None)
        from tqdm.auto import tqdm

        with tqdm(total=len(items) if isinstance(items, Sized) else None, unit="request") as bar:
            return run(bar.update)
