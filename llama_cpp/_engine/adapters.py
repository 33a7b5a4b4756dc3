"""The LoRA adapters of a model, by name, and the mix of them that a request runs under."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import llama_cpp as raw
from .._errors import AdapterLoadError, ArgumentTypeError, InvalidArgumentError
from .._native.context import Ids
from .._native.files import absolute, fingerprint
from .._native.handle import Handle
from .._native.model import Model
from .._native.params import real_number
from .._native.preflight import file_identity


class Adapters(NamedTuple):
    """Memory made under one `tag` is reused under another only as far as `cells_alike` says."""

    tag: str = ""
    scaled: Sequence[tuple[Handle, float]] = ()
    # An activated adapter (aLoRA) acts from these tokens on. Before them, `earlier` holds: the mix without it.
    invocation: Sequence[int] = ()
    earlier: "Adapters | None" = None
    start: int = 0

    def for_prompt(self, ids: Ids) -> "Adapters":
        """The mix with its invocation looked up. The last one counts, and without any the adapter is off."""
        if not self.invocation or self.earlier is None:
            return self
        starts = np.arange(len(ids) - len(self.invocation) + 1)
        for offset, token in enumerate(self.invocation):
            starts = starts[ids[starts + offset] == token]
        if not len(starts):
            return self.earlier
        start = int(starts[-1])
        return self._replace(tag=f"{self.earlier.tag}@{start}@{self.tag}", invocation=(), start=start)

    def at(self, cell: int) -> "Adapters":
        return self.earlier if self.earlier is not None and cell < self.start else self

    @property
    def weights(self) -> str:
        """Equal for mixes that can share a batch."""
        return self.tag.rpartition("@")[2]


def cells_alike(a: str, b: str, n: int) -> int:
    """How many of `n` cells come out the same under the adapters of both tags."""
    if a == b:
        return n
    first, second = a.split("@"), b.split("@")
    return min([n, *map(int, first[1:2] + second[1:2])]) if first[0] == second[0] else 0


class AdapterSource(NamedTuple):
    """What it takes to load an adapter again."""

    path: str
    default_scale: float
    fingerprint: str


class _Loaded(NamedTuple):
    handle: Handle
    identity: object
    invocation: Sequence[int]
    source: AdapterSource


class AdapterShelf:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._loaded: dict[str, _Loaded] = {}
        self.has_unloaded = False

    def names(self) -> list[str]:
        return list(self._loaded)

    def sources(self) -> dict[str, AdapterSource]:
        return {name: loaded.source for name, loaded in tuple(self._loaded.items())}

    def handles(self) -> list[Handle]:
        return [loaded.handle for loaded in tuple(self._loaded.values())]

    def load(self, name: str, path: "str | os.PathLike[str]", default_scale: float) -> AdapterSource:
        scale = real_number("The scale of a LoRA adapter", default_scale)
        if name in self._loaded:
            raise InvalidArgumentError(f"A LoRA adapter named {name!r} is loaded already. Unload it first.")
        handle = self._model.load_lora(os.fspath(path))
        with handle.lock:
            length = raw.llama_adapter_get_alora_n_invocation_tokens(handle.pointer)
            invocation = raw.llama_adapter_get_alora_invocation_tokens(handle.pointer)[:length] if length else []
        source = AdapterSource(absolute(path), scale, fingerprint(os.fspath(path)))
        self._loaded[name] = _Loaded(handle, file_identity(os.fspath(path)), invocation, source)
        return source

    def load_again(self, name: str, source: AdapterSource) -> None:
        """On failure the engine is of no more use."""
        advice = f"Put the file back, or call unload_lora({name!r})."
        try:
            if self.load(name, source.path, source.default_scale) != source:
                raise AdapterLoadError(f"{source.path} has changed since it was loaded.")
        except AdapterLoadError as error:
            if not isinstance(error, MemoryError):
                error.args = (f"{str(error).rstrip('.')}. {advice}",)
            raise

    def unload(self, name: str) -> None:
        self.has_unloaded = True
        self._named(name).handle.close()
        del self._loaded[name]

    def mix(self, choice: Any = None) -> Adapters:
        """`choice` is a name, a list of names, or names with scales. None takes each adapter's default scale."""
        if choice is None:
            choice = {name: loaded.source.default_scale for name, loaded in tuple(self._loaded.items())}
        elif isinstance(choice, (str, list, tuple)):
            names = [choice] if isinstance(choice, str) else choice
            choice = {name if isinstance(name, str) else str(name): 1.0 for name in names}
        elif not isinstance(choice, Mapping):
            raise ArgumentTypeError("lora must be an adapter's name, a list of names, or a dict of names and scales.")
        chosen = [(self._named(name), real_number(f"The scale of {name!r}", choice[name])) for name in choice]
        chosen = [(loaded, scale) for loaded, scale in chosen if scale]
        activated = [loaded.invocation for loaded, _ in chosen if loaded.invocation]
        if not activated:
            return _mixed(chosen)
        if len(activated) > 1:
            raise InvalidArgumentError(
                "A request can use only one activated LoRA adapter (aLoRA). Choose it with lora=."
            )
        earlier = _mixed([(loaded, scale) for loaded, scale in chosen if not loaded.invocation])
        return _mixed(chosen)._replace(invocation=activated[0], earlier=earlier)

    def _named(self, name: str) -> _Loaded:
        if name not in self._loaded:
            raise InvalidArgumentError(f"No LoRA adapter named {name!r} is loaded. Loaded: {self.names()}.")
        return self._loaded[name]


def _mixed(chosen: list[tuple[_Loaded, float]]) -> Adapters:
    if not chosen:
        return Adapters()
    tag = hashlib.sha256(repr(sorted(repr((loaded.identity, scale)) for loaded, scale in chosen)).encode())
    return Adapters(tag.hexdigest()[:16], [(loaded.handle, scale) for loaded, scale in chosen])
