"""Stand-ins for a worker's projector, and for the media that it has prepared."""

import itertools
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from .. import mtmd_cpp as mtmd
from .._call import Call
from .._engine.prompt import Prompt
from .._errors import LlamaError, no_pointer
from .._native.handle import Handle
from .._native.model import Model
from .._native.projector import Bitmap, Projector, Text
from .process import Worker
from .service import ProjectorOrder
from .supervisor import Supervisor
from .wire import LineClosed

_Result = TypeVar("_Result")
_keys = itertools.count(1)


class _ProjectorKey(Handle):
    """Owns a projector in the worker. Its key must never reach native code here."""

    __slots__ = ()

    @property
    def pointer(self) -> int:
        raise no_pointer()


class _SentPicture(NamedTuple):
    worker: Worker
    handle: Handle  # its pointer is the picture's key there


class RemoteProjector(Projector):
    is_remote = True

    def __init__(self, model: Model, supervisor: Supervisor, path: str, settings: Mapping[str, Any]) -> None:
        self.model, self._supervisor = model, supervisor
        self._order = order = ProjectorOrder(next(_keys), path, settings)
        self._sent: weakref.WeakKeyDictionary[Bitmap, _SentPicture] = weakref.WeakKeyDictionary()
        with model.handle.lock:
            self.handle = _ProjectorKey("projector", order.key, partial(_free, supervisor), model.handle)
        try:
            self.sees, self.hears, self.sample_rate = supervisor.ask("describe_projector", order)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> int:
        self.handle.check_open()
        return self._order.key

    def perform(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        self.handle.check_open()
        return cast(_Result, self._supervisor.ask("on_projector", self._order, function, *arguments))

    def shrink(self, bitmap: Bitmap, may_scale: Callable[[int], bool]) -> None:
        """The pixels go to the worker now, and are scaled there."""
        if mtmd.mtmd_bitmap_is_audio(bitmap.handle.pointer):
            return
        supervisor, key = self._supervisor, next(_keys)
        worker = supervisor.running_worker()
        with closing(bitmap.blank()) as blank:
            handle = Handle("bitmap", key, partial(_free, supervisor), blank.handle)
            supervisor.ask("hold_picture", self._order, key, bitmap, worker=worker, callbacks={"may_scale": may_scale})
            self._sent[bitmap] = _SentPicture(worker, handle)
            bitmap.handle, blank.handle = blank.handle, bitmap.handle

    def prompt_of(self, parts: Sequence[Text | Bitmap]) -> Prompt:
        self.handle.check_open()
        worker, outline = self._supervisor.running_worker(), list[Text | Bitmap | int]()
        for part in parts:
            sent = self._sent.get(part) if isinstance(part, Bitmap) else None
            if sent and sent.worker is not worker:
                raise self._supervisor.mourn(sent.worker)
            outline.append(sent.handle.pointer if sent else part)
        holding = self._supervisor.stream(worker, "hold_prompt", (self._order, outline), Call(), {})
        key, ids, spans = next(holding)
        return Prompt(ids, None, dict.fromkeys(spans), HeldMedia(worker, key, holding, self))  # type: ignore[arg-type]


class HeldMedia:
    """A prompt's media, which lies in the worker for as long as this is open."""

    def __init__(self, worker: Worker, key: int, holding: Generator[Any, Any, Any], projector: Projector) -> None:
        self.worker, self.key, self._holding = worker, key, holding
        self._projector = projector  # which must outlast it, even if its handler does not

    def close(self) -> None:
        self._holding.close()


def _free(supervisor: Supervisor, key: int) -> None:
    """No worker is started for this."""
    if not supervisor.is_stopped and (worker := supervisor.worker).is_alive:
        with suppress(LlamaError, LineClosed), closing(worker.open("free", (key,), Call(), {})) as exchange:
            exchange.receive()
