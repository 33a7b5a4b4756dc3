"""Log-probabilities of tokens, from the model's logits before any bias, processor or sampler."""

from typing import Any, NamedTuple

import numpy as np

from .._native.context import Floats


class TokenScore(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


def log_softmax(logits: Any, axis: int = -1) -> Floats:
    values = np.asarray(logits, np.single)
    peak = values.max(axis, keepdims=True)
    shifted = values - np.where(np.isfinite(peak), peak, np.single(0))
    with np.errstate(divide="ignore"):
        shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted


def score(logits: Floats, token: int, n_top: int) -> TokenScore:
    logprobs = log_softmax(logits)
    return TokenScore(token, float(logprobs[token]), [(i, float(logprobs[i])) for i in _best(logprobs, n_top)])


def _best(values: Floats, count: int) -> list[int]:
    if count <= 0:
        return []
    # The count-th best of any sample is a floor, above which few values remain to be sorted.
    sample = values[:: max(len(values) // (count * 256), 1)]
    floor = np.partition(sample, -count)[-count] if count <= len(sample) else -np.inf
    candidates = np.flatnonzero(values >= floor)
    best: list[int] = candidates[np.argsort(values[candidates], kind="stable")[: -count - 1 : -1]].tolist()
    return best
