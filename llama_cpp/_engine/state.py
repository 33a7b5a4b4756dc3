"""A saved context, and the checks that stand between it and llama.cpp."""

import numbers
import struct
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt

from .._errors import StateError
from .state_blob import check_structure

FORMAT_VERSION = 1

MediaSpans = tuple[tuple[int, int, int], ...]  # start, cells, positions


class LlamaState:
    """What `Llama.save_state` returns. It pickles."""

    __module__ = "llama_cpp.llama"  # the name in every stored pickle

    # A state made by hand, or pickled by llama-cpp-python, keeps these defaults.
    format_version: int | None = None
    fingerprint: str | None = None
    checksum: int | None = None
    _media_spans: MediaSpans = ()
    _scores_seal: tuple[int, int] | None = None  # size and checksum

    def __init__(
        self,
        input_ids: npt.NDArray[np.intc],
        scores: npt.NDArray[np.single],
        n_tokens: int,
        llama_state: bytes,
        llama_state_size: int,
        seed: int,
    ) -> None:
        """Put a state together from its parts. It has no checksum, so `load_state` checks only its structure.

        Args:
            input_ids: Token ids, of which the first `n_tokens` count.
            scores: Rows of logits, each as wide as the vocabulary.
            n_tokens: How many tokens were evaluated.
            llama_state: llama.cpp's copy of the context.
            llama_state_size: The length of that copy in bytes.
            seed: The seed that loading the state sets.
        """
        self.input_ids = input_ids
        self.scores = scores
        self.n_tokens = n_tokens
        self.llama_state = llama_state
        self.llama_state_size = llama_state_size
        self.seed = seed


def raw_bytes(array: npt.ArrayLike, dtype: str) -> memoryview:
    """Without a copy, where the array already has that type."""
    return np.ascontiguousarray(array, dtype=dtype).reshape(-1).view(np.uint8).data


def _checksum(state: LlamaState) -> int:
    # CRC-32 finds every flipped bit, at gigabytes a second. It is no defence against forgery, and neither is pickle.
    checksum = zlib.crc32(struct.pack("<q", state.n_tokens) + str(state.fingerprint).encode())
    for part in (raw_bytes(state._media_spans, "<i8"), raw_bytes(state.input_ids[: state.n_tokens], "<i4")):
        checksum = zlib.crc32(part, checksum)
    return zlib.crc32(state.llama_state, checksum)


def _seal_scores(state: LlamaState) -> tuple[int, int]:
    return state.scores.size, zlib.crc32(raw_bytes(state.scores, "<f4"))


def seal(state: LlamaState, fingerprint: str, media_spans: MediaSpans) -> LlamaState:
    state.format_version = FORMAT_VERSION
    state.fingerprint = fingerprint
    state._media_spans = tuple((int(start), int(cells), int(positions)) for start, cells, positions in media_spans)
    state._scores_seal = _seal_scores(state)
    state.checksum = _checksum(state)
    return state


def verify(state: LlamaState, *, fingerprint: str, n_ctx: int, n_vocab: int) -> MediaSpans:
    """Raise `StateError` unless the state is whole and fits this model and context."""
    if getattr(state, "format_version", None) not in (None, FORMAT_VERSION):
        raise StateError(
            f"The state has format version {state.format_version!r}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade the package, or save the state again"
        )
    _check_fields(state)
    sealed = any(getattr(state, name, None) is not None for name in ("format_version", "fingerprint", "checksum"))
    if sealed:
        _check_seal(state)
    if (sealed and state.fingerprint != fingerprint) or (state.scores.size and state.scores.shape[-1] != n_vocab):
        raise StateError("The state was saved by another model. Load it into the model that saved it")
    if state.n_tokens > n_ctx:
        raise StateError(f"The state holds {state.n_tokens} tokens, and this context only {n_ctx}. Raise n_ctx")

    media_spans = state._media_spans if sealed else ()
    tokens = state.input_ids[: state.n_tokens]
    unknown = (tokens < 0) | (tokens >= n_vocab)
    for start, cells, _ in media_spans:
        unknown[start : start + cells] = False
    if unknown.any():
        raise _damaged(f"the token {tokens[unknown][0]} lies outside the vocabulary")
    if not sealed:
        check_structure(state.llama_state, n_tokens=state.n_tokens, n_ctx=n_ctx)
    return media_spans


def _damaged(reason: str) -> StateError:
    return StateError(f"The state is damaged: {reason}. Evaluate the prompt again and save a new one")


def _is_array(value: Any, kinds: str, dimensions: int) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in kinds and value.ndim == dimensions


def _check_fields(state: LlamaState) -> None:
    for name in ("n_tokens", "llama_state_size", "seed"):
        if not isinstance(getattr(state, name, None), numbers.Integral):
            raise _damaged(f"{name} is not an integer")
    if not _is_array(getattr(state, "input_ids", None), "iu", 1) or not 0 <= state.n_tokens <= len(state.input_ids):
        raise _damaged(f"input_ids is not an array of at least n_tokens integers, {state.n_tokens}")
    if not _is_array(getattr(state, "scores", None), "f", 2):
        raise _damaged("scores is not a matrix of floats")
    if not isinstance(getattr(state, "llama_state", None), bytes | bytearray):
        raise _damaged("llama_state is not bytes")
    if len(state.llama_state) != state.llama_state_size:
        raise _damaged(f"it has {len(state.llama_state)} of its {state.llama_state_size} bytes")


def _check_seal(state: LlamaState) -> None:
    try:
        whole = state.checksum == _checksum(state)
        # Programs cut `scores` down to save room. Scores of another size are theirs to answer for.
        if state._scores_seal and state._scores_seal[0] == state.scores.size:
            whole = whole and state._scores_seal[1] == _seal_scores(state)[1]
    except (AttributeError, TypeError, ValueError, OverflowError):
        whole = False
    if not whole:
        raise _damaged("its checksum does not match")
