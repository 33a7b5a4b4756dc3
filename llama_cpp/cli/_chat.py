"""`llama-cpp chat`: one streamed answer, or a conversation."""

import contextlib
import importlib
import os
import re
import shlex
import sys
from argparse import Namespace
from typing import Any

from .._errors import LlamaError
from ..llama import Llama
from . import _model
from ._terminal import Parser, PromptBar, inert, report

_END_OF_INPUT = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
_HINT = f"/image FILE attaches a picture, /clear starts over, Ctrl-C stops a reply, {_END_OF_INPUT} leaves."


def run(argv: list[str]) -> int:
    parser = Parser(
        "llama-cpp chat", description=f"Answer PROMPT, or without one each line of input. On a terminal, {_HINT}"
    )
    _model.add_model_options(parser)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="what to ask; - reads it from the input")
    parser.add_argument("--image", metavar="FILE", action="append", default=[], help="a path or URL; may be repeated")
    _model.add_generation_options(parser, max_tokens=None, temperature=0.2)
    arguments = parser.parse_intermixed_args(argv)
    files = _model.find(arguments)
    if arguments.image:
        _model.require_sight(files)
    with _model.load(files, arguments) as llm:
        conversation = _Conversation(llm, arguments)
        if arguments.prompt is not None:
            conversation.say(sys.stdin.read() if arguments.prompt == "-" else arguments.prompt)
        elif sys.stdin.isatty():
            _converse_on_terminal(conversation)
        else:
            for line in sys.stdin:
                if line.strip():
                    conversation.say(line.rstrip("\n"))
    return 0


class _Conversation:
    def __init__(self, llm: Llama, arguments: Namespace) -> None:
        self._llm, self._arguments = llm, arguments
        self.messages: list[dict[str, Any]] = []
        self.pictures: list[str] = list(arguments.image)

    def say(self, text: str) -> None:
        """Print the reply as it comes. A turn that fails or is interrupted is forgotten, with its pictures."""
        question, self.pictures = _model.user_message(text, self.pictures), []
        pieces: list[str] = []
        ending = None
        bar = PromptBar()
        options: dict[str, Any] = {"stream": True, "overflow": "drop_oldest", "on_progress": bar.show}
        chunks = _model.ask(self._llm, [*self.messages, question], self._arguments, **options)
        try:
            for chunk in chunks:
                if not pieces and (dropped := chunk.get("dropped_messages")):
                    print(f"[The context is full, so the oldest {dropped} messages are forgotten.]", file=sys.stderr)
                    del self.messages[:dropped]
                pieces.append(chunk["choices"][0]["delta"].get("content") or "")
                ending = chunk["choices"][0]["finish_reason"]
                print(inert(pieces[-1]), end="", flush=True)
        finally:
            chunks.close()
            bar.close()
            if pieces:
                print()
        if ending == "length" and self._arguments.max_tokens is None:
            report("The context is full, so the reply was cut short. Raise --n-ctx.")
        self.messages += [question, {"role": "assistant", "content": "".join(pieces)}]


def _converse_on_terminal(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and history
    print(_HINT, file=sys.stderr)
    while True:
        try:
            line = input("> ").strip()
            if line == "/clear":
                conversation.messages, conversation.pictures = [], []
            elif line.startswith("/image "):
                conversation.pictures.append(_typed_path(line.removeprefix("/image ").strip()))
            elif re.fullmatch("/[a-z?]+", line):
                print(_HINT, file=sys.stderr)
            elif line:
                conversation.say(line)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except LlamaError as error:
            report(error)


def _typed_path(text: str) -> str:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    spellings = [text, text.strip('"')]  # Windows quotes so, and its backslashes escape nothing
    with contextlib.suppress(ValueError):
        spellings += words if len(words := shlex.split(text)) == 1 else []
    return next(filter(os.path.exists, map(os.path.expanduser, spellings)), text)
