"""What this build of llama.cpp is, what it runs on, and what a projector's file says that it can do."""

import os
from typing import NamedTuple

from .. import mtmd_cpp as mtmd
from .bridge import Function, take_text
from .files import checked_gguf
from .preflight import preflight_projector
from .process import start_backend


class Device(NamedTuple):
    name: str
    memory_bytes: int
    description: str


def commit() -> str:
    return _text("shim_commit")


def backends() -> dict[str, list[str]]:
    """Each backend's features: the name of one that is on, or NAME=VALUE."""
    rows = (line.split("\t") for line in _text("shim_backends").splitlines())
    return {name: [feature.removesuffix("=1") for feature in features] for name, *features in rows}


def devices() -> list[Device]:
    rows = (line.split("\t", 2) for line in _text("shim_devices").splitlines())
    return [Device(name, int(memory), description.strip()) for name, memory, description in rows]


def projector_inputs(path: str) -> list[str]:
    """Which of "image" and "audio" the projector takes. Its weights are not read."""
    start_backend()
    preflight_projector(checked_gguf(path, "Projector"), -1, -1)
    abilities = mtmd.mtmd_get_cap_from_file(os.fsencode(path))
    return [kind for kind, able in (("image", abilities.inp_vision), ("audio", abilities.inp_audio)) if able]


def _text(function: str) -> str:
    start_backend()
    return take_text(Function(function)()).decode(errors="replace")
