"""Says what is wrong with a file that cannot be a GGUF, before llama.cpp reports only a bad magic number."""

import hashlib
import os
from pathlib import Path
from typing import Any

from .._errors import ArgumentTypeError, LlamaError, ModelLoadError


def checked_gguf(path: object, role: str, error: type[LlamaError] = ModelLoadError) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise ArgumentTypeError(f"{role} path must be a str or a Path, not {type(path).__name__}.")
    name = os.fsdecode(path)
    if not os.path.exists(name):
        raise error(f"{role} path does not exist: {name}")._with(missing_path=name)
    if problem := _problem_with(Path(name)):
        raise error(f"Failed to load {role.lower()} from file: {name}. {problem}")
    return name


def absolute(path: Any) -> Any:
    """What is no path stays as it is, for `checked_gguf` to refuse. Unlike `abspath`, it leaves "link/.." alone."""
    return str(Path(os.fsdecode(path)).absolute()) if path and isinstance(path, (str, bytes, os.PathLike)) else path


def fingerprint(path: str, sizes: str = "") -> str:
    """Tells files apart by evenly spread samples, since hashing gigabytes is slow.

    Saved states carry a model's, so its definition must never change.
    """
    samples, sample_size = 256, 4096
    digest = hashlib.sha256(sizes.encode())
    with open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        for index in range(samples + 1):
            file.seek(max(size - sample_size, 0) * index // samples)
            digest.update(file.read(sample_size))
    return digest.hexdigest()[:32]


def _problem_with(path: Path) -> str | None:
    if not path.is_file():
        return "It is not a regular file. Name the .gguf file itself."
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        return f"It cannot be read: {error.strerror}."
    if start.startswith(b"GGUF"):
        return None
    if not start:
        return "It is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file."
    if start[8:9] == b"{":
        return "It is a safetensors file. Llama.from_pretrained(repo_id) converts such a model to GGUF."
    return f"It is not a GGUF file: it begins with {start[:8]!r}."
