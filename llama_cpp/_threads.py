"""Awaiting blocking calls on a bounded number of threads, such that cancelling the task stops the native work."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from typing_extensions import Self

from ._call import Call
from ._pool import start

_Chunk = TypeVar("_Chunk", covariant=True)
_CHUNKS_AHEAD = 16


class Threads:
    """Places for at most `limit` threads, given in order of arrival. It belongs to one event loop."""

    def __init__(self, limit: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.places = asyncio.Semaphore(limit)
        # New calls come to the places one at a time, so that a stream which resumes need not wait for them all.
        self.entrance = asyncio.Lock()
        self.workers: set[_Worker] = set()
        self.n_waiting = 0

    async def run(self, function: Callable[[], Any], call: Call) -> Any:
        """The function's result, or an `AsyncStream` if that is an iterator."""
        worker = _Worker(self, function, call)
        message = await worker.receive()
        return AsyncStream(worker) if message.kind == "stream" else message.value


class _Message(NamedTuple):
    kind: str  # "result", "error", "stream", "chunk" or "end"
    value: Any = None


class _Worker:
    """Makes a call and reads the iterator that it returns, a few chunks ahead of the task.

    A stream keeps its thread while it waits for its task, unless another call needs the place. A program's hook
    may hold a lock across its stream, so then the stream keeps its thread and goes on without a place.
    """

    def __init__(self, threads: Threads, function: Callable[[], Any], call: Call) -> None:
        self._threads, self._call, self._context = threads, call, contextvars.copy_context()
        self._function: Callable[[], Any] | None = function
        self._chunks: Iterator[Any] | None = None
        self.n_allowed = self._n_read = 0
        # Not an asyncio.Queue, whose cancelled `get` leaves strings in the method cache.
        self._messages: deque[_Message] = deque()
        self._changed = asyncio.Event()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._has_thread = self._dropped = self._left_place = False

    async def receive(self) -> _Message:
        try:
            while not self._messages:
                if self._has_thread:
                    await self._change()
                elif self._dropped or not (self._function or self._chunks is not None):
                    return _Message("end")
                else:
                    await self._get_thread()
        except asyncio.CancelledError:
            await self.stop()
            raise
        if self._messages[0].kind == "error":
            raise self._messages.popleft().value  # in no variable, or frame and exception would keep each other alive
        return self._messages.popleft()

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def drop(self) -> None:
        self._dropped = True
        self._call.cancel()
        self.wake()

    async def stop(self) -> None:
        self.drop()
        while self._has_thread:
            await self._change()
        self._context.run(self._close)
        self._messages.clear()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _get_thread(self) -> None:
        threads = self._threads
        try:
            threads.n_waiting += 1
            async with threads.entrance if self._function else nullcontext():
                for worker in threads.workers if threads.places.locked() else ():
                    worker.wake()
                await threads.places.acquire()
        finally:
            threads.n_waiting -= 1
        try:
            if not (self._has_thread or self._dropped):  # two tasks may be reading one stream
                start(threading.Thread(target=self._run, daemon=True))
                self._has_thread = True
                threads.workers.add(self)
                return
        except BaseException:
            threads.places.release()
            raise
        threads.places.release()

    def _deliver(self, message: _Message | None, leaves: bool) -> None:
        if message and not self._dropped:
            self._messages.append(message)
        if leaves:
            self._has_thread = False
            self._free_place()
        self._changed.set()

    def _free_place(self) -> None:
        if self in self._threads.workers:
            self._threads.workers.remove(self)
            self._threads.places.release()

    def _run(self) -> None:
        try:
            self._send(self._context.run(self._work), leaves=True)
        except BaseException as error:
            self._function = self._chunks = None
            self._send(_Message("error", error), leaves=True)

    def _work(self) -> _Message | None:
        """None if the stream gives up its place for now."""
        if self._function:
            result, self._function = self._function(), None
            if not isinstance(result, Iterator):
                return _Message("result", result)
            self._chunks = result
            self._send(_Message("stream"))
        while self._chunks is not None and not self._dropped:
            if self._n_read < self.n_allowed:
                if (chunk := next(self._chunks, self)) is self:
                    break
                self._n_read += 1
                self._send(_Message("chunk", chunk))
            elif self._left_place or not (self._threads.n_waiting and self._threads.places.locked()):
                self._wakeups.get()
            elif self._call.has_hooks:
                self._left_place = True
                self._threads.loop.call_soon_threadsafe(self._free_place)
            else:
                return None
        self._close()
        return _Message("end")

    def _close(self) -> None:
        chunks, self._chunks = self._chunks, None
        if close := getattr(chunks, "close", None):
            close()

    def _send(self, message: _Message | None, *, leaves: bool = False) -> None:
        try:
            self._threads.loop.call_soon_threadsafe(self._deliver, message, leaves)
        except RuntimeError:  # the loop is closed
            self.drop()


class AsyncStream(Generic[_Chunk]):
    """Chunks for `async for`. Closing or dropping it, or cancelling the task that reads it, ends the request."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        weakref.finalize(self, worker.drop).atexit = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Chunk:
        self._worker.n_allowed += 1 if self._worker.n_allowed else _CHUNKS_AHEAD
        self._worker.wake()
        message = await self._worker.receive()
        if message.kind != "chunk":
            raise StopAsyncIteration
        chunk: _Chunk = message.value
        return chunk

    async def aclose(self) -> None:
        """End the request, and wait until it is freed."""
        await self._worker.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
