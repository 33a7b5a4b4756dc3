"""`Llama._ctx`. Programs put another context there, or another pointer into it, and the engine has to follow."""

import weakref
from typing import Any

from .._engine.adapters import Adapters
from .._errors import InvalidArgumentError
from .._internals import LlamaContext
from .._native.context import Context


class CurrentContext:
    def __get__(self, llama: Any, owner: type | None = None) -> LlamaContext:
        if llama is None:
            return self  # type: ignore[return-value]
        llama._residence.awake()
        if "_ctx" not in vars(llama):
            adapter = LlamaContext._wrap(llama._backend.engine.context, llama._model)
            adapter._user = _User(llama)
            vars(llama).setdefault("_ctx", adapter)
        found: LlamaContext = vars(llama)["_ctx"]
        return found

    def __set__(self, llama: Any, adapter: Any) -> None:
        # Clean-up code assigns None, and a program may put a wrapper of its own around ours.
        if isinstance(adapter, LlamaContext):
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
