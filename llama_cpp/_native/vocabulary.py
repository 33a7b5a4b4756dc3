"""A model without its weights or any device, which stands in for one that another process has loaded."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import llama_cpp as raw
from .bridge import shim
from .files import checked_gguf
from .model import Model
from .params import model_params
from .preflight import preflight_model

_OF_THIS_PROCESS = ("handle", "closing", "params", "path")
_ALWAYS_KNOWN = ("n_layer", "n_params", "is_recurrent", "is_hybrid")
_KNOWN_WITH_WEIGHTS = ("n_ctx_train", "n_embd", "n_embd_inp", "n_embd_out", "n_head", "n_head_kv", "n_swa")


class ModelFacts(NamedTuple):
    attributes: dict[str, Any]
    answers: dict[str, int]  # by the name of the raw getter


def facts_of(model: Model) -> ModelFacts:
    names = _ALWAYS_KNOWN + (_KNOWN_WITH_WEIGHTS if model.ask(raw.llama_model_n_layer) else ())
    answers = {f"llama_model_{name}": model.ask(getattr(raw, f"llama_model_{name}")) for name in names}
    return ModelFacts({name: value for name, value in vars(model).items() if name not in _OF_THIS_PROCESS}, answers)


class Vocabulary(Model):
    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` are the keywords of `Llama`."""
        params = model_params(options)
        params.vocab_only, params.load_mode, params.split_mode = (
            True,
            raw.LLAMA_LOAD_MODE_NONE,
            raw.LLAMA_SPLIT_MODE_LAYER,
        )
        # Given no list, even an empty one, llama.cpp would look for devices, which starts their runtimes.
        self._no_devices = (ctypes.c_void_p * 1)()
        params.devices = ctypes.addressof(self._no_devices)
        path = checked_gguf(options["model_path"], "Model")
        preflight_model(path, params, raw.llama_context_default_params())
        self._answers: dict[str, int] = {}
        super().__init__(path, params)

    def learn(self, facts: ModelFacts) -> None:
        vars(self).update(facts.attributes)
        self._answers = facts.answers

    def ask(self, getter: Callable[..., int], *, of_vocab: bool = False) -> int:
        if of_vocab:
            return super().ask(getter, of_vocab=True)
        self.handle.check_open()
        return self._answers[getter.__name__]

    def _start_library(self) -> None:
        shim()
