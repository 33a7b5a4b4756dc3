"""Tokenizers that `Llama(tokenizer=...)` takes."""

from __future__ import annotations

import abc
from types import SimpleNamespace
from typing import Any

from . import _internals
from ._native.loading import load_vocabulary

__all__ = ["BaseLlamaTokenizer", "LlamaHFTokenizer", "LlamaTokenizer"]


class BaseLlamaTokenizer(abc.ABC):
    @abc.abstractmethod
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        """Ids for UTF-8 `text`. With `special`, the spellings of control tokens become those tokens."""

    @abc.abstractmethod
    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        """The bytes that `tokens` add after `prev_tokens`. Without `special`, control tokens add none."""


class LlamaTokenizer(BaseLlamaTokenizer):
    """The vocabulary inside a model's GGUF. It raises `ClosedError` once that model is closed or dropped."""

    def __init__(self, llama: Any) -> None:
        self._model: _internals.LlamaModel = llama._model

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._model.tokenize(text, add_bos, special)

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        return self._model.detokenize(tokens, special)

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        return self.tokenize(text.encode(errors="ignore"), add_bos, special)

    def decode(self, tokens: list[int]) -> str:
        return self.detokenize(tokens).decode(errors="ignore")

    @classmethod
    def from_ggml_file(cls, path: str) -> LlamaTokenizer:
        """Load the vocabulary alone. The tokenizer owns it."""
        return cls(SimpleNamespace(_model=_internals.LlamaModel._wrap(load_vocabulary(path))))


class LlamaHFTokenizer(BaseLlamaTokenizer):
    """A tokenizer of the `transformers` library."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self.hf_tokenizer = hf_tokenizer

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return list(self.hf_tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=special))

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        def spell(ids: list[int]) -> bytes:
            text: str = self.hf_tokenizer.decode(ids, skip_special_tokens=not special)
            return text.encode(errors="ignore")

        before = [] if prev_tokens is None else list(prev_tokens)
        return spell([*before, *tokens])[len(spell(before)) :]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str) -> LlamaHFTokenizer:
        try:
            import transformers
        except ImportError:
            raise ImportError("LlamaHFTokenizer.from_pretrained needs `pip install transformers`.") from None
        automatic: Any = transformers.AutoTokenizer
        return cls(automatic.from_pretrained(pretrained_model_name_or_path))
