"""The `llama-cpp` command."""

import argparse
import errno
import io
import os
import stat
import sys
import warnings
from collections.abc import Sequence

from .. import __version__, _startup
from .._errors import LlamaError
from . import _caption, _chat, _info
from ._terminal import Parser, report

__all__ = ["main"]

_OVERVIEW = """commands:
  chat      answer a prompt, or hold a conversation
  caption   caption every picture in a folder
  serve     run the OpenAI-compatible server
  info      describe this build, and a model

`llama-cpp COMMAND --help` lists a command's options."""


def _serve(argv: list[str]) -> int:
    from ..server.__main__ import _run

    try:
        _run(Parser("llama-cpp serve"), argv)
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            raise
        report(ending.code)
        return 1
    return 0


def _set_up_streams() -> None:
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        # For a file or a pipe Python takes the code page, which lacks most characters. PowerShell may send a BOM.
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
                stream.reconfigure(encoding="utf-8-sig" if stream is sys.stdin else "utf-8", errors=stream.errors)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


def _is_broken_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and (error.errno, error.filename) == (errno.EINVAL, None):
        # All that the C runtime says of a write to a pipe that nobody reads.
        return error.winerror is None and stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


# Not subparsers: before Python 3.12 those cannot take an optional PROMPT after an option.
_COMMANDS = {"chat": _chat.run, "caption": _caption.run, "serve": _serve, "info": _info.run}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser("llama-cpp", epilog=_OVERVIEW, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help=", ".join(_COMMANDS))
    command = _COMMANDS[parser.parse_args(words[:1]).command]
    _set_up_streams()
    if "--verbose" not in words and not sys.warnoptions:
        warnings.filterwarnings("ignore", module=r"PIL\.")  # They name no picture, and the pixels are used anyway.
    try:
        if command is not _serve:  # which has more to import
            _startup.finish()
        return command(words[1:])
    except KeyboardInterrupt:
        # Python then ends by the signal. After an exit status, a shell would go on with its loop.
        sys.excepthook = lambda *_: None
        raise
    except Exception as error:
        if _is_broken_pipe(error):
            # The reader has left, as `head` does. Python's last flush must not complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        if "--verbose" in words:
            raise
        explains_itself = isinstance(error, (LlamaError, OSError, ImportError))
        report(error if explains_itself else f"{type(error).__name__}: {error}")
        return 1
