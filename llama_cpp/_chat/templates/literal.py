"""Keeping special tokens that are typed in a message as plain text."""

import re
import secrets
from itertools import pairwise
from typing import Any

from ..._native.chat import control_pattern
from ..._native.model import Model
from ..._native.projector import Text
from ..messages import Message, parts_of, utf8


class Masks:
    """Hides such tokens while the template renders, so that all those in its output are its own."""

    def __init__(self, model: Model) -> None:
        self._control = control_pattern(model)
        self._fence = secrets.token_hex(8)
        self._mask = re.compile(f"{self._fence}x([0-9a-f]*)x")

    def hide(self, message: Message) -> Message:
        hidden = {key: self._hidden(value) for key, value in message.items()}
        parts = parts_of(hidden) or []
        for part, following in pairwise(parts):
            # A template may join two parts, each with half a token.
            if part.get("type") == following.get("type") == "text" and not part["text"][-1:].isspace():
                part["text"] += self._masked("")
        return hidden

    def _masked(self, text: str) -> str:
        return f"{self._fence}x{text.encode().hex()}x"

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda match: self._masked(match[0]), value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return [self._hidden(item) for item in value] if isinstance(value, (list, tuple)) else value

    def split(self, prompt: str) -> list[Text]:
        """The prompt, cut at the special tokens around each masked run: where a tokenizer would cut it too."""
        parts: list[Text] = []
        kept: list[str] = []
        for piece in self._control.split(prompt):
            if self._fence in piece:
                text = self._mask.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
                parts += [Text(utf8("".join(kept)), True), Text(utf8(text), False)]
                kept.clear()
            else:
                kept.append(piece)
        return [part for part in [*parts, Text(utf8("".join(kept)), True)] if part.text]
