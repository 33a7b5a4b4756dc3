"""Candidate arrays, and the members of a sampler chain that run Python code."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import llama_cpp as raw
from .._native.context import Floats
from .._native.model import Model
from .._native.sampler import Sampler, SamplingOptions


class LlamaTokenDataArray:
    def __init__(self, *, n_vocab: int) -> None:
        self.n_vocab = n_vocab
        self.candidates_data = np.zeros(n_vocab, np.dtype(raw.llama_token_data)).view(np.recarray)
        self.candidates = raw.llama_token_data_array(
            (raw.llama_token_data * n_vocab).from_buffer(self.candidates_data.data), n_vocab, -1, False
        )

    def copy_logits(self, logits: Floats) -> None:
        rows = self.candidates_data
        rows["id"], rows["logit"], rows["p"] = np.arange(self.n_vocab), logits, 0
        self.candidates.size, self.candidates.selected, self.candidates.sorted = self.n_vocab, -1, False


class Stage:
    """Its owner must keep it alive for as long as the chain that `make_native()` went into."""

    def __init__(self, apply: Callable[[Any], object] | None = None) -> None:
        self._apply = apply
        self.failures: list[BaseException] = []

    def make_native(self) -> Any:
        return raw.llama_sampler_init(_INTERFACE, id(self))

    def apply(self, candidates: Any) -> None:
        if self._apply:
            self._apply(candidates)

    def accept(self, token: int) -> None:
        pass

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


class EngineStage(Stage):
    """Selects the token that a completion with the same options would."""

    def __init__(self, model: Model, options: SamplingOptions, process: Callable[[Floats], Floats] | None) -> None:
        super().__init__()
        self._model, self._options, self._process = model, options, process
        self.seed = options.seed
        self._sampler = Sampler(model, options)
        self._picked: int | None = None

    def apply(self, candidates: Any) -> None:
        rows = np.ctypeslib.as_array(candidates.contents.data, (candidates.contents.size,))
        logits = np.full(self._model.n_vocab, -np.inf, np.single)
        logits[rows["id"]] = rows["logit"]
        self._picked = self._sampler.sample(self._process(logits) if self._process else logits)
        candidates.contents.selected = np.flatnonzero(rows["id"] == self._picked)[0]

    def accept(self, token: int) -> None:
        picked, self._picked = self._picked, None
        if token != picked:  # Picking a token has accepted it.
            self._sampler.accept(token)

    def reset(self) -> None:
        self._sampler.close()
        self._sampler, self._picked = Sampler(self._model, self._options), None

    def close(self) -> None:
        self._sampler.close()


def _forward_to(method: str) -> Callable[..., None]:
    def callback(sampler: Any, *arguments: object) -> None:
        stage = ctypes.cast(sampler.contents.ctx, ctypes.py_object).value
        try:
            getattr(stage, method)(*arguments)
        except BaseException as error:  # ctypes would print it and go on.
            stage.failures[:] = [error]

    return callback


_NAME = ctypes.create_string_buffer(b"python")
# As an address, because ctypes leaks a string that a callback returns.
_name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _: ctypes.addressof(_NAME))
_INTERFACE = raw.llama_sampler_i(
    name=ctypes.cast(_name, raw.llama_sampler_i_name),
    apply=raw.llama_sampler_i_apply(_forward_to("apply")),
    accept=raw.llama_sampler_i_accept(_forward_to("accept")),
    reset=raw.llama_sampler_i_reset(_forward_to("reset")),
)
