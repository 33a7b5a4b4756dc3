"""Picks the tokens of one request. The work on logits is in shim/sampler.cpp."""

from __future__ import annotations

import ctypes
from collections import deque
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt

from .._errors import GrammarError, InvalidArgumentError
from .._limits import limits
from .bridge import Function, take_text
from .buffers import address_of
from .grammar import Grammar
from .handle import Handle
from .sampling_options import NUMBERS, SamplingOptions
from .watchers import Reasoning, Trigger

if TYPE_CHECKING:
    from .model import Model

__all__ = ["Branch", "Sampler", "SamplingOptions"]

_new = Function("shim_sampler_new", c_void_p, c_void_p, c_void_p, c_void_p, c_size_t)
_free = Function("shim_sampler_free", c_void_p)
_constrain = Function("shim_sampler_constrain", c_void_p, c_char_p, c_size_t, c_char_p, c_size_t, c_uint64)
_sample = Function("shim_sampler_sample", c_void_p, c_void_p, c_bool)
_force = Function("shim_sampler_force", c_void_p, c_int32, c_bool)
_feed_grammar = Function("shim_sampler_feed_grammar", c_void_p, c_int32, c_char_p, c_size_t)
_look_ahead = Function("shim_sampler_look_ahead", c_void_p, c_void_p, c_char_p, c_size_t)

# The shim's `Settings` has the real numbers of `SamplingOptions` in their order, and then the whole ones.
_FLOATS = [name for name, whole in NUMBERS if not whole]
_INTEGERS = [name for name, whole in NUMBERS if whole and name not in ("seed", "reasoning_budget")]


class _Settings(ctypes.Structure):
    _fields_ = (
        *((name, c_float) for name in _FLOATS),
        *((name, c_int32) for name in _INTEGERS),
        ("seed", c_uint32),
        ("ignore_eos", c_bool),
    )


def _settings(options: SamplingOptions) -> _Settings:
    return _Settings(
        *(getattr(options, name) for name in _FLOATS),
        *(min(max(getattr(options, name), -1), 2**31 - 1) for name in _INTEGERS),
        options.seed,
        bool(options.ignore_eos),
    )


class Branch(NamedTuple):
    """The next place at which the grammar leaves a choice."""

    state: int
    # The text on the way there.
    forced: bytes
    # The ASCII characters that may follow; then 0x80 if anything else may, and 0xFF if the text may end.
    options: bytes
    # Inside an object's key, the rest of each of the first few keys that it can become.
    keys: list[bytes]


