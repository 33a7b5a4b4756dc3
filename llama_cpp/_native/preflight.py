"""Tries a load in a child process first, because llama.cpp aborts on hundreds of kinds of damaged metadata.

The child reads no weights and uses no GPU. A file that passed is not tried again by this process.
"""

import functools
import os
import re
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from .. import _dependencies, _library
from .. import llama_cpp as raw
from .._errors import ModelLoadError
from .log import logger

_PROGRAM = "llama-preflight.exe" if sys.platform == "win32" else "llama-preflight"
_TIMEOUT_SECONDS = 120


class ProjectorNeeds(NamedTuple):
    n_bytes: int = 0  # for its weights and its largest picture
    n_ubatch: int = 0  # the tokens of its largest picture, if the model has to read a picture in one pass


def preflight_model(path: str, model: raw.llama_model_params, context: raw.llama_context_params) -> int | None:
    """Returns the bytes in which a CPU computes a full batch that yields one row of logits for each sequence."""
    trial = raw.llama_context_params.from_buffer_copy(context)
    if not trial.embeddings:
        trial.n_outputs_max = trial.n_seq_max
    found = re.search(
        rb"computes in (\d+)", _preflight("model", _load_settings(model, trial), path, file_identity(path))
    )
    return int(found[1]) if found else None


def preflight_heads(
    target: tuple[str, raw.llama_model_params, raw.llama_context_params],
    path: str | None,
    model: raw.llama_model_params,
    context: raw.llama_context_params,
) -> None:
    """Prediction heads or an EAGLE model, with the model that they draft for. None stands for that model's own."""
    settings = _load_settings(*target[1:]) + os.fsencode(target[0]) + b"\0" + _load_settings(model, context)
    if path is None:
        settings, path = settings + b"\0", target[0]  # the child reads an empty path, and errors name the target's
    _preflight("heads", settings, path, file_identity(target[0]) + file_identity(path))


def _load_settings(model: raw.llama_model_params, context: raw.llama_context_params) -> bytes:
    overrides: list[bytes] = []
    while model.kv_overrides and model.kv_overrides[len(overrides)].key:
        overrides.append(bytes(model.kv_overrides[len(overrides)]))
    flags = struct.pack("??", model.vocab_only, model.load_mtp)
    return flags + bytes(context) + b"".join(overrides) + bytes(raw.llama_model_kv_override())


def preflight_projector(
    path: str, image_min_tokens: int, image_max_tokens: int, flash_attn_type: int = raw.LLAMA_FLASH_ATTN_TYPE_AUTO
) -> ProjectorNeeds:
    settings = struct.pack("=iiiQ", image_min_tokens, image_max_tokens, flash_attn_type, os.path.getsize(path))
    found = re.search(rb"needs (\d+) (\d+)", _preflight("projector", settings, path, file_identity(path)))
    return ProjectorNeeds(*map(int, found.groups())) if found else ProjectorNeeds(os.path.getsize(path))


def preflight_adapter(path: str) -> None:
    _preflight("adapter", b"", path, file_identity(path))


def file_identity(path: str) -> tuple[int, ...]:
    status = Path(path).stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=32)
def _preflight(kind: str, settings: bytes, path: str, _identity: tuple[int, ...]) -> bytes:
    """What the child printed."""
    import subprocess

    program = _library.library_folder() / _PROGRAM
    # Windows looks beside the program by itself, and would spoil a path that its ANSI code page cannot hold.
    backends = [
        file.name if sys.platform == "win32" else file for file in _library.backends().cpu_files(program.parent)
    ]
    try:
        child = subprocess.run(
            [program, kind, *backends],
            input=settings + os.fsencode(path),
            capture_output=True,
            env=_dependencies.environment_for(program) | {"GGML_NO_BACKTRACE": "1"},
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,  # a terminal's Ctrl-C is for the parent to act on
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired as timeout:
        if b"started" not in (timeout.stdout or b""):
            return _untried(f"nothing came of it in {_TIMEOUT_SECONDS} seconds")
        raise ModelLoadError(f"llama.cpp hangs on the metadata of {path}. The file is probably damaged.") from None
    except OSError as error:
        return _untried(error)
    if b"started" not in child.stdout:
        return _untried(f"exit status {child.returncode}, {child.stderr[-300:]!r}")
    if b"survived" not in child.stdout:  # a program that ignores SIGCHLD sees every exit status as 0
        reason = child.stderr.decode(errors="replace").strip()[-300:].rpartition("llama.cpp/")[2]
        raise ModelLoadError(
            f"Failed to load {kind} from file: {path}. llama.cpp cannot run it "
            f"({reason or f'exit status {child.returncode}'}). The file is damaged, or an option does not suit it."
        )
    return child.stdout


def _untried(reason: object) -> bytes:
    """A child that never got as far as the file proves nothing about it."""
    logger.warning("Loading without a trial in a child process, which did not start: %s", reason)
    return b""
