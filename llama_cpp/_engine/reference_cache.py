"""Reads the folder of llama-cpp-python's disk cache: an SQLite table of pickles, the larger ones in files."""

import re
import shutil
import sqlite3
import tempfile
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._errors import StateError
from . import inert_pickle
from .inert_pickle import Named
from .state import LlamaState, verify

_KINDS = {("llama_cpp.llama", "LlamaState"): "state", ("numpy", "dtype"): "dtype", ("numpy", "ndarray"): "ndarray"}
_KINDS |= {
    (f"numpy.{core}.{module}", name): name
    for core in ("core", "_core")  # numpy 1 and 2
    for module, name in (("numeric", "_frombuffer"), ("multiarray", "_reconstruct"), ("multiarray", "scalar"))
}
_FILE_NAME = re.compile(r"([0-9a-f]{2})[/\\]([0-9a-f]{2})[/\\]([0-9a-f]{28}\.val)")
_NUMBER_TYPE = re.compile("[iu][1248]|f[248]")
_INT32 = range(-(2**31), 2**31)
_INT64 = range(-(2**63), 2**64)


class Entry(NamedTuple):
    """A row of the table. Its methods raise `StateError` for what is not a whole key or state."""

    folder: Path
    number: int
    key: Any
    filename: Any
    value: Any

    def read_key(self) -> tuple[int, ...]:
        if not isinstance(tokens := _described(self.key), tuple):
            raise StateError("its key is not a tuple of tokens")
        return tuple(_integer(token, _INT32) for token in tokens)

    def read_state(self, most_bytes: int) -> LlamaState:
        match _described(self._read_file(most_bytes) if self.value is None else self.value):
            case Named("state", (), dict(fields)):
                state = LlamaState(
                    input_ids=_array(fields.get("input_ids")),
                    scores=_array(fields.get("scores")),
                    n_tokens=_integer(fields.get("n_tokens")),
                    llama_state=fields.get("llama_state", b""),
                    llama_state_size=_integer(fields.get("llama_state_size")),
                    seed=_integer(fields.get("seed")),
                )
                # The model is not known here, so `load_state` checks the two limits.
                verify(state, fingerprint="", n_ctx=_INT32[-1], n_vocab=state.scores.shape[-1])
                return state
        raise StateError("it is not a LlamaState")

    def _read_file(self, most_bytes: int) -> bytes:
        parts = _FILE_NAME.fullmatch(self.filename) if isinstance(self.filename, str) else None
        try:
            if not parts or not (path := self.folder.joinpath(*parts.groups())).is_file():
                raise StateError("its file is missing")
            if path.stat().st_size > most_bytes:
                raise StateError("it is larger than capacity_bytes")
            return path.read_bytes()
        except OSError as error:
            raise StateError(f"its file cannot be read: {error.strerror}") from None


def entries(folder: Path) -> Generator[Entry, None, None]:
    """The least recently used first."""
    try:
        if not (folder / "cache.db").is_file():
            raise StateError(f"{str(folder)!r} has no cache.db, so it is not a disk cache of llama-cpp-python.")
        with tempfile.TemporaryDirectory() as scratch:
            # Even to read, SQLite writes beside a database. The newest entries may be in its log alone.
            for name in ("cache.db", "cache.db-wal"):
                if (folder / name).is_file():
                    shutil.copyfile(folder / name, Path(scratch, name))
            with closing(sqlite3.connect(Path(scratch, "cache.db"))) as database:
                yield from (Entry(folder, *row) for row in _rows(database))
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:  # SQLite's message may quote the damaged bytes
        reason = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
        raise StateError(f"The cache.db in {str(folder)!r} cannot be read: {reason!a:.300}.") from None


def _rows(database: sqlite3.Connection) -> sqlite3.Cursor:
    database.text_factory = lambda text: text.decode(errors="replace")
    database.execute("PRAGMA trusted_schema = OFF")
    if not database.execute("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'Cache'").fetchone():
        raise sqlite3.DatabaseError("it has no table of entries")
    return database.execute("SELECT rowid, key, filename, value FROM Cache ORDER BY access_time, rowid")


def _described(data: Any) -> Any:
    if not isinstance(data, bytes) or not data.startswith(b"\x80"):
        raise StateError("it is not pickled as llama-cpp-python pickles")
    try:
        return inert_pickle.read(data, _KINDS)
    except ValueError as error:
        raise StateError(f"{error!s:.200}") from None


def _integer(value: Any, allowed: range = _INT64) -> int:
    match value:
        case Named("scalar", (dtype, data)):
            value = _numbers(data, dtype, (1,), False).item()
    if not isinstance(value, int) or value not in allowed:
        raise StateError("a token, a count or its seed is missing or wrong")
    return value


def _array(value: Any) -> Any:
    match value:
        case Named("_frombuffer", (data, dtype, shape, "C" | "F" as order)):
            return _numbers(data, dtype, shape, order == "F")
        case Named("_reconstruct", _, (1, shape, dtype, bool(by_columns), data)):
            return _numbers(data, dtype, shape, by_columns)
    raise StateError("its input_ids or scores are not an array")


def _numbers(data: Any, dtype: Any, shape: Any, by_columns: bool) -> Any:
    match data, dtype, shape:
        case bytes() | bytearray(), Named("dtype", (str(code), *_), (_, "<" | ">" | "|" as order, *_)), (_, *_):
            if _NUMBER_TYPE.fullmatch(code):
                with suppress(TypeError, ValueError, OverflowError):
                    return np.frombuffer(data, order + code).reshape(shape, order="F" if by_columns else "C")
    raise StateError("one of its arrays is damaged, or does not hold numbers")
