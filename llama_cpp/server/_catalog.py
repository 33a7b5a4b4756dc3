"""The configured models, and which of them a request's name means."""

import re
from collections.abc import Sequence

from .._errors import InvalidArgumentError
from .._native.log import warn_of_loss
from ._failures import Failure
from .settings import ModelSettings

# Clients choose the names, so neither the log nor the memory of them may grow with what they send.
_LONGEST_LOGGED = 200
_MOST_WARNINGS = 100


class Catalog:
    def __init__(self, models: Sequence[ModelSettings], strict: bool) -> None:
        self.models: dict[str, ModelSettings] = {}
        for model in models:
            # A path need not be UTF-8, but JSON and metrics must.
            name = re.sub("[\ud800-\udfff]", "\ufffd", model.model_alias or model.model)
            if name in self.models:
                raise InvalidArgumentError(f"Two models are called {name!r}. Give each a model_alias of its own.")
            self.models[name] = model
        if not self.models:
            raise InvalidArgumentError("No models provided!")
        self._first, self._strict = next(iter(self.models)), strict
        self._warned_of: set[str] = set()

    def exactly(self, name: str) -> str:
        if name not in self.models:
            raise Failure(404, f"No model is called {name!r}. /v1/models lists them.", "model_not_found", param="model")
        return name

    def meant_by(self, name: str | None) -> str:
        if not name:
            return self._first
        if self._strict or name in self.models:
            return self.exactly(name)
        if (shown := name[:_LONGEST_LOGGED]) not in self._warned_of and len(self._warned_of) < _MOST_WARNINGS:
            self._warned_of.add(shown)
            warn_of_loss("No model is called %a, so %a answers. strict_model_names refuses that.", shown, self._first)
        return self._first
