"""From a row of logits to a token: the processors, the sampler, and the stopping criteria."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native.context import Floats, Ids
from .._native.model import Model
from .._native.sampler import Sampler, SamplingOptions
from .callbacks import LogitsProcessorList, StoppingCriteriaList


class LogitBias:
    """`logit_bias` as a processor, so that it also reaches a `generate` that a program has replaced."""

    def __init__(self, model: Model, bias: Mapping[Any, float]) -> None:
        self._tokens, self._amounts = _bias_arrays(model, bias)

    def __call__(self, _input_ids: Ids, scores: Floats) -> Floats:
        scores[self._tokens] += self._amounts
        return scores


class Picker:
    def __init__(
        self,
        model: Model,
        sampling: SamplingOptions,
        processors: Any = None,
        criteria: Any = None,
        n_top_logprobs: int | None = None,
    ) -> None:
        self.n_top_logprobs = n_top_logprobs
        self._processors = LogitsProcessorList(callables("logits_processor", processors))
        self._criteria = StoppingCriteriaList(callables("stopping_criteria", criteria))
        self.sampler = Sampler(model, sampling)

    def pick(self, ids: Ids, logits: Floats) -> int | None:
        """The token that follows `ids`, or None if a criterion stops there. Neither array is changed."""
        token = self.sampler.sample(processed(self._processors, ids, logits) if self._processors else logits)
        return None if self._criteria and self._criteria(_for_callbacks(ids), logits.copy()) else token

    def close(self) -> None:
        self.sampler.close()


def processed(processors: Iterable[Any], ids: Ids, logits: Floats) -> Floats:
    row = logits.copy()
    for process in processors:
        is_ours = isinstance(process, LogitBias)
        row = process(ids, row) if is_ours else _checked_row(process(_for_callbacks(ids), row), len(logits))
    return row


def plain_bias(model: Model, bias: Mapping[Any, float]) -> dict[int, float]:
    tokens, amounts = _bias_arrays(model, bias)
    return dict(zip(tokens.tolist(), amounts.tolist(), strict=True))


def with_bias(model: Model, processors: Any, bias: Mapping[Any, float] | None) -> Any:
    if not bias:
        return processors
    return LogitsProcessorList([*callables("logits_processor", processors), LogitBias(model, bias)])


def callables(name: str, given: Any) -> list[Any]:
    """A subclass of our lists may override `__call__`, so whatever can be called is called as a whole."""
    if given is None or (isinstance(given, list) and not given):
        return []
    if callable(given) and type(given) is not LogitsProcessorList:
        return [given]
    if isinstance(given, Iterable) and all(map(callable, hooks := list(given))):
        return hooks
    raise ArgumentTypeError(f"{name} must be a function, or a list of functions, of (input_ids, scores).")


def _for_callbacks(ids: Ids) -> Ids:
    """A copy in which media cells read as token 0, so that every id can be detokenized."""
    return np.maximum(ids, 0)


def _checked_row(result: Any, n_vocab: int) -> Floats:
    try:
        row = np.array(result, np.single).reshape(-1)
    except (TypeError, ValueError):
        row = np.empty(0, np.single)
    if len(row) != n_vocab:
        raise InvalidArgumentError(f"A logits processor must return {n_vocab} scores, not {result!r:.80}.")
    return row


def _bias_arrays(model: Model, bias: Mapping[Any, float]) -> tuple[Ids, Floats]:
    try:
        by_token = {int(token): float(amount) for token, amount in bias.items()}
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise ArgumentTypeError(f"logit_bias must map token ids to numbers: {error}.") from None
    with np.errstate(over="ignore"):
        amounts = np.array(list(by_token.values()), np.single)
    if np.isnan(amounts).any():
        raise InvalidArgumentError("logit_bias holds a NaN. Use -inf to ban a token.")
    return np.array(model.checked_tokens(by_token), np.intc), amounts
