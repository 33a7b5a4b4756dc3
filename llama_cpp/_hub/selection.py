"""Which files of a repository a pattern means."""

import fnmatch
import json
import re
from collections.abc import Collection

from .._errors import ArgumentTypeError, ModelLoadError
from .repository import Repository

_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")


def is_projector(name: str) -> bool:
    return "mmproj" in name.rpartition("/")[2].lower()


def select(repository: Repository, pattern: str, preferred: Collection[str] = ()) -> list[str]:
    """The one file that `pattern` matches, or all shards of one split file. If any match is preferred, others drop."""
    if not isinstance(pattern, str):
        raise ArgumentTypeError(f"A file name or pattern must be a str, not {type(pattern).__name__}")
    files = repository.files
    matches = [pattern] if pattern in files else fnmatch.filter(files, pattern)
    matches = [name for name in matches if name in preferred] or matches
    choices = {shards[0]: shards for shards in map(_shards, matches)}
    if len(choices) > 1:
        raise ModelLoadError(
            f"Multiple files found in {repository.id} matching {pattern}\n\n"
            f"Available Files:\n{json.dumps(list(choices))}"
        )._with(candidates=tuple(choices))
    if not choices:
        raise _not_found(repository, pattern)
    (shards,) = choices.values()
    for shard in shards:
        if shard not in files:
            raise _not_found(repository, shard)
    return shards


def _shards(name: str) -> list[str]:
    split = _SHARD.fullmatch(name)
    count = int(split["count"]) if split else 0
    if split is None or count == 0:
        return [name]
    return [f"{split['stem']}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _not_found(repository: Repository, pattern: str) -> ModelLoadError:
    if repository.outage is not None:
        return repository.not_cached(pattern)
    return ModelLoadError(
        f"No file found in {repository.id} that match {pattern}\n\nAvailable Files:\n{json.dumps(repository.files)}"
    )
