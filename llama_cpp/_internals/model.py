"""`LlamaModel`, which is also what `Llama._model` is."""

import ctypes
from collections.abc import Callable, Iterable
from typing import TypeVar

from typing_extensions import Self

from .. import llama_cpp as raw
from .._native import log
from .._native.model import Model
from .owner import Owner

_Result = TypeVar("_Result")


def _vocabulary_getter(getter: Callable[[int], _Result]) -> Callable[["LlamaModel"], _Result]:
    def method(self: "LlamaModel") -> _Result:
        with self._handle.lock:
            return getter(self._native.vocab)

    return method


class LlamaModel(Owner):
    def __init__(self, *, path_model: str, params: raw.llama_model_params, verbose: bool = True) -> None:
        log.set_verbosity(bool(verbose))
        self._adopt(Model(path_model, params), verbose)

    @classmethod
    def _wrap(cls, model: Model, verbose: bool = False) -> Self:
        adapter = cls.__new__(cls)
        adapter._adopt(model, verbose)
        return adapter

    def _adopt(self, model: Model, verbose: bool) -> None:
        self._native, self._handle = model, model.handle
        self.path_model, self.params, self.verbose = model.path, model.params, verbose

    @staticmethod
    def default_params() -> raw.llama_model_params:
        return raw.llama_model_default_params()

    @property
    def model(self) -> int | None:
        return self._address

    @property
    def vocab(self) -> int | None:
        return None if self._handle.closed else self._native.vocab

    vocab_type = _vocabulary_getter(raw.llama_vocab_type)
    n_vocab = _vocabulary_getter(raw.llama_vocab_n_tokens)
    token_bos = token_cls = _vocabulary_getter(raw.llama_vocab_bos)
    token_eos = _vocabulary_getter(raw.llama_vocab_eos)
    token_eot = _vocabulary_getter(raw.llama_vocab_eot)
    token_sep = _vocabulary_getter(raw.llama_vocab_sep)
    token_nl = _vocabulary_getter(raw.llama_vocab_nl)
    token_prefix = _vocabulary_getter(raw.llama_vocab_fim_pre)
    token_middle = _vocabulary_getter(raw.llama_vocab_fim_mid)
    token_suffix = _vocabulary_getter(raw.llama_vocab_fim_suf)
    add_bos_token = _vocabulary_getter(raw.llama_vocab_get_add_bos)
    add_eos_token = _vocabulary_getter(raw.llama_vocab_get_add_eos)

    def n_ctx_train(self) -> int:
        return self._call(raw.llama_model_n_ctx_train)

    def n_embd(self) -> int:
        return self._call(raw.llama_model_n_embd)

    def n_params(self) -> int:
        return self._call(raw.llama_model_n_params)

    def size(self) -> int:
        return self._call(raw.llama_model_size)

    def rope_freq_scale_train(self) -> float:
        return self._call(raw.llama_model_rope_freq_scale_train)

    def desc(self) -> str:
        text = ctypes.create_string_buffer(self._call(raw.llama_model_desc, None, 0) + 1)
        self._call(raw.llama_model_desc, text, len(text))
        return text.value.decode(errors="replace")

    def metadata(self) -> dict[str, str]:
        self._handle.check_open()
        return dict(self._native.metadata)

    def token_get_text(self, token: int) -> str:
        return self._native.token_text(token)

    def token_get_score(self, token: int) -> float:
        return self._about_token(raw.llama_vocab_get_score, token)

    def token_get_attr(self, token: int) -> int:
        return self._about_token(raw.llama_vocab_get_attr, token)

    def _about_token(self, getter: Callable[[int, int], _Result], token: int) -> _Result:
        if not self._native.has_tokenizer:
            raise self._native.invalid_token(token)
        with self._handle.lock:
            return getter(self._native.vocab, *self._native.checked_tokens([token]))

    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        return self._native.tokenize(text, add_bos, special)

    def token_to_piece(self, token: int, special: bool = False) -> bytes:
        return self._native.piece(token, special)

    def detokenize(self, tokens: Iterable[int], special: bool = False) -> bytes:
        return self._native.detokenize(tokens, special)
