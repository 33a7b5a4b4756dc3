"""Runs what a program has put in place of our code. That takes no `Call`, so the call travels beside it."""

import inspect
import weakref
from collections.abc import Callable, Generator
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

from .._call import Call, MediaAccess
from .._core.backend import Backend, Generation
from .._engine.prompt import Prompt
from .._engine.request import Report

_PACKAGE = __name__.partition(".")[0]


@dataclass
class Detour:
    call: Call
    # For a replaced `generate`: the completion that it serves, and that one's report once ours has taken it up.
    backend: Backend | None = None
    generation: Generation | None = None
    report: Report | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = current.get()
        try:
            self.call.has_hooks = True
            if self.call.access:
                _restricted.add(self.call)
            current.set(self)
            return function(*args, **kwargs)
        finally:
            current.set(outer)

    def run_lazily_too(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """If the result is a generator, each of its steps is part of the detour."""
        result = self.run(function, *args, **kwargs)
        return self._steps(result) if inspect.isgenerator(result) else result

    def _steps(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, None]:
        sent = None
        with closing(generator):
            while True:
                try:
                    item = self.run(generator.send, sent)
                except StopIteration:
                    return
                sent = yield item


@dataclass
class Handover:
    """What a chat keeps from a replaced `create_completion`, which takes and gives only what is public."""

    prompt: Prompt
    visible_tokens: frozenset[int]
    tokens: list[int] = field(default_factory=list)  # of the text that the chat has yet to see


# By the identity of the prompt's list of ids, which holds on whatever thread the replacement passes it on.
handovers: "weakref.WeakValueDictionary[int, Handover]" = weakref.WeakValueDictionary()
current: ContextVar[Detour | None] = ContextVar("detour", default=None)
_restricted: "weakref.WeakSet[Call]" = weakref.WeakSet()


def current_call() -> Call | None:
    return detour.call if (detour := current.get()) else None


def call_of_loader() -> Call:
    """For a handler's static loader. A hook may call it on a thread of its own, which no context variable reaches.

    So while a served request is on a detour, an unknown caller is held to the strictest policy.
    """
    return current_call() or Call(MediaAccess() if _restricted else None)


def is_replaced(owner: object, name: str) -> bool:
    """By a subclass, on the instance, or by a patch of our class. Wrappers copy a function's names, not its globals."""
    member = getattr(owner, name, is_replaced)
    if type(member) is MethodType and (member.__self__ is owner or member.__self__ is type(owner)):
        member = member.__func__
    return type(member) is not FunctionType or member.__globals__.get("__name__", "").partition(".")[0] != _PACKAGE


def call_method(llama: object, name: str, call: Call | None, /, *args: Any, **kwargs: Any) -> Any:
    """A public method of a `Llama` as part of `call`, whether it is ours or a program's."""
    method = getattr(llama, name)
    if call and is_replaced(llama, name):
        return Detour(call).run_lazily_too(method, *args, **kwargs)
    if call and "_call" in (method.__kwdefaults__ or ()):
        kwargs["_call"] = call
    return method(*args, **kwargs)
