"""Runs the jobs of one request on threads that end with it."""

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context

from .._engine.scope import Scope, current_scope


class _Jobs:
    def __init__(self, job: Callable[[int], None], count: int) -> None:
        self._job = job
        self._waiting = deque(range(count))
        self._running: dict[int, Scope] = {}
        self._changed = threading.Condition()
        self.failures: dict[int, BaseException] = {}

    def work(self) -> None:
        while True:
            with self._changed:
                if not self._waiting:
                    return
                index = self._waiting.popleft()
                scope = self._running[index] = Scope()
            try:
                with scope.entered():
                    self._job(index)
            except BaseException as error:
                self.failures[index] = error
                # Earlier jobs run on, so the error reported is the first in order, whichever came first in time.
                self.cancel(after=index)
            with self._changed:
                del self._running[index]
                self._changed.notify()

    def cancel(self, after: int = -1) -> None:
        with self._changed:
            self._waiting.clear()
            later = [scope for index, scope in self._running.items() if index > after]
        for scope in later:
            scope.cancel()

    def run_on(self, threads: list[threading.Thread]) -> None:
        with self._changed:
            # No job begins before all have started: a thread whose start is interrupted cannot be joined.
            for thread in threads:
                thread.start()
            while self._waiting or self._running:
                self._changed.wait(0.2)  # On Windows, Ctrl-C does not end an untimed wait.


def run_jobs(job: Callable[[int], None], count: int, workers: int) -> None:
    """Call `job(0)` to `job(count - 1)`. However this ends, no job is still running and no thread is left."""
    caller = current_scope()
    if min(count, workers) <= 1:
        for index in range(count):
            caller.raise_if_cancelled()
            job(index)
        return

    jobs = _Jobs(job, count)
    # Each thread gets the caller's context variables, the access policy among them.
    threads = [
        threading.Thread(target=copy_context().run, args=(jobs.work,), name="llama-media", daemon=True)
        for _ in range(min(count, workers))
    ]
    caller.on_cancel.add(jobs.cancel)
    try:
        caller.raise_if_cancelled()
        jobs.run_on(threads)
        caller.raise_if_cancelled()
        if jobs.failures:
            raise jobs.failures[min(jobs.failures)]
    finally:
        caller.on_cancel.discard(jobs.cancel)
        jobs.cancel()
        for thread in threads:
            if thread.is_alive():
                thread.join()
        # Their tracebacks lead back to `jobs`.
        jobs.failures.clear()
