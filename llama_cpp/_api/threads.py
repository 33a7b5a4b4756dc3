"""Awaiting a blocking call of the engine, such that cancelling the task stops the native work."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

from .._chat.responses import closing_stream
from .._engine.scope import Scope

_CHUNKS_AHEAD = 16


class _Message(NamedTuple):
    kind: str  # "result", "error", "stream", "chunk" or "end"
    value: Any = None


class _Worker:
    """One thread that makes a call and, if that returns an iterator, reads it as far as it is allowed to."""

    def __init__(self, call: Callable[[], Any], scope: Scope) -> None:
        self._loop = asyncio.get_running_loop()
        self._call: Callable[[], Any] | None = call
        self._scope = scope
        # Not an asyncio.Queue, whose cancelled `get` leaves strings in the method cache.
        self._messages: deque[_Message] = deque()
        self._arrived = asyncio.Event()
        self._finished = asyncio.Event()
        self.permits: SimpleQueue[None] = SimpleQueue()
        self._dropped = False
        threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=True).start()

    async def receive(self) -> _Message:
        try:
            while not self._messages:
                self._arrived.clear()
                await self._arrived.wait()
        except asyncio.CancelledError:
            await self.stop()
            raise
        if self._messages[0].kind == "error":
            raise self._messages.popleft().value  # in no variable, or frame and exception would keep each other alive
        return self._messages.popleft()

    def drop(self) -> None:
        self._dropped = True
        self._scope.cancel()
        self.permits.put(None)

    async def stop(self) -> None:
        self.drop()
        await self._finished.wait()
        self._messages.clear()
        self._deliver(_Message("end"))  # for another task that is waiting for a chunk

    def _deliver(self, message: _Message) -> None:
        self._messages.append(message)
        self._arrived.set()

    def _run(self) -> None:
        try:
            with self._scope.entered():
                self._send(self._work())
        except BaseException as error:
            self._send(_Message("error", error))
        finally:
            self._on_loop(self._finished.set)

    def _work(self) -> _Message:
        call, self._call = self._call, None
        result = call() if call else None
        if not isinstance(result, Iterator):
            return _Message("result", result)
        with closing_stream(result):
            self._send(_Message("stream"))
            self.permits.get()
            while not self._dropped and (chunk := next(result, self)) is not self:
                self._send(_Message("chunk", chunk))
                self.permits.get()
        return _Message("end")

    def _send(self, message: _Message) -> None:
        if not self._dropped:
            self._on_loop(self._deliver, message)

    def _on_loop(self, callback: Callable[..., None], *arguments: Any) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, *arguments)
        except RuntimeError:  # the loop is closed
            self.drop()


class AsyncStream:
    """Chunks for `async for`. Closing or dropping it, or cancelling the task that reads it, ends the request."""

    def __init__(self, worker: _Worker) -> None:
        self._worker = worker
        self._permits_owed = _CHUNKS_AHEAD
        self._over = False
        weakref.finalize(self, worker.drop).atexit = False

    def __aiter__(self) -> AsyncStream:
        return self

    async def __anext__(self) -> Any:
        if not self._over:
            for _ in range(self._permits_owed):
                self._worker.permits.put(None)
            self._permits_owed = 1
            try:
                message = await self._worker.receive()
            except BaseException:
                self._over = True
                raise
            if message.kind == "chunk":
                return message.value
        self._over = True
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._over = True
        await self._worker.stop()

    async def __aenter__(self) -> AsyncStream:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def in_thread(call: Callable[[], Any], scope: Scope | None = None) -> Any:
    """The call's result, or an `AsyncStream` if that is an iterator."""
    worker = _Worker(call, scope or Scope())
    message = await worker.receive()
    return AsyncStream(worker) if message.kind == "stream" else message.value