class Sampler:
    def __init__(self, model: Model, options: SamplingOptions) -> None:
        self._model = model
        self._options = options
        self._constrained = False
        self._trigger: Trigger | None = None
        self._reasoning: Reasoning | None = None
        self._forced: deque[int] = deque()

        breakers = [breaker.encode(errors="replace") for breaker in options.dry_seq_breakers]
        self._handle = Handle.create(
            "sampler",
            _new,
            model.vocab,
            ctypes.byref(_settings(options)),
            (c_char_p * len(breakers))(*breakers),
            len(breakers),
            free=_free,
            parent=model.handle,
        )
        try:
            self._begin(options.grammar)
        except BaseException:
            self.close()
            raise

    def sample(self, logits: npt.NDArray[np.float32]) -> int:
        """Pick the next token and take it as said. `logits` is left unchanged."""
        row = np.require(logits, np.float32, ("C", "W"))
        if row.shape != (self._model.n_vocab,):
            raise InvalidArgumentError(f"Logits must have the shape ({self._model.n_vocab},), not {row.shape}")
        token = self._close_reasoning() if self._reasoning else None
        if token is None:
            with self._handle.lock:
                token = _sample(self._handle, address_of(row), self._constrained)
        self._watch(token)
        return token

    def accept(self, token: int) -> None:
        """Take a token that was chosen elsewhere as said."""
        (token,) = self._model.checked_tokens((token,))
        if not self._take(token):
            raise GrammarError(f"The grammar does not allow the token {token} here")
        self._watch(token)

    def look_ahead(self, start: Branch | None = None, text: bytes = b"") -> Branch | None:
        """The branch after `text`, which follows `start` or else all that was said. None if the grammar forbids it,
        or does not apply yet. A branch is valid until the next token is said."""
        if not self._constrained:
            return None
        state = c_uint32(start.state if start else 0)
        with self._handle.lock:
            found = take_text(_look_ahead(self._handle, ctypes.addressof(state), text, len(text)))
        forced, _, options = found.rpartition(b"\0")
        options, *keys = options.split(b"\xfe")
        return Branch(state.value, forced, options, keys) if state.value else None

    def close(self) -> None:
        self._handle.close()

    def _begin(self, grammar: Grammar | None) -> None:
        if grammar:
            self._start_grammar(grammar)
        options = self._options
        if options.reasoning_end and (self._trigger or options.reasoning_budget >= 0):
            self._reasoning = Reasoning(
                options.reasoning_start or "",
                options.reasoning_end,
                options.reasoning_budget,
                bool(options.reasoning_start_in_prompt),
            )
            self._reasoning.see(grammar.prefill.encode() if grammar else b"", cost=0)

    def _start_grammar(self, grammar: Grammar) -> None:
        source, root = grammar.source(), grammar.root.encode(errors="replace")
        with self._handle.lock:
            _constrain(self._handle, source, len(source), root, limits.grammar_depth, limits.grammar_steps)
        self._constrained = not grammar.lazy
        if grammar.lazy:
            self._trigger = Trigger(grammar)
        elif grammar.prefill and not self._feed(self._pieces(grammar.prefill)):
            raise GrammarError(f"The grammar does not begin with the end of the prompt, {grammar.prefill[:200]!r}")

    def _pieces(self, text: str) -> list[tuple[int, bytes]]:
        """The tokens of `text`, without the spaces that some tokenizers put in front of words."""
        rest = text.encode()
        pieces = []
        for token in self._model.tokenize(rest, False, True):
            piece = self._model.piece(token, True)
            if not rest.startswith(piece):
                piece = piece.removeprefix(b" ")
            if piece:
                rest = rest.partition(piece)[2]
                pieces.append((token, piece))
        return pieces

    def _feed(self, pieces: list[tuple[int, bytes]]) -> bool:
        with self._handle.lock:
            return all(_feed_grammar(self._handle, token, piece, len(piece)) for token, piece in pieces)

    def _take(self, token: int) -> bool:
        with self._handle.lock:
            return bool(_force(self._handle, token, self._constrained))

    def _close_reasoning(self) -> int | None:
        """The next token of the message and tag that end a block whose budget is spent."""
        if not self._forced and self._reasoning and self._reasoning.over_budget:
            closing = (self._options.reasoning_budget_message or "") + self._options.reasoning_end[0]
            self._forced.extend(token for token, _ in self._pieces(closing))
        if not self._forced:
            return None
        token = self._forced.popleft()
        if self._take(token):
            return token
        # The grammar outranks the budget.
        self._forced.clear()
        self._reasoning = None
        return None

    def _watch(self, token: int) -> None:
        if not (self._reasoning or self._trigger):
            return
        piece = self._model.piece(token, True)
        if self._reasoning:
            was_inside = self._reasoning.inside
            closing = self._reasoning.see(piece)
            if was_inside:
                # Thoughts fire no trigger, but the closing tag may be one.
                if not closing:
                    return
                piece = closing
        if self._trigger and self._options.grammar and (pieces := self._trigger.see(token, piece)):
            if self._feed(pieces):
                self._constrained, self._trigger, self._reasoning = True, None, None
            else:
                # The token that completed the trigger went on with something else: wait for the next one.
                self._start_grammar(self._options.grammar)
