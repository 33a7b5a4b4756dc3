"""Responses that clients may fetch or continue. They are kept in memory, up to a size and an age."""

import threading
import time
from collections import Counter, OrderedDict
from typing import NamedTuple

# Python's own memory for a record, and for each turn that a record points at.
_RECORD_BYTES, _POINTER_BYTES = 640, 8


class Stored(NamedTuple):
    response: bytes
    # The conversation up to and with that response, as a JSON list of items for each request.
    turns: tuple[bytes, ...]


class ResponseStore:
    """The responses of a conversation share its turns, so each still has them all when an earlier one is gone."""

    def __init__(self, most_bytes: int, most_seconds: float) -> None:
        self._most_bytes, self._most_seconds = most_bytes, most_seconds
        self._lock = threading.Lock()
        self._records: OrderedDict[str, tuple[float, Stored]] = OrderedDict()  # with their deadlines, oldest first
        self._holders: Counter[int] = Counter()  # by the identity of a turn
        self._size = 0

    def size(self) -> int:
        with self._lock:
            self._trim()
            return self._size

    def get(self, response_id: str) -> Stored | None:
        with self._lock:
            self._trim()
            return self._records[response_id][1] if response_id in self._records else None

    def put(self, response_id: str, stored: Stored) -> bool:
        """False if it would not fit even alone. Then it pushes nothing out."""
        if _own_size(stored) + sum(map(len, stored.turns)) > self._most_bytes:
            return False
        with self._lock:
            self._records[response_id] = time.monotonic() + self._most_seconds, stored
            self._size += _own_size(stored) + sum(len(turn) for turn in stored.turns if id(turn) not in self._holders)
            self._holders.update(map(id, stored.turns))
            self._trim()
        return True

    def delete(self, response_id: str) -> bool:
        with self._lock:
            self._trim()
            if found := response_id in self._records:
                self._remove(response_id)
            return found

    def _trim(self) -> None:
        while self._records:
            oldest, (deadline, _) = next(iter(self._records.items()))
            if self._size <= self._most_bytes and time.monotonic() < deadline:
                break
            self._remove(oldest)

    def _remove(self, response_id: str) -> None:
        _, stored = self._records.pop(response_id)
        self._size -= _own_size(stored)
        for turn in stored.turns:
            self._holders[id(turn)] -= 1
            if not self._holders[id(turn)]:
                del self._holders[id(turn)]
                self._size -= len(turn)


def _own_size(stored: Stored) -> int:
    return _RECORD_BYTES + len(stored.response) + _POINTER_BYTES * len(stored.turns)
