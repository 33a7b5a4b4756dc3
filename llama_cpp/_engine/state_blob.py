"""The layout of the bytes that `llama_state_get_data` writes.

llama.cpp checks the sizes of the tensors that it reads back, but trusts the positions and sequences of the cells, and
allocates whatever length the first four bytes name. The blob does not say which kinds of memory it holds, so each
reading is tried until one fits all of it.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._errors import StateError

_LONGEST_ARCHITECTURE = 128
_MOST_MEMORIES = 4
_MOST_SEQUENCES = 256
_CELL_EXTRA = 12  # x, y and token, in the caches that keep them
_FLOAT_SIZES = {0: 4, 1: 2, 30: 2}  # by ggml type: only these can be stored transposed


class _Misfit(Exception):
    """The bytes do not fit this reading."""


@dataclass(frozen=True)
class _Tensor:
    start: int  # of its 12-byte header
    kind: int
    size: int
    cells: int
    transposed: bool


@dataclass(frozen=True)
class _Memory:
    positions: list[int]  # of sequence 0
    transposed_flags: tuple[int, ...] = ()  # offsets
    values: tuple[_Tensor, ...] = ()


class _Reader:
    def __init__(self, blob: bytes, offset: int) -> None:
        self.blob, self.offset = blob, offset

    def skip(self, size: int) -> None:
        if size > len(self.blob) - self.offset:
            raise _Misfit
        self.offset += size

    def read(self, layout: str) -> tuple[int, ...]:
        start = self.offset
        self.skip(struct.calcsize(layout))
        return struct.unpack_from(layout, self.blob, start)

    def count(self, lowest: int, highest: int) -> int:
        (count,) = self.read("=I")
        if not lowest <= count <= highest:
            raise _Misfit
        return count

    def cells(self, count: int, extra: int) -> list[int]:
        positions = []
        for _ in range(count):
            position = self.count(0, 2**31 - 1)
            owners = self.count(1, _MOST_SEQUENCES)
            self.skip(extra)
            sequences = self.read(f"={owners}I")
            if max(sequences) >= _MOST_SEQUENCES or len(set(sequences)) < owners:
                raise _Misfit
            if 0 in sequences:
                positions.append(position)
        return positions

    def tensor(self, cells: int, transposed: bool = False) -> _Tensor:
        start = self.offset
        if transposed:
            kind, item_size, width = self.read("=III")
            row_size = width * item_size
            if _FLOAT_SIZES.get(kind) != item_size:
                raise _Misfit
        else:
            kind, row_size = self.read("=IQ")
        if not row_size or row_size % _FLOAT_SIZES.get(kind, 1):
            raise _Misfit
        self.skip(row_size * cells)
        return _Tensor(start, kind, row_size * cells, cells, transposed)

    def attention(self, extra: int, has_values: bool) -> _Memory:
        positions: list[int] = []
        flags, values = [], []
        for _ in range(self.count(1, _MOST_SEQUENCES)):
            (cells,) = self.read("=I")
            if not cells:
                continue
            positions += self.cells(cells, extra)
            flags.append(self.offset)
            transposed = bool(self.count(0, 1))
            layers, _, _ = self.read("=III")
            for _ in range(layers):
                self.tensor(cells)
            values += [self.tensor(cells, transposed) for _ in range(layers if has_values else 0)]
        return _Memory(positions, tuple(flags), tuple(values))

    def recurrent(self) -> _Memory:
        cells = self.count(0, _MOST_SEQUENCES)
        positions = self.cells(cells, 0)
        self.count(0, 0)
        self.count(1, 2**16)
        # The number of tensors is not stored. Each is F32, and some models write one without its type.
        while len(self.blob) - self.offset >= 12:
            first, second = struct.unpack_from("=II", self.blob, self.offset)
            if first and second:
                break
            self.skip(0 if first else 4)
            self.skip(self.read("=Q")[0] * cells)
        return _Memory(positions)


def _readings(blob: bytes, offset: int, room: int = _MOST_MEMORIES) -> Iterator[list[_Memory]]:
    if offset == len(blob):
        yield []
    elif room:
        for form in ((0, True), (_CELL_EXTRA, True), (0, False), (_CELL_EXTRA, False), None):
            reader = _Reader(blob, offset)
            try:
                memory = reader.attention(*form) if form else reader.recurrent()
            except _Misfit:
                continue
            yield from ([memory, *rest] for rest in _readings(blob, reader.offset, room - 1))


def _memories(blob: bytes) -> list[_Memory] | None:
    reader = _Reader(blob, 0)
    try:
        reader.skip(reader.count(1, _LONGEST_ARCHITECTURE))
    except _Misfit:
        return None
    return next(_readings(blob, reader.offset), None)


def check_structure(blob: bytes, *, n_tokens: int, n_ctx: int) -> None:
    """For a state without a checksum: each memory must hold a run of positions that reaches its last token."""
    memories = _memories(blob)
    if memories is None or (n_tokens and not memories):
        raise StateError("The state is damaged, or its layout is not one of this llama.cpp. Save a new one")
    for memory in memories:
        positions = sorted(memory.positions)
        end = positions[-1] + 1 if positions else 0
        if not n_tokens <= end <= n_ctx or positions != list(range(end - len(positions), end)):
            raise StateError("The state is damaged: its cells do not match its tokens. Save a new one")


def with_other_value_layout(blob: bytes) -> bytes | None:
    """The same state as the other `flash_attn` setting would have saved it, or None if it has no such form.

    Without flash attention, llama.cpp stores the V cache transposed, and it loads only its own layout.
    """
    memories = _memories(blob) or []
    tensors = [tensor for memory in memories for tensor in memory.values]
    if not tensors or any(tensor.kind not in _FLOAT_SIZES for tensor in tensors):
        return None
    result = bytearray(blob)
    for offset in (offset for memory in memories for offset in memory.transposed_flags):
        struct.pack_into("=I", result, offset, not struct.unpack_from("=I", blob, offset)[0])
    for tensor in tensors:
        item_size = _FLOAT_SIZES[tensor.kind]
        width = tensor.size // (tensor.cells * item_size)
        header = struct.pack("=Q", width * item_size) if tensor.transposed else struct.pack("=II", item_size, width)
        items = np.frombuffer(blob, f"u{item_size}", width * tensor.cells, tensor.start + 12)
        matrix = items.reshape((width, -1) if tensor.transposed else (-1, width))
        result[tensor.start + 4 : tensor.start + 12 + tensor.size] = header + matrix.T.tobytes()
    return bytes(result)
