"""Caches of saved states, for `Llama.set_cache`. A look-up finds the state whose key shares the longest prefix."""

import contextlib
import hashlib
import os
import sys
import time
import warnings
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ._engine import state_file
from ._engine.sequence import common_prefix
from ._engine.state import LlamaState, raw_bytes
from ._errors import StateError
from ._files import once_released
from ._locks import fork_safe_lock

_Key = tuple[int, ...]

_DEFAULT_CAPACITY = 2 * 2**30
_BYTES_PER_INT = 32
_BYTES_PER_ENTRY = 1024  # the state object, its array objects and its place in the mapping
_ABANDONED_SECONDS = 3600
_SECONDS_FOR_A_READER = 2

# Guards each cache's index. Not an attribute, so that caches pickle. No state is read or written under it.
_ram_lock = fork_safe_lock()
_last_stamp = 0


def _as_key(tokens: Sequence[int]) -> _Key:
    return tuple(map(int, tokens))


class _Index:
    """A cache's keys, and the bytes that their entries take."""

    def __init__(self, sizes: Iterable[tuple[_Key, int]] = ()) -> None:
        self.sizes = OrderedDict(sizes)
        self.total = sum(self.sizes.values())
        by_key = sorted((key, time) for time, key in enumerate(self.sizes))
        self._sorted, self._last_used = [key for key, _ in by_key], array("q", [time for _, time in by_key])
        self._clock = len(by_key)

    def add(self, key: _Key, size: int) -> None:
        self.discard(key)
        self._sorted.insert(place := bisect_left(self._sorted, key), key)
        self._last_used.insert(place, self._clock)
        self.sizes[key] = size
        self.total += size
        self._clock += 1

    def use(self, key: _Key) -> None:
        if key in self.sizes:
            self.add(key, self.sizes[key])

    def discard(self, key: _Key) -> None:
        if key in self.sizes:
            self.total -= self.sizes.pop(key)
            place = bisect_left(self._sorted, key)
            del self._sorted[place], self._last_used[place]

    def closest(self, wanted: _Key) -> _Key | None:
        """Of the keys that share the most with `wanted`, the least recently used, as in llama-cpp-python."""
        # In sorted order none shares more than its two neighbours, and those that share as much stand together.
        place = bisect_left(self._sorted, wanted)
        near = self._sorted[max(place - 1, 0) : place + 1]
        if not (shared := wanted[: max((common_prefix(np.array(key), np.array(wanted)) for key in near), default=0)]):
            return None
        first, end = (bisect_left(self._sorted, key) for key in (shared, (*shared[:-1], shared[-1] + 1)))
        return self._sorted[first + int(np.frombuffer(self._last_used[first:end], np.int64).argmin())]


class _Entries(OrderedDict[_Key, LlamaState]):
    """Programs edit `cache_state` directly. An assignment drops the index, and a removal shows in the length."""

    index: _Index | None = None

    def __setitem__(self, key: _Key, value: LlamaState) -> None:
        self.index = None
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)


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
        self.cache_state: OrderedDict[_Key, LlamaState] = _Entries()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, cache_state=_Entries(state["cache_state"]))

    def _index(self) -> _Index:
        index = getattr(self.cache_state, "index", None)
        if index is None or len(index.sizes) != len(self.cache_state):
            index = _Index((key, _footprint(key, state)) for key, state in self.cache_state.items())
        if isinstance(self.cache_state, _Entries):  # a mapping of the program's own does not report its changes
            self.cache_state.index = index
        return index

    @property
    def cache_size(self) -> int:
        with _ram_lock:
            return sum(_footprint(key, state) for key, state in self.cache_state.items())

    def _find_longest_prefix_key(self, key: _Key) -> _Key | None:
        with _ram_lock:
            return self._index().closest(key)

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        with _ram_lock:
            found = self._find_longest_prefix_key(_as_key(key))
            if found is None:
                raise KeyError("Key not found")
            self.cache_state.move_to_end(found)
            self._index().use(found)
            return self.cache_state[found]

    def __contains__(self, key: Sequence[int]) -> bool:
        return self._find_longest_prefix_key(_as_key(key)) is not None

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        key = _as_key(key)
        with _ram_lock:
            index, entries = self._index(), self.cache_state
            entries.pop(key, None)
            index.discard(key)
            if (size := _footprint(key, value)) <= self.capacity_bytes:
                entries[key] = value
                index.add(key, size)
            while index.total > self.capacity_bytes and entries:
                index.discard(entries.popitem(last=False)[0])
            if isinstance(entries, _Entries):
                entries.index = index


LlamaCache = LlamaRAMCache


