"""Answers one request: waits for its turn, runs its work in a thread, and stops that if the client leaves."""

import asyncio
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import partial

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .._call import Call, MediaAccess
from .._errors import AdapterLoadError, ModelLoadError
from .._threads import AsyncStream, Threads
from ._apis import Api, Json
from ._catalog import Catalog
from ._failures import Failure, as_failure, log_failure
from ._json import JsonResponse
from ._metrics import Metrics
from ._queue import Loaded, ModelQueue
from ._store import ResponseStore
from .settings import ServerSettings

Work = Callable[[Loaded, Call], Json | Generator[Json, None, None]]

_PING_SECONDS = 15.0
_SUCCESS = {"success": True}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class Service:
    """What the requests of one application share."""

    def __init__(self, settings: ServerSettings, catalog: Catalog, queue: ModelQueue, metrics: Metrics) -> None:
        self.settings, self.catalog, self.queue, self.metrics = settings, catalog, queue, metrics
        self.media = MediaAccess(settings.media_root and settings.media_root.absolute(), tuple(settings.media_hosts))
        self.streams: set[Call] = set()
        self.store = ResponseStore(settings.response_store_bytes, settings.response_store_seconds)

    def interrupt_streams(self) -> None:
        for call in self.streams:
            call.cancel()


class Reply(Response):
    """Nothing is sent before the result or the first chunk exists, so that a bad request still gets its status."""

    def __init__(self, service: Service, model: str | None, work: Work, api: Api) -> None:
        super().__init__()
        self._service, self._model, self._work, self._api = service, service.catalog.meant_by(model), work, api
        self._call = Call(service.media)
        self._streaming = False
        self._ending = api.ending

    async def __call__(self, connection: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(connection, send))
        tasks = [answer, asyncio.create_task(_hang_up(receive)), asyncio.create_task(self._ping_until_stall(send))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if answer.cancelled():
            self._service.metrics.cancelled.inc()
        elif response := answer.result():
            await response(connection, receive, send)
        else:
            await send({"type": "http.response.body", "body": self._ending})

    async def _answer(self, connection: Scope, send: Send) -> Response | None:
        """The response; or None, after a stream of which only the ending is still to be sent."""
        joined = time.perf_counter()
        try:
            async with self._service.queue.turn(self._model) as loaded:
                loaded.llama._media_access = self._service.media
                # The queue bounds the threads already.
                result = await Threads(1).run(partial(self._run_awake, loaded), self._call)
                if isinstance(result, Response):
                    return result
                async with result:
                    await self._stream(result, send, joined)
        except Exception as error:
            if not self._streaming:
                return as_failure(error).response(connection)
            self._ending = self._api.failed(as_failure(error))
        return None

    async def _stream(self, events: AsyncStream[bytes], send: Send, joined: float) -> None:
        self._service.streams.add(self._call)
        try:
            async for event in events:
                if not self._streaming:
                    self._service.metrics.first_token_seconds.observe(time.perf_counter() - joined)
                    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
                    self._streaming = True
                await send({"type": "http.response.body", "body": event, "more_body": True})
        finally:
            self._service.streams.discard(self._call)

    async def _ping_until_stall(self, send: Send) -> None:
        """A send waits while the client does not read, and such a client must not keep its turn for ever."""
        settings = self._service.settings
        ping = b"" if settings.disable_ping_events else b": ping\n\n"
        with suppress(OSError):  # TimeoutError is one
            while True:
                await asyncio.sleep(min(_PING_SECONDS, settings.client_timeout / 4))
                if self._streaming:
                    # Not asyncio.wait_for, which can swallow this task's cancellation before Python 3.12.
                    with anyio.fail_after(settings.client_timeout):
                        await send({"type": "http.response.body", "body": ping, "more_body": True})

    def _run_awake(self, loaded: Loaded) -> Response | Iterator[bytes]:
        try:
            loaded.llama._residence.run(lambda: loaded.llama._backend.revive(forgive=False))
        except (ModelLoadError, AdapterLoadError) as error:
            log_failure(f"The model {loaded.name!a} cannot wake", error)
            raise Failure(503, "This model cannot be loaded. The server's log says why.", "load_failed") from None
        return loaded.llama._residence.run(self._run, loaded)

    def _run(self, loaded: Loaded) -> Response | Iterator[bytes]:
        result = self._work(loaded, self._call)
        if not isinstance(result, dict):
            return self._events(loaded.name, result)
        self._count(loaded.name, result)
        return self._api.whole(result)

    def _events(self, model: str, chunks: Generator[Json, None, None]) -> Iterator[bytes]:
        with closing(chunks):
            try:
                for chunk in chunks:
                    self._count(model, chunk)
                    if event := self._api.event(chunk):
                        yield event
            except GeneratorExit:
                # A cancelled completion ends at once, and its last chunk says what it has used.
                for chunk in chunks if self._call.cancelled else ():
                    self._count(model, chunk)
                raise

    def _count(self, model: str, result: Json) -> None:
        if usage := self._api.usage(result):
            self._service.metrics.count(model, usage)


def succeed(loaded: Loaded, call: Call) -> Json:
    """The work of a request that only wants its model loaded."""
    return _SUCCESS


class Unloading(Reply):
    """Waits in the queue as any reply does, and leaves it if the client hangs up."""

    def __init__(self, service: Service, model: str) -> None:
        super().__init__(service, model, succeed, Api())

    async def _answer(self, connection: Scope, send: Send) -> Response:
        try:
            await self._service.queue.unload(self._model)
        except Failure as failure:
            return failure.response(connection)
        return JsonResponse(_SUCCESS)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
