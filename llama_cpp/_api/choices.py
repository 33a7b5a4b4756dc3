"""`n` answers to one request, in one response or one stream."""

from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from .._chat.responses import closing_stream
from .._engine.options import checked_seed, following_seed, is_random
from .._native.params import whole_number
from .base import LlamaBase
from .pool import map_in_order

_MOST_CHOICES = 128


def with_choices(llama: LlamaBase, answer: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    """`answer(**keywords)` makes one choice. A stream gives them one after another."""
    keywords = dict(keywords)
    count = keywords.pop("n")
    count = 1 if count is None else whole_number("n", count, 1, _MOST_CHOICES)
    if count == 1:
        return answer(**keywords)
    scope = llama._engine.begin_call()
    first = following_seed(llama._seed) if keywords["seed"] is None else checked_seed(keywords["seed"])
    seeds = [first if is_random(first) else first + index for index in range(count)]

    def choice(seed: int) -> Any:
        return answer(**keywords | {"seed": seed})

    def stream(seed: int) -> Any:
        with scope.entered():
            return choice(seed)

    if keywords["stream"]:
        return _joined(map(stream, seeds))
    with scope.child() as siblings:
        responses = map_in_order(choice, seeds, siblings, min(count, llama.n_parallel))
    llama.set_seed(seeds[-1])  # not that of whichever thread began last
    choices = [response["choices"][0] | {"index": index} for index, response in enumerate(responses)]
    return responses[0] | {"choices": choices, "usage": _total([response["usage"] for response in responses])}


def _joined(streams: Iterable[Generator[Any, None, None]]) -> Generator[Any, None, None]:
    head: dict[str, Any] = {}
    usages = []
    for index, stream in enumerate(streams):
        with closing_stream(stream):
            for chunk in stream:
                head = head or {key: chunk[key] for key in ("id", "object", "created", "model")}
                if chunk["choices"]:
                    yield chunk | head | {"choices": [chunk["choices"][0] | {"index": index}]}
                else:
                    usages.append(chunk["usage"])
    if usages:
        yield head | {"choices": [], "usage": _total(usages)}


def _total(usages: list[dict[str, Any]]) -> dict[str, Any]:
    generated = sum(usage["completion_tokens"] for usage in usages)
    return usages[0] | {"completion_tokens": generated, "total_tokens": usages[0]["prompt_tokens"] + generated}
