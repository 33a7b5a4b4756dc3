"""Model files from the Hugging Face Hub: chosen, downloaded, and converted where the repository has no GGUF."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._errors import ArgumentTypeError, InvalidArgumentError
from .convert import checked_quantization, checkpoint_files, converted
from .repository import Folder, Repository
from .selection import is_projector, select

# The constructor's 512 cells hold less than one picture.
_PROJECTOR_CONTEXT = 8192


class ModelFiles(NamedTuple):
    model: str
    mmproj: str | None
    options: dict[str, Any]  # defaults for the constructor


def resolve(
    repo_id: str,
    filename: str | None = None,
    *,
    mmproj_filename: str | None = None,
    additional_files: Iterable[str] | None = None,
    local_dir: Folder | None = None,
    cache_dir: Folder | None = None,
    revision: str | None = None,
    quantize: str | None = None,
) -> ModelFiles:
    """The local files of a model. Every pattern is checked before anything is downloaded."""
    if isinstance(additional_files, (str, bytes, os.PathLike)):
        raise ArgumentTypeError("additional_files must be a list of patterns, not a single one")
    patterns = list(additional_files or ())
    quantize = None if quantize is None else checked_quantization(quantize)
    repository = Repository(repo_id, revision, local_dir, cache_dir)
    return repository.take(lambda: _model_files(repository, filename, mmproj_filename, patterns, quantize))


def _model_files(
    repository: Repository, filename: str | None, mmproj_filename: str | None, patterns: list[str], quantize: str | None
) -> ModelFiles:
    projector = [] if mmproj_filename is None else select(repository, mmproj_filename)
    others = [name for pattern in patterns for name in select(repository, pattern)]
    models = [name for name in repository.files if name not in projector and not is_projector(name)]

    if filename is None and not any(name.endswith(".gguf") for name in models) and checkpoint_files(repository.files):
        model, mmproj, options = converted(repository, quantize)
    elif quantize:
        raise InvalidArgumentError(
            f"quantize applies to safetensors as they are converted, and nothing of {repository.id} is. "
            f"To choose among its GGUF files, give the file name '*{quantize}*' instead."
        )
    else:
        shards = select(repository, "*.gguf" if filename is None else filename, preferred=models)
        model, mmproj, options = repository.fetch(shards)[0], None, {}
    if projector:
        mmproj = repository.fetch(projector)[0]
    repository.fetch(others)
    return ModelFiles(model, mmproj, {"n_ctx": _PROJECTOR_CONTEXT, **options} if mmproj else options)


def download(
    repo_id: str, pattern: str | None, *, local_dir: Folder | None = None, cache_dir: Folder | None = None
) -> str:
    """The local path of the one file that matches `pattern`, or of the only projector if that is None."""
    repository = Repository(repo_id, None, local_dir, cache_dir)

    def get() -> list[str]:
        top_level = [name for name in repository.files if "/" not in name]
        return repository.fetch(select(repository, "*mmproj*.gguf" if pattern is None else pattern, top_level))

    return repository.take(get)[0]
