"""Keeps a worker running for one model: sends it calls, reports its death, and starts the next."""

import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from .._call import Call
from .._core.backend import Keepsake
from .._core.recipe import Recipe
from .._errors import EngineError, LlamaError, NoMoreWorkersError, WorkerError
from .._locks import fork_safe_lock
from .._native.handle import closed_error
from .process import Exchange, Worker
from .wire import LineClosed

Callbacks = Mapping[str, Callable[..., Any]]
_MOST_DEATHS_IN_A_ROW = 5


class Supervisor:
    settings: Keepsake  # what a new worker is given beside the recipe. It holds nothing that was evaluated

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._lock = recipe, fork_safe_lock()
        self.is_stopped = False
        self.n_deaths = 0  # since a computation last ended well
        # A death that no call has raised for, while a program may still take the history to be there.
        self.unreported: WorkerError | None = None
        self.in_callback: set[int] = set()  # threads
        self.worker = self._newest = Worker()
        self._is_counted = False

    def check_open(self) -> None:
        if self.is_stopped:
            raise closed_error("model")

    def check_callable(self) -> None:
        self.check_open()
        if threading.get_ident() in self.in_callback:
            raise EngineError("A callback cannot run or change the model that is calling it. Use another instance.")

    def running_worker(self) -> Worker:
        self.check_open()
        if not self.worker.is_alive:
            with self._lock:
                if not self.worker.is_alive:
                    self._restart()
        return self.worker

    def ask(
        self, method: str, *arguments: object, call: Call | None = None, worker: Worker | None = None,
        callbacks: Callbacks | None = None,
    ) -> Any:  # fmt: skip
        worker = worker or self.running_worker()
        with closing(worker.open(method, arguments, call or Call(), callbacks or {})) as exchange:
            return self.receive(exchange)[1]

    def stream(
        self, worker: Worker, method: str, arguments: tuple[Any, ...], call: Call, callbacks: Callbacks
    ) -> Generator[Any, Any, Any]:
        """The worker makes an item only when it is asked for, as a generator in this process would."""
        with closing(worker.open(method, arguments, call, callbacks)) as exchange:
            is_over, value = self.receive(exchange)
            while not is_over:
                sent = yield value
                self.check_callable()
                is_over, value = self.receive(exchange, sent)
            return value

    def receive(self, exchange: Exchange, *answer: object) -> tuple[bool, Any]:
        """The next item or the result, after an answer to the last item."""
        try:
            if answer:
                exchange.answer(*answer)
            return exchange.receive()
        except LineClosed:
            raise self.mourn(exchange.worker) from None

    def mourn(self, worker: Worker) -> LlamaError:
        """The error for a call that needed this worker."""
        self.check_open()
        worker.is_mourned = True
        return worker.death()

    def note_death(self) -> None:
        """Of a worker that is not alive."""
        with self._lock:
            if not self._is_counted and not self.worker.is_alive:
                self._is_counted, self.n_deaths = True, self.n_deaths + 1
                if not self.worker.is_mourned:
                    self.unreported = self.worker.death()

    def check_history(self) -> None:
        """Going on from an empty context would give a wrong result."""
        self.check_open()
        if not self.worker.is_alive:
            self.note_death()
        if death := self.unreported:
            self.unreported = None
            raise WorkerError(f"What was evaluated is lost. {death}")._with(signal=death.signal, log=death.log)

    def change(self, **changes: Any) -> None:
        self.settings = replace(self.settings, **changes)

    def drop_adapter_if_dead(self, name: str) -> bool:
        """Its file may be what keeps a new worker from starting."""
        with self._lock:
            if can_drop := name in self.settings.adapters and not self.worker.is_alive:
                self.settings = self.settings.without_adapter(name)
            return can_drop

    def stop(self) -> None:
        self.is_stopped = True
        self._newest.kill()
        self.worker.kill()

    def _restart(self) -> None:
        self.note_death()
        self.check_open()
        if self.n_deaths >= _MOST_DEATHS_IN_A_ROW:
            last = self._newest.death()
            message = f"{self.n_deaths} workers died in a row, so no other is started until wake() is called. {last}"
            raise NoMoreWorkersError(message)._with(signal=last.signal, log=last.log)
        self.worker.kill()
        self._newest = worker = Worker()
        try:
            self.check_open()
            self.ask("revive", self._recipe, self.settings, worker=worker)
        except BaseException:
            self.n_deaths += worker.is_mourned
            worker.kill()
            raise
        self._is_counted, self.worker = False, worker
