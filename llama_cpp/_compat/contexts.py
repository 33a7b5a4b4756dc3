"""`Llama._ctx`. Programs put another context there, or another pointer into it, and the engine has to follow.

Clean-up code asks for it and for `_model` only to close them, which must not load a sleeping model.
"""

import weakref
from typing import Any

from .._engine.adapters import Adapters
from .._errors import InvalidArgumentError, no_pointer
from .._internals import LlamaContext, LlamaModel
from .._native.context import Context
from .._native.handle import closed_error


class CurrentContext:
    def __get__(self, llama: Any, owner: type | None = None) -> LlamaContext:
        if llama is None:
            return self  # type: ignore[return-value]
        if llama._options["isolated"]:
            raise no_pointer()
        found: LlamaContext
        if llama.is_sleeping and vars(llama).get("_ctx", self) is not None:
            found = vars(llama).setdefault("_next_ctx", _NextContext(llama))
        else:
            found = vars(llama)["_ctx"] if "_ctx" in vars(llama) else _own(llama)
        return found

    def __set__(self, llama: Any, adapter: Any) -> None:
        # Clean-up code assigns None, and a program may put a wrapper of its own around ours.
        if isinstance(adapter, LlamaContext):
            _own(llama)  # a `_NextContext` must not come to stand for the new one
            user, engine = _User(llama), llama._backend.engine
            if adapter._native is not engine.context:
                adapter._handle.check_open()
                if adapter._native.model is not engine.model:
                    raise InvalidArgumentError("That context belongs to another model. Make it with model=llm._model.")
                user.check_may_leave(engine.context)
                user.move(engine.context, adapter._native)
            adapter._user = user
        vars(llama)["_ctx"] = adapter

    def __delete__(self, llama: Any) -> None:
        vars(llama).pop("_ctx", None)


def _own(llama: Any) -> LlamaContext:
    """`_ctx` of the model, which this wakes."""
    context = llama._backend.engine.context
    adapter = vars(llama).get("_next_ctx") or LlamaContext.__new__(LlamaContext)
    adapter._adopt(context, llama._vocabulary, llama._vocabulary.verbose)
    adapter._user = _User(llama)
    vars(llama).pop("_next_ctx", None)
    found: LlamaContext = vars(llama).setdefault("_ctx", adapter)
    return found


class _NextContext(LlamaContext):
    """The context that a sleeping model will have. Its first use wakes that."""

    def __init__(self, llama: Any) -> None:
        self._llama = weakref.ref(llama)

    def __getattr__(self, name: str) -> Any:
        if name in ("_native", "_handle", "model", "params", "verbose"):
            if (llama := self._llama()) is None:
                raise closed_error("context")
            _own(llama)
        return object.__getattribute__(self, name)

    def close(self) -> None:
        if "_native" in vars(self) or ((llama := self._llama()) and not llama.is_sleeping):
            super().close()


class NextModel(LlamaModel):
    """`_model` of a sleeping `Llama`. Its first use wakes that."""

    def __init__(self, llama: Any) -> None:
        self._llama = llama

    def __getattr__(self, name: str) -> Any:
        if name in ("_native", "_handle", "path_model", "params", "verbose"):
            self._adopt(self._llama._backend.model, False)
        return object.__getattribute__(self, name)

    def close(self) -> None:
        if "_native" not in vars(self) and self._llama.is_sleeping:
            self._llama._residence.close()
        else:
            super().close()


class _User:
    """The `Llama` that a `LlamaContext` was given to. It may since have got another, or be gone."""

    def __init__(self, llama: Any) -> None:
        self._llama = weakref.ref(llama)

    def check_may_leave(self, context: Context) -> None:
        if (llama := self._llama()) is None or (engine := llama._backend.engine).context is not context:
            return
        if not context.handle.closed:
            engine.check_callable()
        if engine.n_parallel > 1 or engine.runner.memory.heads:
            raise InvalidArgumentError(
                "With n_parallel above 1, or with prediction heads, a Llama cannot switch to another context. "
                "Use a second Llama."
            )

    def move(self, old: Context, new: Context) -> None:
        if (llama := self._llama()) is None or (engine := llama._backend.engine).context is not old:
            return
        if new is old:
            engine.runner.doubt_adapters()
            return
        engine.context = new  # first, since an engine whose context is closed runs nothing
        try:
            engine.exclusively(engine.runner.switch_to, new)
            if engine.adapters.has_unloaded:
                # It may still be set to that one, and would take a new adapter at the same address for it.
                engine.exclusively(engine.runner.use_adapters, Adapters())
        finally:
            engine.context = current = engine.runner.context
            llama._backend.capacity, llama._n_ctx = engine.runner.capacity, current.n_ctx
            llama.context_params = current.params
            if current.n_batch != old.n_batch:
                llama.n_batch = current.n_batch
                vars(llama).pop("_batch", None)
