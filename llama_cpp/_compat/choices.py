"""`n` answers to one request, in one response or one stream."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._call import Call
from .._core.options import checked_seed, following_seed, is_random
from .._native.params import whole_number
from .._pool import map_in_order
from .._wire.openai import Chunks, Json, closing_if_possible
from .host import Host, begin

_MOST_CHOICES = 128


def with_choices(
    llama: Host, answer: Callable[[Host, Mapping[str, Any], Call], Any], keywords: Json, call: Call | None
) -> Any:
    """`answer` makes one choice. A stream gives them one after another."""
    count, call = whole_number("n", keywords.pop("n", 1), 1, _MOST_CHOICES), begin(llama, call)
    tell = keywords.pop("on_progress", call.on_progress)
    if count == 1:
        call.on_progress = tell
        return answer(llama, keywords, call)
    first = following_seed(llama._seed) if keywords["seed"] is None else checked_seed(keywords["seed"])
    seeds = [first if is_random(first) else first + index for index in range(count)]

    tell = None if tell is None else _once_for_all(tell)

    def choice(seed: int, own: Call) -> Any:
        own.on_progress = tell
        return answer(llama, keywords | {"seed": seed}, own)

    if keywords["stream"]:
        return _joined((choice(seed, call) for seed in seeds), 1, _total)
    responses = map_in_order(choice, seeds, call, min(count, llama._backend.n_parallel))
    llama.set_seed(seeds[-1])  # not that of whichever thread began last
    choices = [response["choices"][0] | {"index": index} for index, response in enumerate(responses)]
    return responses[0] | {"choices": choices, "usage": _total([response["usage"] for response in responses])}


def _once_for_all(tell: Callable[[int, int], object]) -> Callable[[int, int], None]:
    """The choices share one prompt, so only the one that is furthest has news."""
    lock, n_told = threading.Lock(), -1

    def tell_news(done: int, total: int) -> None:
        nonlocal n_told
        with lock:
            if done > n_told:
                n_told = done
                tell(done, total)

    return tell_news


def joined_prompts(responses: list[Json]) -> Json:
    """The responses to several prompts as one, with each prompt's choices together."""
    choices = [choice for response in responses for choice in response["choices"]]
    numbered = [choice | {"index": index} for index, choice in enumerate(choices)]
    return responses[0] | {"choices": numbered, "usage": _sum([response["usage"] for response in responses])}


def joined_prompt_streams(streams: Iterable[Iterable[Json]], n_choices: int) -> Chunks:
    return _joined(streams, n_choices, _sum)


def _joined(streams: Iterable[Iterable[Json]], n_choices: int, total: Callable[[list[Json]], Json]) -> Chunks:
    head: Json = {}
    timings: Json = {}  # of the first choice, as in a whole reply
    usages = []
    for index, stream in enumerate(streams):
        with closing_if_possible(stream):
            for chunk in stream:
                head = head or {key: chunk[key] for key in ("id", "object", "created", "model")}
                if chunk["choices"]:
                    choice = chunk["choices"][0]
                    yield chunk | head | {"choices": [choice | {"index": index * n_choices + choice.get("index", 0)}]}
                else:
                    usages.append(chunk["usage"])
                    timings = timings or {key: chunk[key] for key in chunk.keys() & {"timings"}}
    if usages:
        yield head | {"choices": [], "usage": total(usages)} | timings


def _sum(usages: list[Json]) -> Json:
    keys = ("prompt_tokens", "completion_tokens", "total_tokens")
    cached = sum(usage.get("prompt_tokens_details", {}).get("cached_tokens", 0) for usage in usages)
    return {key: sum(usage[key] for usage in usages) for key in keys} | {
        "prompt_tokens_details": {"cached_tokens": cached}
    }


def _total(usages: list[Json]) -> Json:
    """Of the choices of one prompt, which counts once."""
    generated = sum(usage["completion_tokens"] for usage in usages)
    return usages[0] | {"completion_tokens": generated, "total_tokens": usages[0]["prompt_tokens"] + generated}
