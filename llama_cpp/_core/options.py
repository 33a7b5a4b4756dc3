"""The keywords of a completion, as one frozen object behind the public signatures."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from .._engine.text import checked_stops
from .._errors import ArgumentTypeError
from .._native.params import whole_number
from .._native.sampler import SamplingOptions

RANDOM_SEED = 0xFFFFFFFF
_ANY_INTEGER = 2**128
_SAMPLING = frozenset(field.name for field in fields(SamplingOptions)) - {"seed"}
_AS_GIVEN = (
    "suffix",
    "echo",
    "stream",
    "model",
    "stopping_criteria",
    "logits_processor",
    "logit_bias",
    "lora",
    "timings",
)
COMPLETION_KEYWORDS = _SAMPLING | {*_AS_GIVEN, "max_tokens", "logprobs", "stop", "stream_options", "seed", "tfs_z", "n"}


@dataclass(frozen=True)
class CompletionOptions:
    sampling: SamplingOptions
    model: str  # the name that the reply bears
    suffix: str | None = None
    max_tokens: int | None = None
    logprobs: int | None = None
    echo: bool = False
    stop: Sequence[str] = ()
    stream: bool = False
    stopping_criteria: Any = None
    logits_processor: Any = None
    logit_bias: Mapping[Any, float] | None = None
    lora: Any = None
    timings: bool = False
    draft_model: Any = None
    spm_infill: bool = False
    visible_tokens: frozenset[int] = frozenset()  # special tokens that are to appear in the text
    scores_every_token: bool = False  # a whole reply's logprobs also list each BOS, and the token that ends it

    @classmethod
    def of(cls, keywords: Mapping[str, Any], *, penalty_last_n: int, **settings: Any) -> "CompletionOptions":
        """None stands for an option's default, as it does in OpenAI's requests. Keywords win over the rest."""
        given = {name: value for name, value in keywords.items() if value is not None}
        settings |= {name: given[name] for name in _AS_GIVEN if name in given}
        if not isinstance(given.get("suffix", ""), str):
            raise ArgumentTypeError(f"suffix must be a str, not {type(given['suffix']).__name__}.")
        if (most := whole_number("max_tokens", given.get("max_tokens", 0), -_ANY_INTEGER, _ANY_INTEGER)) > 0:
            settings["max_tokens"] = most
        if "logprobs" in given:
            settings["logprobs"] = whole_number("logprobs", given["logprobs"], 0)
        sampling: dict[str, Any] = {"penalty_last_n": penalty_last_n} | {
            name: given[name] for name in _SAMPLING & given.keys()
        }
        return cls(SamplingOptions(**sampling), stop=checked_stops(given.get("stop")), **settings)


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
