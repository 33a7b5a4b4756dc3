"""What travels with one call of the user, from the public method down to the engine and the media readers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ._errors import CancelledError


@dataclass(frozen=True)
class MediaAccess:
    """Files only under `root`; http(s) only to public addresses and to `hosts` (names, addresses, networks or "*")."""

    root: Path | None = None
    hosts: tuple[str, ...] = ()


class Call:
    """A cancel scope, and what media may be read. With `access` None, as in a program's own calls, anything may."""

    def __init__(self, access: MediaAccess | None = None) -> None:
        self.access = access
        self.cancelled = False
        self.has_hooks = False  # it has run code with which a program replaced ours
        # Is told how many of a prompt's cells are evaluated, on the thread that waits for them.
        self.on_progress: Callable[[int, int], object] | None = None
        self.thread: int | None = None  # in a worker process: stands for the thread that made the call
        self.on_cancel: set[Callable[[], None]] = set()

    def cancel(self) -> None:
        """Stop the call's native work. Any thread may call this; it does not wait."""
        self.cancelled = True
        for callback in tuple(self.on_cancel):
            callback()

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise CancelledError("The request was cancelled.")
