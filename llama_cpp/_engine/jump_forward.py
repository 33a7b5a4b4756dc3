"""Drafts the text that a grammar forces, so that keys and punctuation take one step and not one for each token.

Forced text alone ends at every optional space, so `JsonGuesser` carries the draft over the small choices between.
"""

from bisect import bisect_right
from itertools import accumulate

import numpy as np

from .._errors import EngineError, GrammarError
from .._native.context import Ids
from .._native.model import Model
from .._native.sampler import Sampler
from .drafts import NO_TOKENS, Draft, Drafter
from .json_guesses import JsonGuesser
from .sequence import Sequence

# Values are looked up in this many of the prompt's last tokens.
_PROMPT_TOKENS = 4096
_BYTES_PER_TOKEN = 5
# Guessing stops where the chance that all of it is right falls below this.
_WORTH_GUESSING = 0.12
# The model may split a text differently from its tokenizer, and join the last token with what follows.
_SAME_SPLIT, _SAME_LAST_TOKEN = 0.98, 0.9


class GrammarDrafter(Drafter):
    drafts_with_prompt = True

    def __init__(self, model: Model, sampler: Sampler) -> None:
        self._model, self._sampler = model, sampler
        self._guesser = JsonGuesser(b"")
        self._pieces: dict[int, bytes] = {}
        self._last = b""
        self._lead: bytes | None = None

    def begin(self, prompt: Ids) -> None:
        recent = prompt[-_PROMPT_TOKENS:]
        self._guesser = JsonGuesser(self._model.detokenize(recent[recent >= 0].tolist(), True))

    def observe(self, tokens: Ids) -> None:
        pieces = [self._piece(token) for token in tokens.tolist()]
        self._guesser.observe(b"".join(pieces))
        self._last = pieces[-1]

    def draft(self, ids: Ids, sequence: Sequence, limit: int) -> Draft:
        try:
            text, guesses = self._likely_text(limit * _BYTES_PER_TOKEN)
            tokens = self._tokenize(text) if text else []
        except (GrammarError, EngineError):
            # Looking ahead took too much work, or the tokenizer cannot spell the text. The request may do neither.
            self.longest = 0
            return Draft(NO_TOKENS)
        if not tokens:
            return Draft(NO_TOKENS)
        ends = list(accumulate(len(self._piece(token)) for token in tokens))
        chances = [_SAME_SPLIT] * (len(tokens) - 1) + [_SAME_LAST_TOKEN]
        for offset, chance in guesses:
            if (index := bisect_right(ends, offset)) < len(chances):
                chances[index] *= chance
        return Draft(np.array(tokens, np.intc), chances)

    def _likely_text(self, size: int) -> tuple[bytes, list[tuple[int, float]]]:
        """Forced text and guesses in turn; and for each guess, its offset and its chance."""
        self._guesser.start_draft()
        text, guesses, all_right = b"", [], 1.0
        branch = self._sampler.look_ahead()
        while branch:
            text += branch.forced
            guess = self._guesser.guess(text, branch.options, branch.keys) if len(text) < size else None
            if guess and not text and self._was_passed_over(guess.text, branch.options):
                guess = self._guesser.gap_instead(branch.options)
            if not guess or (all_right := all_right * guess.chance) < _WORTH_GUESSING:
                break
            if branch := self._sampler.look_ahead(branch, guess.text):
                guesses.append((len(text), guess.chance))
                text += guess.text
        return text, guesses

    def _was_passed_over(self, guess: bytes, options: bytes) -> bool:
        """A model that says `"` where it has a token for `",` is not about to say a comma."""
        if b" " not in options or guess[:1] not in b'",]}' or self._last[-1:] not in (b'"', b"{", b"["):
            return False
        return len(self._tokenize(self._last + guess[:1])) == 1

    def _tokenize(self, text: bytes) -> list[int]:
        """Tokens that spell `text`, or a start of it, in the middle of a longer one."""
        if self._lead is None:
            # SentencePiece puts a space before a text. A line break in front takes it, and is dropped again.
            spelled = self._model.detokenize(self._model.tokenize(b"{", False, False))
            self._lead = b"" if spelled == b"{" else b"\n"
        tokens = []
        lead, offset = self._lead, 0
        for token in self._model.tokenize(lead + text, False, True):
            piece = self._piece(token)
            if lead:
                lead = b"" if lead in piece else lead
            elif piece and text.startswith(piece, offset):
                tokens.append(token)
                offset += len(piece)
            else:
                break
        return tokens

    def _piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._model.piece(token, True)
        return self._pieces[token]
