"""Tokenizers that `Llama(tokenizer=...)` takes."""

from __future__ import annotations

import abc
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from . import _internals
from ._native.loading import load_vocabulary

__all__ = ["BaseLlamaTokenizer", "LlamaHFTokenizer", "LlamaTokenizer"]

_Result = TypeVar("_Result")


class BaseLlamaTokenizer(abc.ABC):
    """What `Llama` needs of a tokenizer."""

    @abc.abstractmethod
    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        """The token ids of a text.

        Args:
            text: UTF-8 bytes.
            add_bos: Add the tokens that the model wants around a text, such as BOS.
            special: Read the spelling of a control token as that token.
        """

    @abc.abstractmethod
    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        """The UTF-8 bytes that tokens add to a text.

        Args:
            tokens: The ids.
            prev_tokens: Those that come before, for tokenizers that spell a token by its context.
            special: Spell control tokens too.
        """


class LlamaTokenizer(BaseLlamaTokenizer):
    """The vocabulary inside a model's GGUF. It raises `ClosedError` once that model is closed or dropped."""

    _residence: Any = None  # wakes a sleeping model

    def __init__(self, llama: Any) -> None:
        """Borrow a model's vocabulary.

        Args:
            llama: The `Llama` that owns it.
        """
        self._model: _internals.LlamaModel = getattr(llama, "_vocabulary", None) or llama._model
        self._residence = getattr(llama, "_residence", None)

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        return self._ask(self._model.tokenize, text, add_bos, special)

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        return self._ask(self._model.detokenize, tokens, special)

    def _ask(self, method: Callable[..., _Result], *arguments: object) -> _Result:
        result: _Result = self._residence.run(method, *arguments) if self._residence else method(*arguments)
        return result

    def encode(self, text: str, add_bos: bool = True, special: bool = True) -> list[int]:
        """`tokenize` for a string.

        Args:
            text: The string. Lone surrogates are dropped.
            add_bos: Add the tokens that the model wants around a text, such as BOS.
            special: Read the spelling of a control token as that token.
        """
        return self.tokenize(text.encode(errors="ignore"), add_bos, special)

    def decode(self, tokens: list[int]) -> str:
        """`detokenize` to a string, without control tokens and broken characters.

        Args:
            tokens: The ids.
        """
        return self.detokenize(tokens).decode(errors="ignore")

    @classmethod
    def from_ggml_file(cls, path: str) -> LlamaTokenizer:
        """Load the vocabulary alone. The tokenizer owns it.

        Args:
            path: A model's GGUF file.
        """
        return cls(SimpleNamespace(_model=_internals.LlamaModel._wrap(load_vocabulary(path))))


class LlamaHFTokenizer(BaseLlamaTokenizer):
    """A tokenizer of the `transformers` library."""

    def __init__(self, hf_tokenizer: Any) -> None:
        """Wrap a loaded tokenizer.

        Args:
            hf_tokenizer: What `transformers.AutoTokenizer` gave, or anything with its `encode` and `decode`.
        """
        self.hf_tokenizer = hf_tokenizer

    def tokenize(self, text: bytes, add_bos: bool = True, special: bool = True) -> list[int]:
        """The token ids of a text. The spelling of a control token is always read as that token.

        Args:
            text: UTF-8 bytes.
            add_bos: Has no effect.
            special: Add the tokens that the tokenizer wants around a text, such as BOS.
        """
        return list(self.hf_tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=special))

    def detokenize(self, tokens: list[int], prev_tokens: list[int] | None = None, special: bool = False) -> bytes:
        def spell(ids: list[int]) -> bytes:
            text: str = self.hf_tokenizer.decode(ids, skip_special_tokens=not special)
            return text.encode(errors="ignore")

        before = [] if prev_tokens is None else list(prev_tokens)
        return spell([*before, *tokens])[len(spell(before)) :]

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str) -> LlamaHFTokenizer:
        """Load a tokenizer with `transformers`.

        Args:
            pretrained_model_name_or_path: A repository on the Hugging Face Hub, or a folder.
        """
        try:
            import transformers
        except ImportError:
            raise ImportError("LlamaHFTokenizer.from_pretrained needs `pip install transformers`.") from None
        automatic: Any = transformers.AutoTokenizer
        return cls(automatic.from_pretrained(pretrained_model_name_or_path))
