"""Many completions in one call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

from .._engine.options import following_seed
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
        scope, seed, draws_seeds = self._engine.begin_call(), self._seed, options.get("seed") is None

        def calls() -> Iterator[dict[str, Any]]:
            """Seeds are drawn here, in input order, because threads begin in any."""
            nonlocal seed
            for item in items:
                seed = following_seed(seed)
                yield {keyword: item, "seed": seed} if draws_seeds else {keyword: item}

        def run(on_result: Callable[[], object]) -> list[Any]:
            with scope.child() as siblings:
                results = map_in_order(
                    lambda own: method(**{**options, **own}),
                    calls(),
                    siblings,
                    self.n_parallel,
                    return_exceptions=return_exceptions,
                    on_result=on_result,
                )
            if draws_seeds:
                self.set_seed(seed)
            return results

        if not progress:
            return run(lambda: None)
        from tqdm.auto import tqdm

        with tqdm(total=len(items) if isinstance(items, Sized) else None, unit="request") as bar:
            return run(bar.update)
