"""The memory that a loaded model holds, and that a load would take."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from .._engine.engine import Engine
from .._errors import ModelLoadError
from .._native import heads, loading, usage
from .._native.context import Context
from .._native.preflight import ProjectorNeeds
from .._native.process import return_free_memory
from .._native.projector import ProjectorFile, projectors_of
from .._native.usage import HOST, Buffer
from ..llama_speculative import SpecConfig, SpeculativeType
from . import drafting

_FLOAT_BYTES = 4
_COLUMNS = ("weights", "cache", "compute", "projector", "total")


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes, by what they are used for.

    Attributes:
        weights: The model with its vocabulary, its adapters, and a draft model that it loads.
        cache: The KV cache, and the states of recurrent layers.
        compute: The buffers in which a full batch is evaluated in a full context, and its outputs.
        projector: The projector's weights, and the buffers in which it encodes.
    """

    weights: int = 0
    cache: int = 0
    compute: int = 0
    projector: int = 0

    @property
    def total(self) -> int:
        """The sum of the four."""
        return self.weights + self.cache + self.compute + self.projector


@dataclass(frozen=True, kw_only=True)
class MemoryUsage(DeviceMemory):
    """A model's bytes over all devices, and on each. `print` shows them as a table.

    Attributes:
        weights: As in `DeviceMemory`, for all devices together.
        cache: Likewise.
        compute: Likewise.
        projector: Likewise.
        devices: By llama.cpp's name for the device, such as "CUDA0". "CPU" is the host's memory, and always there.
    """

    devices: dict[str, DeviceMemory]

    def __str__(self) -> str:
        rows = {**self.devices, "all": self} if len(self.devices) > 1 else self.devices
        width = max(map(len, rows))
        lines = ["MiB".ljust(width) + "".join(f"{column:>11}" for column in _COLUMNS)]
        for name, row in rows.items():
            lines.append(name.ljust(width) + "".join(f"{getattr(row, column) / 2**20:>11,.1f}" for column in _COLUMNS))
        return "\n".join(lines)


def measure(engine: Engine, draft: Engine | None) -> MemoryUsage:
    buffers = list(_of_target(engine.context, engine.runner.logits_all))
    for adapter in engine.adapters.handles():
        buffers += usage.of_adapter(adapter)
    buffers += [usage.of_projector(found.n_bytes, found.use_gpu) for found in projectors_of(engine.model)]
    if draft:
        buffers += usage.of_context(draft.context)
    if attached := engine.runner.memory.heads:
        buffers += usage.of_context(attached.context, with_model=attached.model is not engine.model)
    return _summed(buffers)


def of_sleeper(n_kept_bytes: int) -> MemoryUsage:
    return _summed([Buffer(HOST, "cache", n_kept_bytes)])


def estimate(
    options: Mapping[str, Any], config: SpecConfig | None, draft_model: object, projector: ProjectorFile | None
) -> MemoryUsage:
    """Makes what `LocalBackend` would from the same arguments, but with no weights, cache or buffers behind it."""
    needs = projector.needs() if projector else ProjectorNeeds()
    if projector and not needs.n_bytes:
        raise ModelLoadError(f"mtmd cannot read {projector.path}. Is it the mmproj file of this model?")
    with ExitStack() as stack:
        stack.callback(return_free_memory)
        reserved = needs.n_bytes + drafting.offloaded_bytes(config, draft_model)
        context = loading.load(options, needs.n_ubatch, reserved, dry=True)
        stack.callback(context.model.close)
        buffers = list(_of_target(context, bool(options["logits_all"])))
        if options["lora_path"]:
            buffers += usage.of_adapter_file(context.model, options["lora_path"])
        if projector and not context.model.vocab_only:
            fitted = projector.fitted(min(context.params.n_ubatch, context.n_ctx * 3 // 4))  # as its handler will
            buffers.append(usage.of_projector(fitted.needs().n_bytes, projector.use_gpu))

        kind = config.spec_type if config and not options["vocab_only"] else None
        if isinstance(draft_model, (str, os.PathLike)) or kind is SpeculativeType.DRAFT_SIMPLE:
            draft = loading.load(drafting.draft_options(options, config, draft_model, context.n_ctx), dry=True)
            stack.callback(draft.model.close)
            buffers += usage.of_context(draft)
        elif kind in (SpeculativeType.DRAFT_MTP, SpeculativeType.DRAFT_EAGLE3):
            for_heads = drafting.draft_options(options, config, None, context.n_ctx)
            draft = heads.load_context(context, for_heads, kind is SpeculativeType.DRAFT_EAGLE3)
            buffers += usage.of_context(draft, with_model=draft.model is not context.model)
        return _summed(buffers)


def _of_target(context: Context, logits_all: bool) -> Iterator[Buffer]:
    model, embeds = context.model, bool(context.params.embeddings)
    yield from usage.of_context(context, every_row=logits_all or embeds)
    if model.vocab_only:
        return
    # llama.cpp's account leaves out the buffer that it copies outputs to. `scores` is our own.
    # Even an encoder gets a row of logits for each sequence.
    n_rows = context.n_batch if (logits_all or embeds) and context.has_memory else context.n_seq_max
    n_rows += logits_all * context.has_memory * context.n_ctx
    n_floats = n_rows * model.n_vocab + embeds * context.n_batch * model.n_embd_out
    yield Buffer(HOST, "compute", n_floats * _FLOAT_BYTES)


def _summed(buffers: Iterable[Buffer]) -> MemoryUsage:
    by_device: dict[str, Counter[str]] = defaultdict(Counter, {HOST: Counter()})
    for device, use, n_bytes in buffers:
        if n_bytes:
            by_device[device][use] += n_bytes
    devices = {name: DeviceMemory(**by_device[name]) for name in sorted(by_device)}
    return MemoryUsage(**sum(by_device.values(), Counter[str]()), devices=devices)
