"""`llama-cpp caption`: a line of JSON, or a text file, for each picture in a folder."""

import contextlib
import json
import os
import sys
import threading
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from .._call import Call
from .._errors import ContextLengthError, InvalidArgumentError, MediaError
from .._pool import map_in_order
from ..llama import Llama
from . import _model, _sidecars
from ._terminal import Parser, report

_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif"),
    *(".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
)
_RECORD_START = b'{"file": '


def run(argv: list[str]) -> int:
    parser = Parser("llama-cpp caption", description="Caption each picture in and below FOLDER.")
    _model.add_model_options(parser)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path)
    add_target = parser.add_mutually_exclusive_group().add_argument
    add_target("-o", "--output", metavar="FILE", help="append lines of JSON here, and skip the pictures that it has")
    add_target("--sidecar", action="store_true", help="write NAME.txt beside each picture that has none")
    add("--overwrite", action="store_true", help="with --sidecar: replace the captions that exist")
    add("--prefix", metavar="TEXT", type=_text, default="", help="put before each caption, such as a trigger word")
    add("--suffix", metavar="TEXT", type=_text, default="", help="put after each caption")
    add("--prompt", metavar="TEXT", default="Describe this picture in one sentence.", help="(%(default)s)")
    add("--n-parallel", metavar="N", type=_model.positive, default=4, help="pictures in one batch (%(default)s)")
    _model.add_generation_options(parser, max_tokens=128, temperature=0)
    arguments = parser.parse_args(argv)
    if arguments.overwrite and not arguments.sidecar:
        parser.error("--overwrite goes with --sidecar")

    names = sorted(_pictures_below(arguments.folder))
    if not names:
        raise InvalidArgumentError(f"{arguments.folder} has no file that ends in {' '.join(_SUFFIXES)}")
    output = None if arguments.output in (None, "-") else Path(arguments.output)
    if arguments.sidecar:
        waiting = _sidecars.wanted(arguments.folder, names, arguments.overwrite)
    else:
        done = _resume(output) if output else set()
        waiting = [name for name in names if name not in done]
    if not waiting:
        return 0
    files = _model.find(arguments)
    _model.require_sight(files)
    with (
        output.open("a", encoding="ascii") if output else contextlib.nullcontext(sys.stdout) as out,
        _model.load(files, arguments, n_parallel=arguments.n_parallel) as llm,
    ):
        beside = partial(_sidecars.write, arguments.folder, arguments.overwrite)
        write = beside if arguments.sidecar else partial(_write_record, out)
        n_failed = _caption(llm, waiting, len(names), arguments, write)
    if n_failed:
        report(f"{n_failed} of {len(names)} pictures got no caption.")
    return 1 if n_failed else 0


def _text(given: str) -> str:
    try:
        given.encode()
    except UnicodeEncodeError:
        raise ArgumentTypeError(f"{given!a} is not UTF-8") from None
    return given


def _pictures_below(folder: Path) -> Iterator[str]:
    """Relative paths, without hidden files and folders."""
    os.scandir(folder).close()  # `walk` would not raise for the folder itself
    for parent, folders, files in os.walk(folder, onerror=report):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in files:
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name).relative_to(folder).as_posix()


def _resume(output: Path) -> set[str]:
    """The pictures that an earlier run captioned. A last line that it left unfinished is removed."""
    done: set[str] = set()
    if not output.is_file():
        return done
    with output.open("r+b") as file:
        for number, line in enumerate(file, 1):
            try:
                done.add(json.loads(line)["file"])
                if not line.endswith(b"\n"):
                    file.write(b"\n")
            except (ValueError, LookupError, TypeError):
                if not line.endswith(b"\n") and _RECORD_START.startswith(line[: len(_RECORD_START)]):
                    file.truncate(file.tell() - len(line))
                elif line.strip():
                    raise InvalidArgumentError(f"Line {number} of {output} is no caption. Name another file.") from None
    return done


def _write_record(out: TextIO, name: str, caption: str) -> None:
    # ASCII escapes keep control characters and names that are not UTF-8 out of the file, and read back exactly.
    out.write(json.dumps({"file": name, "caption": caption}) + "\n")
    out.flush()


def _framed(prefix: str, caption: str, suffix: str) -> str:
    """A space parts them, unless they bring their own. A suffix's punctuation replaces the last full stop."""
    if prefix[-1:].strip():
        prefix += " "
    if suffix.startswith(tuple(",.;:!?")):
        caption = caption.removesuffix(".")
    elif suffix[:1].strip():
        suffix = " " + suffix
    return (prefix + caption + suffix).strip()


def _caption(llm: Llama, names: list[str], total: int, arguments: Namespace, write: Callable[[str, str], None]) -> int:
    """Write each caption as soon as it is whole, and return how many pictures failed."""
    from tqdm import tqdm

    writing = threading.Lock()

    def caption(name: str, call: Call) -> bool:
        message = _model.user_message(arguments.prompt, [str(arguments.folder / name)])
        try:
            reply = _model.ask(llm, [message], arguments, stream=False, call=call)
            call.raise_if_cancelled()  # an aborted reply is only the start of a caption
            text = (reply["choices"][0]["message"]["content"] or "").strip()
            if arguments.sidecar and not text:
                raise _sidecars.NotWritten("The model said nothing. Try another --prompt.")
            with writing, tqdm.external_write_mode():
                write(name, _framed(arguments.prefix, text, arguments.suffix))
                # Nobody reads these files before training on them, and the next run skips them.
                if arguments.sidecar and reply["choices"][0]["finish_reason"] == "length":
                    report(f"{name}: The caption is cut off. Raise --max-tokens or --n-ctx, and pass --overwrite.")
        except (MediaError, ContextLengthError, _sidecars.NotWritten) as error:
            with writing, tqdm.external_write_mode():
                report(f"{name}: {error}")
            return False
        return True

    with tqdm(total=total, initial=total - len(names), unit="picture", disable=None) as bar:
        return map_in_order(caption, names, llm._backend.watch(Call()), llm.n_parallel, on_result=bar.update).count(
            False
        )
