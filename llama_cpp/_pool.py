"""Runs jobs side by side: the requests of a batch, or the media of one request."""

import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ._call import Call
from ._errors import OutOfMemoryError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_threads: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
most_at_once = 0  # each leaves a malloc arena behind, which `return_free_memory` empties


def start(thread: threading.Thread) -> None:
    global most_at_once
    _threads.add(thread)
    most_at_once = max(most_at_once, len(_threads))
    try:
        thread.start()
    except RuntimeError as error:
        raise OutOfMemoryError(f"A thread cannot be started, for lack of memory or at a limit: {error}.") from None


def map_in_order(
    job: Callable[[_Item, Call], _Result],
    items: Iterable[_Item],
    call: Call,
    n_threads: int,
    *,
    on_result: Callable[[], object] = lambda: None,
    earliest_error: bool = False,
) -> list[_Result]:
    """`items` is read on the calling thread, only as fast as jobs end. No thread outlives the call.

    The first failure cancels the other jobs. With `earliest_error` it spares those of earlier items, so that the error
    raised does not depend on timing.
    """
    results: list[Any] = []
    if n_threads <= 1:
        for item in items:
            results.append(job(item, call))
            on_result()
        return results

    running: dict[int, tuple[threading.Thread, Call]] = {}
    failures: dict[int, BaseException] = {}
    ended: SimpleQueue[int] = SimpleQueue()

    def cancel(after: int = -1) -> None:
        for index, (_, own) in running.copy().items():
            if index > after:
                own.cancel()

    def work(index: int, item: _Item, own: Call) -> None:
        try:
            results[index] = job(item, own)
        except BaseException as error:
            failures[index] = error
            cancel(index if earliest_error else -1)
        ended.put(index)

    def wait_until_running(most: int) -> None:
        while len(running) > (0 if failures else most):
            with suppress(Empty):
                index = ended.get(timeout=0.2)  # On Windows, Ctrl-C does not end an untimed wait.
                running[index][0].join()
                del running[index]
                if not failures:
                    on_result()
        if failures:
            raise failures[min(failures) if earliest_error else next(iter(failures))]

    try:
        call.on_cancel.add(cancel)
        for index, item in enumerate(items):
            wait_until_running(n_threads - 1)
            results.append(None)
            own = Call(call.access)
            running[index] = (
                threading.Thread(target=copy_context().run, args=(work, index, item, own), daemon=True),
                own,
            )
            own.cancelled |= call.cancelled
            start(running[index][0])
        wait_until_running(0)
        return results
    finally:
        call.on_cancel.discard(cancel)
        cancel()
        while running:
            thread, _ = running.popitem()[1]
            if thread.is_alive():  # one that has yet to start finds its call cancelled
                thread.join()
        failures.clear()  # their tracebacks lead back here
