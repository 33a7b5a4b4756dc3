"""How one request picks its tokens."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from .._errors import ArgumentTypeError, InvalidArgumentError
from .grammar import Grammar, as_grammar

_LARGEST_FLOAT = 3.4e38


@dataclass(frozen=True)
class SamplingOptions:
    """Named as the keywords of `create_completion`; its docstring says what each does."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_last_n: int = 64
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    seed: int = 0
    grammar: Grammar | None = None
    min_keep: int = 0
    top_n_sigma: float = -1.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_seq_breakers: Sequence[str] = ("\n", ":", '"', "*")
    ignore_eos: bool = False
    reasoning_budget: int = -1
    reasoning_start: str = "<think>"
    reasoning_end: str | Sequence[str] = "</think>"  # of several, any ends the block and the first is forced
    reasoning_budget_message: str | None = None
    reasoning_start_in_prompt: bool = False

    def __post_init__(self) -> None:
        for name, whole in NUMBERS:
            object.__setattr__(self, name, _number(name, getattr(self, name), whole))
        for name in ("dry_seq_breakers", "reasoning_end"):
            object.__setattr__(self, name, _strings(name, getattr(self, name)))
        for name in ("reasoning_start", "reasoning_budget_message"):
            _check_string(name, getattr(self, name) or "")
        object.__setattr__(self, "grammar", as_grammar(self.grammar))

        for name in ("dynatemp_exponent", "dry_allowed_length"):
            if getattr(self, name) < 0:
                raise InvalidArgumentError(f"{name} must not be negative, but is {getattr(self, name)}")
        if self.reasoning_budget >= 0 and not self.reasoning_end:
            raise InvalidArgumentError("reasoning_budget needs a reasoning_end to close the block with")


class FurtherSampling(TypedDict, total=False):
    """The options that llama-cpp-python lacks, as keywords. The methods' signatures and the server's fields follow."""

    ignore_eos: bool | None
    penalty_last_n: int | None
    min_keep: int | None
    top_n_sigma: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    xtc_probability: float | None
    xtc_threshold: float | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_seq_breakers: Sequence[str] | None
    reasoning_budget: int | None
    reasoning_start: str | None
    reasoning_end: str | Sequence[str] | None
    reasoning_budget_message: str | None
    reasoning_start_in_prompt: bool | None


NUMBERS = [(field.name, field.type is int) for field in fields(SamplingOptions) if field.type in (int, float)]


def _number(name: str, value: Any, whole: bool) -> float:
    if whole and isinstance(value, numbers.Integral):
        return int(value)
    try:
        number: float = value.__float__()  # float() would also take a string
    except (AttributeError, TypeError):
        raise ArgumentTypeError(f"{name} must be a number, not {type(value).__name__}") from None
    except OverflowError:
        number = float("inf")
    if not abs(number) < _LARGEST_FLOAT:
        raise InvalidArgumentError(f"{name} must be finite, but is {number}")
    if whole and not number.is_integer():
        raise ArgumentTypeError(f"{name} must be an integer, not {number}")
    return int(number) if whole else number


def _check_string(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} takes strings, not {type(value).__name__}")


def _strings(name: str, value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list | tuple | set | frozenset) else [] if value is None else [value]
    for item in values:
        _check_string(name, item)
    # From a list: a tuple made from an iterator is resized, and leaves a block in CPython's free lists each time.
    return tuple([item for item in values if item])
