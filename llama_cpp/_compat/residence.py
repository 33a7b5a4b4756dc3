"""Whether a `Llama` is awake: who is using its backend, and freeing and loading that."""

import atexit
import functools
import inspect
import threading
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from types import GeneratorType
from typing import Any, TypeVar

from .. import _pool
from .._call import Call
from .._core.backend import Backend, Keepsake
from .._errors import ClosedError, EngineError, InvalidArgumentError, ModelLoadError, OutOfMemoryError
from .._locks import fork_safe_lock
from .._native.handle import closed_error
from .._native.log import logger
from .._native.params import real_number
from .._native.process import return_free_memory
from .detour import current_call

_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)
_POLL_SECONDS = 0.01
_timers: "dict[threading.Thread, threading.Event]" = {}  # those that run, and what ends each
_is_exiting = False


class _Lease:
    """Keeps the model awake. It also ends by being dropped, as it is with a stream that was never started."""

    def __init__(self) -> None:
        self.thread, self.is_stream = threading.current_thread(), False


class Residence:
    """Calls take no lock here while the model is awake, so one that `close` waits for can never wait for `close`.

    A call adds its lease and then reads `_ready`. Sleep clears `_ready` and then looks for leases.
    """

    backend: Backend  # while asleep, the closed one

    def __init__(self, stack: ExitStack, idle_timeout: float | None) -> None:
        """`stack` holds what has to be freed before the backend."""
        self._stack, self._lock = stack, fork_safe_lock()
        self._idle_timeout = None if idle_timeout is None else real_number("idle_timeout", idle_timeout, 0)
        if self._idle_timeout == 0:
            raise InvalidArgumentError("idle_timeout must be more than 0 seconds. None keeps the model awake.")
        self.kept: Keepsake | None = None  # while asleep
        self._ready, self._changing, self._closed = True, False, False
        self._leases: set[weakref.ref[_Lease]] = set()
        self._calls: set[weakref.ref[Call]] = set()
        self._used = time.monotonic()
        self._timer: threading.Thread | None = None
        self._timer_ends = threading.Event()

    def settle(self, backend: Backend, reload: Callable[[], Backend], on_wake: Callable[..., None]) -> None:
        """`on_wake` is a method, whose object is not kept alive. It is told whether a projector was loaded."""
        self.backend, self._reload, self._on_wake = backend, reload, weakref.WeakMethod(on_wake)
        self._stack.callback(backend.close)

    def awake(self) -> Backend:
        if not self._ready:
            with self._lock:
                if not self._changing:  # or else this thread is in the middle of that, and a callback asks
                    self._change(self._wake)
                    self.start_timer()
        return self.backend

    def run(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
        """Call with the model awake. It stays so until a generator that is returned has ended."""
        lease = _Lease()
        reference = weakref.ref(lease, self._leases.discard)
        try:
            self._leases.add(reference)
            self.awake()
            result = function(*args, **kwargs)
            if isinstance(result, GeneratorType):
                lease.is_stream = True
                return self._stream(result, lease, reference)  # type: ignore[return-value]
            return result
        finally:
            self._used = time.monotonic()
            if not lease.is_stream:
                self._leases.discard(reference)
            self.start_timer()

    @property
    def may_wait(self) -> bool:
        return not self._ready

    def watch(self, call: Call) -> Call:
        """Let `abort` reach the call, whichever backend comes to run it."""
        self._calls.add(weakref.ref(call, self._calls.discard))
        return call

    def abort(self) -> None:
        for reference in tuple(self._calls):
            if call := reference():
                call.cancel()
        self.backend.abort()

    def sleep(self, call: Call) -> None:
        self.watch(call)
        while not self._sleep_if_unused():
            if any(lease.thread is threading.current_thread() for lease in self._users()):
                raise EngineError(
                    "sleep() would wait for ever for a call or a stream of its own thread. Finish or close that first."
                )
            time.sleep(_POLL_SECONDS)
            self.check_open()
            call.raise_if_cancelled()

    def drop_adapter_if_asleep(self, name: str) -> bool:
        """Its file may be what keeps the model from waking."""
        if self._ready:
            return False
        with self._lock:
            if self._changing or self.kept is None or name not in self.kept.adapters:
                return False
            self.kept = self.kept.without_adapter(name)
            return True

    def check_open(self) -> None:
        if self._closed:
            raise closed_error("model")

    def close(self) -> None:
        self._closed = True
        self._timer_ends.set()
        if hasattr(self, "backend"):
            self.backend.stop()
            self.abort()
        with self._lock:
            was_asleep, self.kept = self.kept is not None, None
            self._stack.close()
        if was_asleep:
            return_free_memory()

    def start_timer(self) -> None:
        if self._idle_timeout and not (self._timer and self._timer.is_alive()) and self._ready and not self._closed:
            self._timer_ends.set()  # that of any thread which came here at the same moment
            self._timer_ends = ends = threading.Event()
            watch = functools.partial(self._watch_idleness, self._idle_timeout, ends)
            self._timer = timer = threading.Thread(
                target=_run_timer, args=(watch, ends), name="llama-idle", daemon=True
            )
            self._used = time.monotonic()
            with suppress(OutOfMemoryError):  # the call keeps its result, and the next one tries again
                _pool.start(timer)

    def _stream(self, chunks: Generator[Any, Any, Any], lease: _Lease, reference: Any) -> Generator[Any, Any, Any]:
        try:
            sent = None
            while True:
                lease.thread = threading.current_thread()
                try:
                    chunk = chunks.send(sent)
                except StopIteration as end:
                    return end.value
                sent = yield chunk
        finally:
            try:
                chunks.close()
            finally:
                self._used = time.monotonic()
                self._leases.discard(reference)

    def _users(self) -> list[_Lease]:
        """A forked child inherits the leases of threads that it does not have."""
        leases = (reference() for reference in tuple(self._leases))
        return [lease for lease in leases if lease and (lease.is_stream or lease.thread.is_alive())]

    def _watch_idleness(self, timeout: float, ends: threading.Event) -> None:
        left, has_warned = timeout, False
        while not ends.wait(min(left, threading.TIMEOUT_MAX)) and not self._closed:
            if (left := self._used + timeout - time.monotonic()) > 0:
                continue
            left = timeout
            try:
                if self._sleep_if_unused():
                    return
            except ClosedError:
                return
            except Exception as error:
                if not has_warned:
                    logger.error("The idle model cannot sleep: %a", error)
                has_warned = True

    def _sleep_if_unused(self) -> bool:
        self.check_open()
        if self._users():
            return False
        with self._lock:
            if not self._changing:
                self._change(self._sleep)
            return self.kept is not None

    def _change(self, change: Callable[[], None]) -> None:
        try:
            self._ready, self._changing = False, True
            change()
        finally:
            self._changing, self._ready = False, self.kept is None

    def _sleep(self) -> None:
        self.check_open()
        if self.kept is not None or self._users():
            return
        kept = self.backend.keep()
        self.check_open()
        self.kept, self._timer = kept, None
        self._timer_ends.set()
        self._free()

    def _wake(self) -> None:
        if (kept := self.kept) is None or self._closed:
            return
        try:
            self.backend.close()  # Ctrl-C may have cut `_free` short
            backend = self._reload()
            self._stack.callback(backend.close)
            if backend.model.fingerprint != kept.fingerprint:
                raise ModelLoadError(f"{backend.model.path} has changed since it was loaded. Load it as a new Llama.")
            self.backend = backend
            self.check_open()
            backend.restore(kept)
            if on_wake := self._on_wake():
                on_wake(kept.had_projector)
        except BaseException:
            self._free()
            raise
        self.kept, self._used = None, time.monotonic()
        del kept
        return_free_memory()

    def _free(self) -> None:
        try:
            self._stack.close()
        finally:
            self.backend.close()


def _run_timer(watch: Callable[[], None], ends: threading.Event) -> None:
    _timers[threading.current_thread()] = ends
    try:
        if not _is_exiting:
            watch()
    finally:
        del _timers[threading.current_thread()]


@atexit.register
def _end_timers() -> None:
    """The interpreter would stop one in the middle of a sleep, with locks that `Llama.__del__` then waits for."""
    global _is_exiting
    _is_exiting = True
    for timer, ends in _timers.copy().items():
        ends.set()
        timer.join()


def while_awake(llama: Any, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """`Residence.run`, for the model and for a `Llama` that drafts for it."""
    residence: Residence = llama._residence
    if (of_draft := getattr(getattr(llama, "draft_model", None), "_residence", None)) is not None:
        function = functools.partial(of_draft.run, function)
    return residence.run(function, *args, **kwargs)


def members_wake_it(*, but: set[str]) -> Callable[[_Class], _Class]:
    """Have the public methods and properties of `Llama` run `while_awake`."""

    def decorate(kind: _Class) -> _Class:
        for name, member in list(vars(kind).items()):
            if name.startswith("_") or name in but:
                continue
            if isinstance(member, property) and member.fget:
                setattr(kind, name, property(_waking(member.fget), member.fset and _waking(member.fset)))
            elif inspect.isfunction(member):
                setattr(kind, name, _waking(member))
        return kind

    return decorate


def _waking(method: Callable[..., Any]) -> Callable[..., Any]:
    takes_call = "_call" in (method.__kwdefaults__ or ())

    @functools.wraps(method)
    def waking(self: Any, *args: Any, **kwargs: Any) -> Any:
        if takes_call and self._residence.may_wait:  # `abort` is to reach a call that waits for the load
            kwargs["_call"] = self._residence.watch(kwargs.get("_call") or current_call() or Call(self._media_access))
        return while_awake(self, method, self, *args, **kwargs)

    # Where `call_method` looks for `_call`.
    waking.__kwdefaults__ = method.__kwdefaults__  # type: ignore[attr-defined]
    return waking
