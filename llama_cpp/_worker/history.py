"""Sequence 0 of a model in a worker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

from .._call import Call
from .._native.context import Floats, Ids
from .service import TheCall
from .supervisor import Supervisor

_Array = TypeVar("_Array", Floats, Ids)


class RemoteHistory:
    """`History`. Its arrays are copies, and read-only so that a write does not go unheeded."""

    def __init__(self, supervisor: Supervisor, n_ctx: int, n_batch: int) -> None:
        self._supervisor, self._n_ctx, self._n_batch = supervisor, n_ctx, n_batch

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._change, name)

    def length(self) -> int:
        return int(self._read("length"))

    def ids(self) -> Ids:
        return _read_only(cast(Ids, self._read("ids")))

    def scores(self) -> Floats:
        rows = self._read("written_scores")
        whole = np.zeros((self._n_ctx if self.keeps_all_logits() else self._n_batch, rows.shape[1]), np.single)
        whole[: len(rows)] = rows
        return _read_only(whole)

    def keeps_all_logits(self) -> bool:
        return self._supervisor.settings.logits_all

    def keep_all_logits(self, wanted: bool) -> None:
        self._change("keep_all_logits", wanted)
        self._supervisor.change(logits_all=wanted)

    def shared_with(self, ids: Sequence[int]) -> int:
        return int(self._supervisor.ask("forward", "history.shared_with", ids))

    def reset(self) -> None:
        self._supervisor.check_callable()
        self._supervisor.ask("forward", "history.reset")
        self._supervisor.unreported = None

    def tidy_up(self) -> None:
        """Only the raw API could tell."""

    def adopt_logits(self) -> None:
        """Only the raw API could have made any."""

    def _read(self, name: str) -> Any:
        self._supervisor.check_history()
        return self._supervisor.ask("forward", f"history.{name}")

    def _change(self, name: str, *arguments: object) -> Any:
        self._supervisor.check_callable()
        self._supervisor.check_history()
        call = next((each for each in arguments if isinstance(each, Call)), None)
        sent = [TheCall if isinstance(each, Call) else each for each in arguments]
        result = self._supervisor.ask("forward", f"history.{name}", *sent, call=call)
        if name == "extend":
            self._supervisor.n_deaths = 0
        return result


def _read_only(array: _Array) -> _Array:
    array.flags.writeable = False
    return array
