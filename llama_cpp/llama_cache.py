"""Caches of saved states, for `Llama.set_cache`. A look-up finds the state whose key shares the longest prefix."""

import contextlib
import hashlib
import os
import sys
import time
import warnings
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ._engine import state_file
from ._engine.state import LlamaState, raw_bytes
from ._errors import StateError
from ._locks import fork_safe_lock

_Key = tuple[int, ...]

_DEFAULT_CAPACITY = 2 * 2**30
_BYTES_PER_INT = 32
_BYTES_PER_ENTRY = 1024  # the state object, its array objects and its place in the mapping
_ABANDONED_SECONDS = 3600

# Not an attribute, so that a RAM cache can be pickled and copied. Nothing slow happens under it.
_ram_lock = fork_safe_lock()


def _as_key(tokens: Sequence[int]) -> _Key:
    return tuple(map(int, tokens))


def _shared_length(first: _Key, second: _Key) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _closest(keys: Iterable[_Key], wanted: _Key) -> _Key | None:
    best = max(keys, key=lambda key: _shared_length(key, wanted), default=())
    return best if _shared_length(best, wanted) else None


class BaseLlamaCache(ABC):
    """What `Llama` needs of a cache. `cache[tokens]` raises KeyError if no key starts with the same token."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        """Begin empty.

        Args:
            capacity_bytes: The most bytes to hold. The subclass enforces it.
        """
        self.capacity_bytes = capacity_bytes

    @property
    @abstractmethod
    def cache_size(self) -> int:
        """The bytes in use."""

    def _find_longest_prefix_key(self, key: _Key) -> _Key | None:
        return None

    @abstractmethod
    def __getitem__(self, key: Sequence[int]) -> LlamaState: ...

    @abstractmethod
    def __contains__(self, key: Sequence[int]) -> bool: ...

    @abstractmethod
    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None: ...


def _footprint(key: _Key, state: LlamaState) -> int:
    arrays = sum(getattr(getattr(state, name, None), "nbytes", 0) for name in ("input_ids", "scores"))
    return int(state.llama_state_size) + arrays + sys.getsizeof(key) + _BYTES_PER_INT * len(key) + _BYTES_PER_ENTRY


class LlamaRAMCache(BaseLlamaCache):
    """Keeps states in memory, and drops the least recently used to stay within its capacity."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        """Begin empty.

        Args:
            capacity_bytes: The most memory that the states may take, with their keys. A larger state is not stored.
        """
        super().__init__(capacity_bytes)
        self.cache_state: OrderedDict[_Key, LlamaState] = OrderedDict()

    @property
    def cache_size(self) -> int:
        with _ram_lock:
            return sum(_footprint(key, state) for key, state in self.cache_state.items())

    def _find_longest_prefix_key(self, key: _Key) -> _Key | None:
        with _ram_lock:
            return _closest(self.cache_state, key)

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        with _ram_lock:
            found = self._find_longest_prefix_key(_as_key(key))
            if found is None:
                raise KeyError("Key not found")
            self.cache_state.move_to_end(found)
            return self.cache_state[found]

    def __contains__(self, key: Sequence[int]) -> bool:
        return self._find_longest_prefix_key(_as_key(key)) is not None

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        key = _as_key(key)
        with _ram_lock:
            self.cache_state.pop(key, None)
            if _footprint(key, value) <= self.capacity_bytes:
                self.cache_state[key] = value
            excess = self.cache_size - self.capacity_bytes
            while excess > 0 and self.cache_state:
                excess -= _footprint(*self.cache_state.popitem(last=False))


LlamaCache = LlamaRAMCache


class LlamaDiskCache(BaseLlamaCache):
    """Keeps each state in a file, and drops the least recently used. Threads and processes may share the folder."""

    def __init__(self, cache_dir: str | Path = ".cache/llama_cache", capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        """Open a folder, with the states that it already holds.

        Args:
            cache_dir: The folder, which is made if it is missing. `~` and environment variables are expanded.
            capacity_bytes: The most that the files may take together. A larger state is not stored.
        """
        super().__init__(capacity_bytes)
        self._folder = Path(os.path.expandvars(cache_dir)).expanduser().absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._keys: dict[Path, _Key] = {}  # a file is named after its key, so what was read once stays true

    @property
    def cache_size(self) -> int:
        return sum(status.st_size for status in self._files(".state").values())

    def _find_longest_prefix_key(self, key: _Key) -> _Key | None:
        return _closest(self._read_keys(), key)

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        wanted = _as_key(key)
        keys = self._read_keys()
        while (found := _closest(keys, wanted)) is not None:
            keys.remove(found)
            if state := self._load(self._path(found)):
                return state
        raise KeyError("Key not found")

    def __contains__(self, key: Sequence[int]) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        key = _as_key(key)
        parts = state_file.encode(key, value)
        if sum(map(len, parts)) <= self.capacity_bytes:
            try:
                self._store(self._path(key), parts)
            except OSError as error:
                # The completion that is being saved has succeeded, and should not be lost to a full disk.
                warnings.warn(f"The state was not cached: {error}", RuntimeWarning, stacklevel=2)
        self._trim()

    def _path(self, key: _Key) -> Path:
        return self._folder / f"llama-{hashlib.sha256(raw_bytes(key, '<i8')).hexdigest()[:32]}.state"

    def _files(self, suffix: str) -> dict[Path, os.stat_result]:
        """Only names of our own making, the least recently used first: the folder may hold other things."""
        found = {}
        for path in self._folder.glob("llama-" + "[0-9a-f]" * 32 + suffix):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
        return dict(sorted(found.items(), key=lambda entry: entry[1].st_mtime_ns))

    def _read_keys(self) -> list[_Key]:
        keys = {}
        for path in self._files(".state"):
            with contextlib.suppress(OSError, StateError):
                keys[path] = self._keys.get(path) or self._read_key(path)
        self._keys = keys
        return list(keys.values())

    @staticmethod
    def _read_key(path: Path) -> _Key:
        with path.open("rb") as file:
            return state_file.read_key(file)

    def _load(self, path: Path) -> LlamaState | None:
        try:
            with path.open("rb") as file:
                state = state_file.read_state(file)
        except OSError:
            return None
        except StateError:
            _remove(path)
            return None
        _touch(path)
        return state

    def _store(self, path: Path, parts: list[bytes | memoryview]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            with partial.open("xb") as file:
                file.writelines(parts)
            _touch(partial)
            partial.replace(path)
        finally:
            _remove(partial)

    def _trim(self) -> None:
        for path, status in self._files(".*.partial").items():
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)
        files = self._files(".state")
        excess = sum(status.st_size for status in files.values()) - self.capacity_bytes
        for path, status in files.items():
            if excess > 0:
                _remove(path)
                excess -= status.st_size


def _touch(path: Path) -> None:
    # The kernel's own stamps are too coarse to order two uses in a row.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
