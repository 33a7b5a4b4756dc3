"""Whose turn it is. Requests get the model in order of arrival, `n_parallel` at a time; one model is loaded."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import InvalidArgumentError, ModelLoadError
from ..llama import Llama
from ._failures import Failure, log_failure
from ._loading import load
from ._metrics import Metrics
from .settings import ModelSettings

_RETRY_SECONDS = "1"


class Loaded(NamedTuple):
    name: str
    settings: ModelSettings
    llama: Llama


@dataclass(eq=False)
class _Ticket:
    name: str
    turn: asyncio.Future[Loaded | Failure]


class ModelQueue:
    """Used from the event loop only, so it needs no lock."""

    def __init__(self, models: Sequence[ModelSettings], max_queue: int, metrics: Metrics) -> None:
        self.models: dict[str, ModelSettings] = {}
        for model in models:
            name = model.model_alias or model.model
            if name in self.models:
                raise InvalidArgumentError(f"Two models are called {name!r}. Give each a model_alias of its own.")
            self.models[name] = model
        if not self.models:
            raise InvalidArgumentError("No models provided!")
        self._default, self._max_queue, self._metrics = next(iter(self.models)), max_queue, metrics
        self._waiting: deque[_Ticket] = deque()
        self._running: set[_Ticket] = set()
        self._swap: asyncio.Task[None] | None = None
        self._loaded: Loaded | None = self._load(self._default)

    @asynccontextmanager
    async def turn(self, name: str | None) -> AsyncIterator[Loaded]:
        """Wait for the model of that name, or else for the first, and keep it loaded."""
        name = name if name is not None and name in self.models else self._default
        if len(self._waiting) >= self._max_queue and (self._waiting or (self._running and not self._room_for(name))):
            message = "The server's queue is full. Try again shortly."
            raise Failure(429, message, "queue_full", headers={"retry-after": _RETRY_SECONDS})
        ticket, joined = _Ticket(name, asyncio.get_running_loop().create_future()), time.perf_counter()
        self._waiting.append(ticket)
        try:
            self._advance()
            # Shielded, so that a ticket in the queue can always be given its result.
            outcome = await asyncio.shield(ticket.turn)
            if isinstance(outcome, Failure):
                raise outcome
            self._metrics.queue_seconds.observe(time.perf_counter() - joined)
            yield outcome
        finally:
            if ticket in self._waiting:
                self._waiting.remove(ticket)
            self._running.discard(ticket)
            self._advance()

    async def close(self) -> None:
        self._turn_away(list(self._waiting), 503, "The server is shutting down.", "shutting_down")
        if self._swap:
            await self._swap
        await self._unload()

    def _room_for(self, name: str) -> Loaded | None:
        # A swap that is due has yet to take the model away.
        loaded = None if self._swap else self._loaded
        return loaded if loaded and loaded.name == name and len(self._running) < loaded.llama.n_parallel else None

    def _advance(self) -> None:
        while self._waiting and (loaded := self._room_for(self._waiting[0].name)):
            ticket = self._waiting.popleft()
            self._running.add(ticket)
            ticket.turn.set_result(loaded)
        if self._waiting and not self._running and not self._swap:
            self._swap = asyncio.create_task(self._swap_to(self._waiting[0].name))
        self._metrics.running.set(len(self._running))
        self._metrics.queued.set(len(self._waiting))

    async def _swap_to(self, name: str) -> None:
        """A task of its own, because a load cannot be taken back when the client that caused it hangs up."""
        try:
            await self._unload()
            self._loaded = await asyncio.to_thread(self._load, name)
        except Exception as error:
            log_failure(f"The model {name!a} cannot be loaded", error)
            tickets = [ticket for ticket in self._waiting if ticket.name == name]
            if isinstance(error, ModelLoadError) and error.missing_path:
                self._turn_away(tickets, 400, "A file of this model does not exist.", "model_not_found")
            else:
                self._turn_away(tickets, 503, "This model cannot be loaded. The server's log says why.", "load_failed")
        finally:
            self._swap = None
        self._advance()

    def _turn_away(self, tickets: list[_Ticket], status: int, message: str, code: str) -> None:
        for ticket in tickets:
            self._waiting.remove(ticket)
            ticket.turn.set_result(Failure(status, message, code))

    def _load(self, name: str) -> Loaded:
        loaded = Loaded(name, self.models[name], load(self.models[name]))
        self._metrics.loads.labels(name).inc()
        return loaded

    async def _unload(self) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded:
            await asyncio.to_thread(loaded.llama.close)
            loaded.llama.set_cache(None)
