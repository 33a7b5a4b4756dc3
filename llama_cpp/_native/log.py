"""Native log lines, passed to the "llama-cpp-python" logger at their true levels."""

import atexit
import ctypes
import logging
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any

from .._errors import InvalidArgumentError

logger = logging.getLogger("llama-cpp-python")

LEVELS = {0: logging.INFO, 1: logging.DEBUG, 2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR, 5: logging.DEBUG}
_THRESHOLDS = (logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.INFO, logging.DEBUG)
_VERBOSITY_NAMES = (
    "output none",
    "error err silent",
    "warn warning quiet",
    "info default normal",
    "trace trc",
    "debug verbose",
)
# Lines quote model files and prompts, which must not be able to drive a terminal.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}

_verbosity = 2
_filters: tuple[str, ...] = ()
# Its own level lets a line pass to the parent's handlers under `verbose=False`.
_losses = logger.getChild("lost")
_losses.setLevel(logging.WARNING)
_shown: set[tuple[str, str]] = set()


class _StderrUnlessConfigured(logging.Handler):
    """Like `logging.lastResort`, but for every level, so that `verbose=True` shows without any set-up."""

    def emit(self, record: logging.LogRecord) -> None:
        configured = len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers)
        if not configured and sys.stderr:
            try:
                print(self.format(record), file=sys.stderr)
            except (OSError, ValueError):
                self.handleError(record)


logger.addHandler(_StderrUnlessConfigured())


def warn_of_loss(message: str, *args: object, about: object = None) -> None:
    """Warn that something which the program gave us goes unused.

    Where only errors are logged this shows too, but once for each `about`, which is by default `args`.
    """
    key = message, repr(args if about is None else about)
    if logger.isEnabledFor(logging.WARNING):
        logger.warning(message, *args, stacklevel=2)
    elif logger.isEnabledFor(logging.ERROR) and key not in _shown:
        _shown.add(key)
        _losses.warning(message, *args, stacklevel=2)


def _on_line(level: int, text: bytes, _user_data: object) -> None:
    if logger.isEnabledFor(LEVELS.get(level, logging.INFO)):
        message = text.decode(errors="replace").rstrip("\n")
        if not any(unwanted in message for unwanted in _filters):
            # The mark keeps a line of a quoted prompt from passing for an entry of its own.
            for number, line in enumerate(message.translate(_ESCAPES).lstrip("\n").splitlines()):
                logger.log(LEVELS.get(level, logging.INFO), "  | %s" if number else "%s", line)


native_callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(_on_line)
# What signal handlers raised while the main thread was logging for the shim. The shim's call raises it when it returns.
interruptions: list[BaseException] = []


def _main_thread_lines() -> Generator[None, bytes, None]:
    """ctypes drops what a callback raises, and a signal handler runs before a function reaches its `try`.

    A generator resumes inside its own.
    """
    while True:
        try:
            while True:
                line = yield
                _on_line(int(line[:1]), line[1:], None)
        except GeneratorExit:
            return
        except BaseException as error:
            interruptions.append(error)


next(_lines := _main_thread_lines())
main_thread_callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_lines.send)


def attach(route: Callable[[Any], object]) -> None:
    route(native_callback)
    atexit.register(route, None)


def set_verbosity(verbosity: bool | int | str) -> None:
    """Set the log level of the whole process, until the next `Llama` is made.

    Args:
        verbosity: 0 to 5, or "none", "error", "warn", "info", "trace" or "debug". True is 5, and False is 1.
    """
    global _verbosity
    if isinstance(verbosity, str):
        verbosity = _parse_verbosity(verbosity)
    elif isinstance(verbosity, bool):
        verbosity = 5 if verbosity else 1
    elif not isinstance(verbosity, int):
        raise InvalidArgumentError(f"verbosity must be 0 to 5 or a level's name, not {verbosity!r}.")
    _verbosity = min(max(verbosity, 0), 5)
    logger.setLevel(_THRESHOLDS[_verbosity])


def get_verbosity() -> int:
    """The log level of the process, from 0 (nothing) to 5 (debug)."""
    return _verbosity


def set_filters(substrings: Iterable[str]) -> None:
    global _filters
    _filters = tuple(map(str, substrings))


def get_filters() -> tuple[str, ...]:
    return _filters


def printable(text: str) -> str:
    return text.translate(_ESCAPES)


def relay(name: str, level: int, message: str) -> None:
    """A record of another process."""
    (_losses if name == _losses.name else logger).log(level, "%s", message)


def _parse_verbosity(text: str) -> int:
    name = text.strip().lower()
    if name.isdecimal():
        return int(name)
    for level, names in enumerate(_VERBOSITY_NAMES):
        if name in names.split():
            return level
    raise InvalidArgumentError(f"Unknown verbosity {text!r}. Use 0 to 5 or one of: {' '.join(_VERBOSITY_NAMES)}.")