class LlamaDiskCache(BaseLlamaCache):
    """Keeps each state in a file, and drops the least recently used. Threads and processes may share the folder."""

    _index = _Index()  # the least recently used first; replaced at the first use
    _stamp = _uses_left = 0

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
        with self._indexed() as index:
            return index.closest(key)

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        wanted = _as_key(key)
        unreadable: list[_Key] = []
        while True:
            with self._indexed() as index:
                for found in unreadable:
                    index.discard(found)
                if (closest := index.closest(wanted)) is None:
                    raise KeyError("Key not found")
                index.use(closest)
                _touch(path := self._path(closest))
            if state := self._load(path):
                return state
            unreadable.append(closest)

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
                self._store(key, parts)
            except OSError as error:
                # The completion that is being saved has succeeded, and should not be lost to a full disk.
                warnings.warn(f"The state was not cached: {error}", RuntimeWarning, stacklevel=2)
        self._trim()

    def migrate_from(self, old_dir: str | Path) -> int:
        """Copy in the states that llama-cpp-python's `LlamaDiskCache` saved, without running anything in its pickles.

        An entry that is damaged, too large, or anything but a state is left out with a `RuntimeWarning`.

        Args:
            old_dir: Its `cache_dir`, which is only read. `~` and environment variables are expanded.

        Returns:
            How many entries this cache has gained. It keeps its own entry for a key that both have.

        Raises:
            StateError: The folder holds no cache of llama-cpp-python, or its database is damaged.
            OSError: A state could not be written. Those before it stay, and another call goes on.
        """
        from ._engine import reference_cache

        folder, added = Path(os.path.expandvars(old_dir)).expanduser(), []
        with contextlib.closing(reference_cache.entries(folder)) as entries:
            for entry in entries:
                try:
                    if (path := self._path(key := entry.read_key())).exists():
                        continue
                    parts = state_file.encode(key, entry.read_state(self.capacity_bytes))
                    if sum(map(len, parts)) > self.capacity_bytes:
                        raise StateError("it is larger than capacity_bytes")
                except StateError as error:
                    message = f"Entry {entry.number} of {str(folder)!r} was left out: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                    continue
                self._store(key, parts)
                self._trim()
                added.append(path)
                del parts  # or two states would be in memory at once
        return sum(path.exists() for path in added)

    def _trim(self) -> None:
        with self._indexed() as index:
            while index.total > self.capacity_bytes and index.sizes:
                _remove(self._path(oldest := next(iter(index.sizes))))
                index.discard(oldest)

    def _path(self, key: _Key) -> Path:
        return self._folder / f"llama-{hashlib.sha256(raw_bytes(key, '<i8')).hexdigest()[:32]}.state"

    def _files(self, suffix: str) -> dict[Path, os.stat_result]:
        """Only names of our own making, the least recently used first: the folder may hold other things."""
        found = {}
        for path in self._folder.glob("llama-" + "[0-9a-f]" * 32 + suffix):
            with contextlib.suppress(OSError):
                found[path] = path.stat()
        return dict(sorted(found.items(), key=lambda entry: entry[1].st_mtime_ns))

    @contextlib.contextmanager
    def _indexed(self) -> Iterator[_Index]:
        """The folder's entries. Each use stamps the folder's time, so another stamp means that it must be listed.

        A change at the very moment of a use goes unseen, so it is also listed now and then: a few files for each use.
        """
        with _ram_lock:
            if self._uses_left <= 0 or _modified(self._folder) != self._stamp:
                self._index = self._list()
                self._uses_left = len(self._index.sizes)
            self._uses_left -= 1
            yield self._index
            _touch(self._folder)
            self._stamp = _modified(self._folder)

    def _list(self) -> _Index:
        files, keys = self._files(".state"), {}
        for path in files:
            with contextlib.suppress(OSError, StateError):
                keys[path] = self._keys.get(path) or self._read_key(path)
        for path, status in (files | self._files(".*.partial")).items():
            if path not in keys and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                _remove(path)
        self._keys = keys
        return _Index((key, files[path].st_size) for path, key in keys.items())

    @staticmethod
    def _read_key(path: Path) -> _Key:
        with path.open("rb") as file:
            return state_file.read_key(file)

    def _load(self, path: Path) -> LlamaState | None:
        try:
            with path.open("rb") as file:
                return state_file.read_state(file)
        except OSError:
            return None
        except StateError:
            _remove(path)
            return None

    def _store(self, key: _Key, parts: list[bytes | memoryview]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._path(key).with_suffix(f".{os.urandom(8).hex()}.partial")

        def publish() -> None:
            with self._indexed() as index:
                _touch(partial)
                partial.replace(self._path(key))
                index.add(key, sum(map(len, parts)))

        try:
            with self._indexed():
                partial.touch(exist_ok=False)
            with partial.open("wb") as file:
                file.writelines(parts)
            once_released(publish, _SECONDS_FOR_A_READER)
        finally:
            _remove(partial)


def _modified(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


def _touch(path: Path) -> None:
    global _last_stamp
    # The kernel's own stamps, and the clock of Windows, are too coarse to order two uses in a row. NTFS keeps 100 ns.
    _last_stamp = max(time.time_ns(), _last_stamp + 100)
    with contextlib.suppress(OSError):
        os.utime(path, ns=(_last_stamp,) * 2)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
