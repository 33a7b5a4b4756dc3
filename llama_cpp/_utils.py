"""`suppress_stdout_stderr`, for programs that wrap it around a load. This package itself never uses it."""

import contextlib
import os
import sys

from typing_extensions import Self


class suppress_stdout_stderr:
    """With `disable=False`, drops what any thread or native library of the process prints inside the block."""

    os, sys = os, sys  # Part of llama-cpp-python's surface.

    def __init__(self, disable: bool = True) -> None:
        """Choose whether the block is silenced.

        Args:
            disable: True, the default, leaves the output alone.
        """
        self.disable = disable
        self._blocks: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as undo:
            if not self.disable:
                _silence(undo)
            self._blocks.append(undo.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().close()


def _silence(undo: contextlib.ExitStack) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    nowhere = undo.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))  # noqa: SIM115
    for descriptor in (1, 2):
        try:
            original = os.dup(descriptor)
        except OSError:
            continue  # A windowed program has no such descriptor.
        undo.callback(os.close, original)
        undo.callback(os.dup2, original, descriptor)
        os.dup2(nowhere.fileno(), descriptor)
    undo.enter_context(contextlib.redirect_stdout(nowhere))
    undo.enter_context(contextlib.redirect_stderr(nowhere))
