"""`llama-cpp caption`: a line of JSON for each picture in a folder."""

import contextlib
import json
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from .._call import Call
from .._errors import ContextLengthError, InvalidArgumentError, MediaError
from .._pool import map_in_order
from ..llama import Llama
from . import _model
from ._terminal import Parser, report

_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif"),
    *(".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
)
_RECORD_START = b'{"file": '


def run(argv: list[str]) -> int:
    parser = Parser("llama-cpp caption", description="Write a line of JSON for each picture in and below FOLDER.")
    _model.add_model_options(parser)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path)
    add("-o", "--output", metavar="FILE", default="-", help="append here, and skip the pictures that it has")
    add("--prompt", metavar="TEXT", default="Describe this picture in one sentence.", help="(%(default)s)")
    add("--n-parallel", metavar="N", type=_model.positive, default=4, help="pictures in one batch (%(default)s)")
    _model.add_generation_options(parser, max_tokens=128, temperature=0)
    arguments = parser.parse_args(argv)

    names = sorted(_pictures_below(arguments.folder))
    if not names:
        raise InvalidArgumentError(f"{arguments.folder} has no file that ends in {' '.join(_SUFFIXES)}")
    output = None if arguments.output == "-" else Path(arguments.output)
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
        n_failed = _caption(llm, waiting, len(names), arguments, out)
    if n_failed:
        report(f"{n_failed} of {len(names)} pictures got no caption.")
    return 1 if n_failed else 0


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


def _caption(llm: Llama, names: list[str], total: int, arguments: Namespace, out: TextIO) -> int:
    """Write each caption as soon as it is whole, and return how many pictures failed."""
    from tqdm import tqdm

    writing = threading.Lock()

    def caption(name: str, call: Call) -> bool:
        message = _model.user_message(arguments.prompt, [str(arguments.folder / name)])
        try:
            reply = _model.ask(llm, [message], arguments, stream=False, call=call)
        except (MediaError, ContextLengthError) as error:
            with writing, tqdm.external_write_mode():
                report(f"{name}: {error}")
            return False
        call.raise_if_cancelled()  # an aborted reply is only the start of a caption
        # ASCII escapes keep control characters and names that are not UTF-8 out of the file, and read back exactly.
        record = json.dumps({"file": name, "caption": (reply["choices"][0]["message"]["content"] or "").strip()})
        with writing, tqdm.external_write_mode(out):
            out.write(record + "\n")
            out.flush()
        return True

    with tqdm(total=total, initial=total - len(names), unit="picture", disable=None) as bar:
        return map_in_order(caption, names, llm._engine.watch(Call()), llm.n_parallel, on_result=bar.update).count(
            False
        )
