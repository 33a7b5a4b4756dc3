"""The LoRA adapters of a model, by name, and the mix of them that a request runs under."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native.handle import Handle
from .._native.model import Model
from .._native.params import real_number
from .._native.preflight import file_identity


class Adapters(NamedTuple):
    """Memory made under one `tag` is never reused under another."""

    tag: str = ""
    scaled: Sequence[tuple[Handle, float]] = ()


class _Loaded(NamedTuple):
    handle: Handle
    identity: object
    default_scale: float


class AdapterShelf:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._loaded: dict[str, _Loaded] = {}

    def names(self) -> list[str]:
        return list(self._loaded)

    def load(self, name: str, path: "str | os.PathLike[str]", default_scale: float) -> None:
        scale = real_number("The scale of a LoRA adapter", default_scale)
        if name in self._loaded:
            raise InvalidArgumentError(f"A LoRA adapter named {name!r} is loaded already. Unload it first.")
        handle = self._model.load_lora(os.fspath(path))
        self._loaded[name] = _Loaded(handle, file_identity(os.fspath(path)), scale)

    def unload(self, name: str) -> None:
        self._named(name).handle.close()
        del self._loaded[name]

    def mix(self, choice: Any = None) -> Adapters:
        """`choice` is a name, a list of names, or names with scales. None takes each adapter's default scale."""
        if choice is None:
            choice = {name: loaded.default_scale for name, loaded in tuple(self._loaded.items())}
        elif isinstance(choice, (str, list, tuple)):
            choice = dict.fromkeys([choice] if isinstance(choice, str) else map(str, choice), 1.0)
        elif not isinstance(choice, Mapping):
            raise ArgumentTypeError("lora must be an adapter's name, a list of names, or a dict of names and scales.")
        chosen = [(self._named(name), real_number(f"The scale of {name!r}", choice[name])) for name in choice]
        chosen = [(loaded, scale) for loaded, scale in chosen if scale]
        if not chosen:
            return Adapters()
        tag = hashlib.sha256(repr(sorted(repr((loaded.identity, scale)) for loaded, scale in chosen)).encode())
        return Adapters(tag.hexdigest()[:16], [(loaded.handle, scale) for loaded, scale in chosen])

    def _named(self, name: str) -> _Loaded:
        if name not in self._loaded:
            raise InvalidArgumentError(f"No LoRA adapter named {name!r} is loaded. Loaded: {self.names()}.")
        return self._loaded[name]
