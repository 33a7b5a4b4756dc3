"""Runs many calls side by side, so that the engine batches them."""

import contextvars
import threading
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any

from .._engine.scope import Scope
from .._errors import ClosedError


def map_in_order(
    call: Callable[[Any], Any],
    items: Iterable[Any],
    scope: Scope,
    n_workers: int,
    *,
    return_exceptions: bool = False,
    on_result: Callable[[], object] = lambda: None,
) -> list[Any]:
    """`items` is read on the calling thread, only as fast as workers come free. No thread outlives the call.

    A failure cancels `scope`, so pass a child of the caller's.
    """

    def attempt(item: Any) -> Any:
        try:
            with scope.entered():
                return call(item)
        except Exception as error:
            if not return_exceptions or isinstance(error, ClosedError):
                raise
            return _without_locals(error)

    results: list[Any] = []
    if n_workers == 1:
        for item in items:
            results.append(attempt(item))
            on_result()
        return results

    tasks: SimpleQueue[tuple[int, Any] | None] = SimpleQueue()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        for index, item in iter(tasks.get, None):
            try:
                results[index] = attempt(item)
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

    def collect() -> None:
        if failures := [outcome for outcome in [outcomes.get()] if outcome]:
            raise failures.pop()
        on_result()

    workers: list[threading.Thread] = []
    try:
        for index, item in enumerate(items):
            if index >= n_workers:
                collect()
            else:
                workers.append(threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True))
                workers[-1].start()
            results.append(None)
            tasks.put((index, item))
        for _ in workers:
            collect()
        return results
    except BaseException:
        scope.cancel()
        raise
    finally:
        for _ in workers:
            tasks.put(None)
        for worker in workers:
            if worker.ident:
                worker.join()
        while not outcomes.empty():
            outcomes.get()


def _without_locals(error: Exception) -> Exception:
    """A kept exception must not keep its request's pictures, nor this frame's view of the results."""
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link = None, link.__cause__ or link.__context__
    return error
