"""Which projector a handler has for which model, and when each is freed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from ..._errors import ModelLoadError
from ..._locks import fork_safe_lock
from ..._native.model import Model
from ..._native.projector import Projector


@dataclass(eq=False)
class _Slot:
    address: int | None = None  # what `handler.mtmd_ctx` reads
    projector: Projector | None = None
    ours: bool = False
    made_early: bool = False  # by a subclass, before the model's first call


class Projectors:
    """One slot for each live model that the handler serves.

    Subclasses know one pointer, `mtmd_ctx`. It shows the slot of the model whose turn it is: the one being prepared
    for a call, or being closed. So code written for one model finds the right pointer among several.

    The models' stacks refer to this object. It refers to no `Llama` and to no handler, and so keeps neither alive.
    """

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self._slots: dict[Model, _Slot] = {}
        # Takes a pointer that a subclass makes before any call, for the first model to come.
        self._spare = self._shown = _Slot()

    @property
    def address(self) -> int | None:
        slot = self._shown
        return None if slot.ours and (slot.projector is None or slot.projector.closed) else slot.address

    @property
    def is_remote(self) -> bool:
        projector = self._shown.projector
        return projector is not None and projector.is_remote and not projector.closed

    def assign(self, address: int | None) -> None:
        with self.lock:
            slot = self._shown
            if address == slot.address:
                return
            if address is not None and slot not in self._slots.values():
                slot = self._shown = self._spare
            # Whoever overwrites the pointer has, by custom, freed it. A leak is better than freeing it twice.
            if slot.projector is not None:
                (slot.projector.close if slot.projector.is_remote else slot.projector.disown)()
            slot.address, slot.projector, slot.ours = address, None, False

    def begin_turn(self, model: Model, model_stack: ExitStack, handler_stack: ExitStack) -> None:
        """Show this model's slot for as long as the caller holds `lock`.

        Not a context manager, which Ctrl-C could leave suspended with the lock held.
        """
        if model not in self._slots:
            model.handle.check_open()
            model_stack.callback(self._release, model, handler_stack)
            self._spare.made_early = self._spare.address is not None
            self._slots[model], self._spare = self._spare, _Slot()
        self._shown = self._slots[model]

    def load(self, load: Callable[[], Projector], handler_stack: ExitStack) -> None:
        """During a turn: fill the slot with a projector of our own, unless it has a pointer."""
        if self.address is None:
            slot = self._shown
            slot.projector, slot.ours = load(), True
            slot.address = slot.projector.address
            handler_stack.callback(self._retire, slot)

    def borrow(self, model: Model, model_stack: ExitStack, handler_stack: ExitStack) -> Projector:
        """During a turn: the slot's projector, wrapped around a subclass's pointer if need be."""
        slot = self._shown
        if slot.address is None:
            raise ModelLoadError("_init_mtmd_context left mtmd_ctx as None: the projector did not load.")
        if slot.projector is None:
            slot.projector = Projector.borrow(model, slot.address)
            # The subclass may free it from either stack. These come later, so they run first.
            model_stack.callback(self._retire, slot)
            handler_stack.callback(self._retire, slot)
        return slot.projector

    def current(self) -> Projector:
        if (projector := self._shown.projector) is None:
            raise ModelLoadError("mtmd context not initialized: call _init_mtmd_context(llama) first.")
        return projector

    def let_go(self) -> None:
        """The handler is gone. Each projector is freed once no running request needs it."""
        for slot in tuple(self._slots.values()):
            if slot.ours:
                slot.projector = None

    def _retire(self, slot: _Slot) -> None:
        with self.lock:
            self._shown = slot
            projector, slot.projector = slot.projector, None
            if slot.ours:
                slot.address, slot.ours = None, False
            if projector is not None:
                projector.close()

    def _release(self, model: Model, handler_stack: ExitStack) -> None:
        with self.lock:
            if model not in self._slots:
                return  # its first turn was interrupted
            slot = self._shown = self._slots.pop(model)
            try:
                if not self._slots:
                    handler_stack.close()
            finally:
                self._retire(slot)
                # A subclass's callback for an early pointer lies below this one, and has yet to read it.
                if not (slot.made_early and slot.address):
                    self._shown = next(reversed(self._slots.values()), self._spare)
