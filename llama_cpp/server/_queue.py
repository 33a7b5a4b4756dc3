"""Whose turn it is, and which models are loaded. Requests get a model in order of arrival, `n_parallel` at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._errors import ModelLoadError
from ..llama import Llama
from ._failures import Failure, log_failure
from ._loading import load
from ._metrics import Metrics
from .settings import ModelSettings, ServerSettings

_RETRY_SECONDS = "1"


class Loaded(NamedTuple):
    name: str
    settings: ModelSettings
    llama: Llama


@dataclass(eq=False)
class _Resident:
    loaded: Loaded
    n_running: int = 0
    # When its latest request began or, with none running, ended.
    used: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Ticket:
    name: str
    unloads: bool
    turn: asyncio.Future[Failure | None]
    granted: _Resident | None = None
    began_swap: bool = False


class ModelQueue:
    """Used from the event loop only, so it needs no lock.

    A swap frees a model, loads one, or does both in that order. One runs at a time, beside the other models' requests.
    """

    def __init__(self, models: Mapping[str, ModelSettings], settings: ServerSettings, metrics: Metrics) -> None:
        self._models, self._settings, self._metrics = models, settings, metrics
        self._waiting: list[_Ticket] = []
        self._running: set[_Ticket] = set()
        self._swap: asyncio.Task[None] | None = None
        self._leaving: str | None = None
        self._coming: str | None = None
        self._failed: set[str] = set()
        for name in models:
            metrics.loaded.labels(name).set(0)
        first = next(iter(models))
        self._residents = {first: self._load(first, quiet=False)}
        # A load cannot be stopped, and may be a long download. A process that is about to end need not wait for it.
        self.abandons_loads = False

    @property
    def is_loading(self) -> bool:
        return self._coming is not None

    def status(self, name: str) -> dict[str, Any]:
        """In the shape of llama-server's router."""
        if resident := self._residents.get(name):
            value = "sleeping" if resident.loaded.llama.is_sleeping else "loaded"
        else:
            value = "loading" if name == self._coming else "unloaded"
        return {"value": value} | ({"failed": True} if name in self._failed else {})

    def update_metrics(self) -> None:
        """A model falls asleep without telling the queue."""
        for name, resident in self._residents.items():
            self._metrics.loaded.labels(name).set(not resident.loaded.llama.is_sleeping)

    @asynccontextmanager
    async def turn(self, name: str) -> AsyncIterator[Loaded]:
        """Wait for that model, and keep it loaded."""
        joined = time.perf_counter()
        async with self._ticket(name, unloads=False) as ticket:
            assert ticket.granted
            self._metrics.queue_seconds.observe(time.perf_counter() - joined)
            yield ticket.granted.loaded

    async def unload(self, name: str) -> None:
        """Wait until that model has served the requests that came earlier, and is freed."""
        async with self._ticket(name, unloads=True):
            pass

    async def close(self) -> None:
        while self._waiting or self._residents or self._swap_to_await():
            self._turn_away(list(self._waiting), 503, "The server is shutting down.", "shutting_down")
            residents, self._residents = self._residents, {}
            await asyncio.gather(*map(self._free, residents.values()))
            if swap := self._swap_to_await():
                await swap
        self._advance()

    def _swap_to_await(self) -> asyncio.Task[None] | None:
        return None if self.abandons_loads and self.is_loading else self._swap

    @asynccontextmanager
    async def _ticket(self, name: str, unloads: bool) -> AsyncIterator[_Ticket]:
        ticket = _Ticket(name, unloads, asyncio.get_running_loop().create_future())
        self._waiting.append(ticket)
        try:
            self._advance()
            waits_for_others = not (ticket.turn.done() or ticket.began_swap) and (self._running or self._waiting[1:])
            if waits_for_others and len(self._waiting) > self._settings.max_queue:
                message = "The server's queue is full. Try again shortly."
                raise Failure(429, message, "queue_full", headers={"retry-after": _RETRY_SECONDS})
            # Shielded, so that a ticket in the queue can always be given its result.
            if failure := await asyncio.shield(ticket.turn):
                raise failure
            yield ticket
        finally:
            if ticket in self._waiting:
                self._waiting.remove(ticket)
            if resident := ticket.granted:
                self._running.remove(ticket)
                resident.n_running -= 1
                if not resident.n_running:
                    resident.used = time.monotonic()
            self._advance()

    def _advance(self) -> None:
        # Models that an earlier ticket waits to see freed. Were later requests let on, it might wait for ever.
        draining: set[str] = set()
        needs_room = False
        for ticket in self._waiting:
            resident = self._residents.get(ticket.name)
            if ticket.unloads:
                if resident:
                    self._replace(ticket.name, ticket, draining)
                elif ticket.name not in (self._leaving, self._coming):
                    ticket.turn.set_result(None)
            elif resident:
                if ticket.name not in draining and resident.n_running < resident.loaded.llama.n_parallel:
                    self._admit(ticket, resident)
            elif not self._swap and not needs_room:
                needs_room = True
                self._replace(self._least_needed(), ticket, draining)
        self._waiting = [ticket for ticket in self._waiting if not ticket.turn.done()]
        self._metrics.running.set(len(self._running))
        self._metrics.queued.set(len(self._waiting))

    def _admit(self, ticket: _Ticket, resident: _Resident) -> None:
        resident.n_running += 1
        resident.used, ticket.granted = time.monotonic(), resident
        self._running.add(ticket)
        ticket.turn.set_result(None)

    def _least_needed(self) -> str | None:
        """The model that makes room for another, if one has to."""
        if len(self._residents) < self._settings.max_loaded_models:
            return None
        return min(self._residents.values(), key=lambda each: (each.n_running > 0, each.used)).loaded.name

    def _replace(self, leaving: str | None, ticket: _Ticket, draining: set[str]) -> None:
        if leaving and (self._swap or self._residents[leaving].n_running):
            draining.add(leaving)
        else:
            ticket.began_swap = True
            self._begin_swap(leaving, None if ticket.unloads else ticket.name)

    def _begin_swap(self, leaving: str | None, coming: str | None) -> None:
        """A task of its own, because a load cannot be taken back when the client that caused it hangs up."""
        self._leaving, self._coming = leaving, coming
        self._swap = asyncio.create_task(self._run_swap(self._residents.pop(leaving) if leaving else None, coming))

    async def _run_swap(self, leaving: _Resident | None, coming: str | None) -> None:
        try:
            if leaving:
                await self._free(leaving)
                leaving = self._leaving = None  # its arrays go too, before the next model needs the memory
            if coming:
                await self._bring(coming)
        finally:
            self._swap = self._leaving = self._coming = None
        self._advance()

    async def _bring(self, name: str) -> None:
        self._failed.discard(name)
        # A load sets the log level of the whole process, and must not expose the prompts of a quiet model.
        quiet = not all(each.loaded.settings.verbose for each in self._residents.values())
        try:
            resident = await asyncio.to_thread(self._load, name, quiet)
        except Exception as error:
            log_failure(f"The model {name!a} cannot be loaded", error)
            self._failed.add(name)
            tickets = [ticket for ticket in self._waiting if ticket.name == name and not ticket.unloads]
            if isinstance(error, ModelLoadError) and error.missing_path:
                self._turn_away(tickets, 400, "A file of this model does not exist.", "model_not_found")
            else:
                self._turn_away(tickets, 503, "This model cannot be loaded. The server's log says why.", "load_failed")
        else:
            self._residents[name] = resident

    def _turn_away(self, tickets: list[_Ticket], status: int, message: str, code: str) -> None:
        for ticket in tickets:
            self._waiting.remove(ticket)
            ticket.turn.set_result(Failure(status, message, code))

    def _load(self, name: str, quiet: bool) -> _Resident:
        settings = self._models[name]
        llama = load(settings.model_copy(update={"verbose": False}) if quiet else settings, self._settings.idle_timeout)
        resident = _Resident(Loaded(name, settings, llama))
        self._metrics.loads.labels(name).inc()
        self._metrics.loaded.labels(name).set(1)
        return resident

    async def _free(self, resident: _Resident) -> None:
        name, _, llama = resident.loaded
        try:
            await asyncio.to_thread(llama.close)
            llama.set_cache(None)
        except Exception as error:  # the queue must go on
            log_failure(f"The model {name!a} cannot be freed", error)
        self._metrics.loaded.labels(name).set(0)
