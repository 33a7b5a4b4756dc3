"""The keywords of a completion, as one frozen object behind the public signatures."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._errors import ArgumentTypeError
from .._native.params import whole_number
from .._native.sampler import SamplingOptions

RANDOM_SEED = 0xFFFFFFFF
_ANY_INTEGER = 2**128
SAMPLING_OPTIONS = frozenset(field.name for field in fields(SamplingOptions))


@dataclass(frozen=True)
class CompletionOptions:
    sampling: SamplingOptions
    suffix: str | None
    max_tokens: int | None
    logprobs: int | None
    echo: bool
    stop: tuple[str, ...]
    stream: bool
    stream_options: Mapping[str, Any]
    model: str | None
    stopping_criteria: Any
    logits_processor: Any
    logit_bias: Mapping[Any, float] | None
    lora: Any

    @classmethod
    def of(cls, keywords: Mapping[str, Any], last_n_tokens_size: int) -> "CompletionOptions":
        """None stands for an option's default, as it does in OpenAI's requests."""
        sampling = {name: keywords[name] for name in SAMPLING_OPTIONS - {"seed"} if keywords.get(name) is not None}
        checked = {name: keywords[name] for name in _OWN_OPTIONS}
        if not isinstance(keywords["suffix"], (str, type(None))):
            raise ArgumentTypeError(f"suffix must be a str, not {type(keywords['suffix']).__name__}.")
        if keywords["max_tokens"] is not None:
            most = whole_number("max_tokens", keywords["max_tokens"], -_ANY_INTEGER, _ANY_INTEGER)
            checked["max_tokens"] = most if most > 0 else None
        if keywords["logprobs"] is not None:
            checked["logprobs"] = whole_number("logprobs", keywords["logprobs"], 0)
        checked["stop"] = _stops(keywords["stop"])
        checked["stream_options"] = keywords["stream_options"] or {}
        if not isinstance(checked["stream_options"], Mapping):
            raise ArgumentTypeError('stream_options must be a dict such as {"include_usage": True}.')
        return cls(SamplingOptions(**{"penalty_last_n": last_n_tokens_size, **sampling}), **checked)


_OWN_OPTIONS = frozenset(field.name for field in fields(CompletionOptions)) - {"sampling"}
COMPLETION_OPTIONS = _OWN_OPTIONS | SAMPLING_OPTIONS | {"tfs_z", "n"}


def checked_seed(seed: Any) -> int:
    return whole_number("seed", seed, -_ANY_INTEGER, _ANY_INTEGER)


def is_random(seed: int) -> bool:
    """-1 and its 32-bit twin ask for a new seed each time."""
    return seed & RANDOM_SEED == RANDOM_SEED


def following_seed(seed: int) -> int:
    """Calls without a seed go on from the last explicit one, so that a seeded program repeats as a whole."""
    return seed if is_random(seed) else random.Random(seed).randint(0, 2**32)


def sampler_seed(seed: int) -> int:
    return random.SystemRandom().randrange(RANDOM_SEED) if is_random(seed) else seed & RANDOM_SEED


def _stops(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, (list, tuple, set, frozenset)) else (stop,)
    if not all(isinstance(text, str) for text in stops):
        raise ArgumentTypeError("stop must be a str or a list of str.")
    return stops
