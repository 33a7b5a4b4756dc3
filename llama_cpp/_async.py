"""`Llama` for asyncio."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from ._api.threads import in_thread
from ._engine.scope import Scope
from .llama import Llama

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["AsyncLlama"]

_CALLS_WAITING_IN_THREADS = 4


class AsyncLlama:
    """Takes the arguments of `Llama` and has its methods, each awaited. A stream is awaited, then read by `async for`.

    Cancelling a task stops its native work. The constructor blocks while it loads; `await AsyncLlama.load()` does not.
    """

    llama: Llama

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._adopt(Llama(*args, **kwargs))

    @classmethod
    async def load(cls, *args: Any, **kwargs: Any) -> Self:
        return cls.__new__(cls)._adopt(await in_thread(functools.partial(Llama, *args, **kwargs)))

    @classmethod
    async def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self:
        return cls.__new__(cls)._adopt(await in_thread(functools.partial(Llama.from_pretrained, *args, **kwargs)))

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return await self._run(self.llama, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "llama" or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        member = getattr(self.llama, name)
        return self._awaited(member) if callable(getattr(Llama, name, None)) else member

    def __setattr__(self, name: str, value: object) -> None:
        """Settings such as `chat_handler` belong to the model."""
        on_model = "llama" in vars(self) and not name.startswith("_") and hasattr(self.llama, name)
        object.__setattr__(self.llama if on_model else self, name, value)

    def abort(self) -> _Done:
        """End every call in progress. It takes effect at once, awaited or not, and from any thread."""
        self.llama.abort()
        return _Done()

    async def close(self) -> None:
        await in_thread(self.llama.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _adopt(self, llama: Llama) -> Self:
        self.llama = llama
        self._gate: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        return self

    def _awaited(self, method: Callable[..., Any]) -> Callable[..., Coroutine[Any, Any, Any]]:
        @functools.wraps(method)
        async def call(*args: Any, **kwargs: Any) -> Any:
            return await self._run(method, *args, **kwargs)

        return call

    async def _run(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """However many tasks call at once, only a few more than `n_parallel` of them take a thread."""
        loop = asyncio.get_running_loop()
        if self._gate is None or self._gate[0] is not loop:
            self._gate = loop, asyncio.Semaphore(self.llama.n_parallel + _CALLS_WAITING_IN_THREADS)
        scope = self.llama._engine.watch(Scope())
        async with self._gate[1]:
            return await in_thread(functools.partial(method, *args, **kwargs), scope)


class _Done:
    def __await__(self) -> Any:
        return iter(())
