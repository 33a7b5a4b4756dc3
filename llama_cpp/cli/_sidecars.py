"""Captions as LoRA trainers read them: NAME.txt beside each picture."""

import contextlib
import os
import unicodedata
from collections import defaultdict
from itertools import combinations
from pathlib import Path

from .._errors import InvalidArgumentError
from ._terminal import inert

_MOST_NAMED = 5


class NotWritten(Exception):
    """One picture got no file. The others may still get theirs."""


def wanted(folder: Path, names: list[str], overwrite: bool) -> list[str]:
    """The pictures to caption. What is sure to fail is refused now, before the model has worked for it."""
    if clashes := _clashes(folder, names):
        more = f", and {len(clashes) - _MOST_NAMED} more pairs likewise" if len(clashes) > _MOST_NAMED else ""
        raise InvalidArgumentError(f"{'; '.join(clashes[:_MOST_NAMED])}{more}. Rename one picture of each pair.")
    waiting = [name for name in names if overwrite or not os.path.isfile(folder / _sidecar_of(name))]
    for parent in sorted({(folder / name).parent for name in waiting}):
        if not os.access(parent, os.W_OK):
            raise InvalidArgumentError(f"--sidecar needs to write to {parent}, which is read-only.")
    return waiting


def write(folder: Path, overwrite: bool, name: str, caption: str) -> None:
    path = folder / _sidecar_of(name)
    partial = path.with_name(f".caption-{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            # Trainers read a second line as another caption, or not at all.
            file.write(inert(" ".join(caption.split())).encode())
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave an empty file, which the next run would skip
        if overwrite or not path.is_file():  # somebody may have written one since the run began
            partial.replace(path)
    except OSError as error:
        raise NotWritten(f"{path.name} cannot be written: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _sidecar_of(name: str) -> str:
    return os.path.splitext(name)[0] + ".txt"


def _clashes(folder: Path, names: list[str]) -> list[str]:
    alike = defaultdict(list)
    for name in names:
        alike[unicodedata.normalize("NFD", _sidecar_of(name)).casefold()].append(name)
    return [
        f"{first} and {second} would share {_sidecar_of(first)}"
        for group in alike.values()
        for first, second in combinations(group, 2)
        if _have_one_stem(folder / first, folder / second)
    ]


def _have_one_stem(first: Path, second: Path) -> bool:
    """Whether A and a are one name is the file system's to say."""
    try:
        return os.path.samestat(first.with_suffix(second.suffix).lstat(), second.lstat())
    except OSError:
        return False
