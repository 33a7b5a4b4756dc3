"""One entry of the disk cache: a key and a state, without pickle. docs/state.md describes the bytes."""

import json
import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np

from .._errors import StateError
from .state import LlamaState, raw_bytes

_MAGIC = b"llama-cache\x00"
_VERSION = 1
_PREAMBLE = struct.Struct("<12sIQII")  # magic, version, size of the header, CRC-32 of the header and of the body


def encode(key: tuple[int, ...], state: LlamaState) -> list[bytes | memoryview]:
    """The file, in parts, so that the large ones are not copied."""
    body = [raw_bytes(state.input_ids, "<i4"), raw_bytes(state.scores, "<f4"), memoryview(state.llama_state)]
    header = json.dumps(
        {
            "key": key,
            "sizes": [part.nbytes for part in body],
            "scores_shape": np.shape(state.scores),
            "n_tokens": int(state.n_tokens),
            "llama_state_size": int(state.llama_state_size),
            "seed": int(state.seed),
            "format_version": state.format_version,
            "fingerprint": state.fingerprint,
            "checksum": state.checksum,
            "media_spans": state._media_spans,
            "scores_seal": state._scores_seal,
        },
        separators=(",", ":"),
    ).encode()
    return [_PREAMBLE.pack(_MAGIC, _VERSION, len(header), zlib.crc32(header), _crc(body)), header, *body]


def read_key(file: BinaryIO) -> tuple[int, ...]:
    header, _ = _read_header(file)
    return tuple(header["key"])


def read_state(file: BinaryIO) -> LlamaState:
    header, checksum = _read_header(file)
    try:
        ids, scores, blob = body = [_read(file, size) for size in header["sizes"]]
        if _crc(body) != checksum:
            raise ValueError("its checksum does not match")
        state = LlamaState(
            input_ids=np.frombuffer(ids, "<i4").astype(np.intc),
            scores=np.frombuffer(scores, "<f4").astype(np.single).reshape(header["scores_shape"]),
            n_tokens=header["n_tokens"],
            llama_state=blob,
            llama_state_size=header["llama_state_size"],
            seed=header["seed"],
        )
        state.format_version, state.fingerprint = header["format_version"], header["fingerprint"]
        state.checksum = header["checksum"]
        state._media_spans = tuple((start, cells, positions) for start, cells, positions in header["media_spans"])
        state._scores_seal = tuple(header["scores_seal"] or ()) or None
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"The cache entry is damaged: {error}") from None
    return state


def _crc(parts: list[Any]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum


def _read(file: BinaryIO, size: int) -> bytes:
    # A size from the file is checked before anything of that size is allocated.
    if not 0 <= size <= os.fstat(file.fileno()).st_size - file.tell():
        raise StateError("The cache entry is cut short")
    return file.read(size)


def _read_header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    magic, version, size, header_checksum, body_checksum = _PREAMBLE.unpack(_read(file, _PREAMBLE.size))
    if (magic, version) == (_MAGIC, _VERSION) and zlib.crc32(text := _read(file, size)) == header_checksum:
        try:
            header = json.loads(text)
            if isinstance(header["key"], list):
                return header, body_checksum
        except (KeyError, TypeError, ValueError, RecursionError):
            pass
    raise StateError("The file is not a cache entry that this release can read")
