"""A reply as blocks that open, grow and close one after another, as the Responses and Messages APIs show it."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._chat.tools.parsed import new_call_id
from .._core.events import Done, Events, Reasoning, Start, Text, ToolCall

_Content = Text | Reasoning | ToolCall


@dataclass
class Block:
    index: int
    kind: Literal["text", "reasoning", "call"]
    name: str = ""
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any] | None:
        """Those of a call, or None while they are no whole JSON object."""
        try:
            value = json.loads(self.text)
        except (ValueError, RecursionError):
            return None
        return value if isinstance(value, dict) else None


class Opened(NamedTuple):
    block: Block


class Grew(NamedTuple):
    block: Block
    text: str


class Closed(NamedTuple):
    block: Block
    cut: bool = False  # by a limit on tokens, or an abort


def in_blocks(events: Events) -> Generator[Start | Opened | Grew | Closed | Done, None, None]:
    writer = _Writer()
    # A closed block cannot grow, so from the first event that interrupts a call, all others wait for the end.
    held: dict[object, list[_Content]] = {}
    with closing(events):
        for event in events:
            match event:
                case Start():
                    yield event
                case Text("") | Reasoning("") | ToolCall(_, "", ""):
                    pass
                case Text() | Reasoning() | ToolCall():
                    if _key(event) != writer.key and (held or writer.is_inside_call()):
                        held.setdefault(_key(event), []).append(event)
                    else:
                        yield from writer.write(event)
                case Done():
                    for waiting in held.values():
                        for content in waiting:
                            yield from writer.write(content)
                    if writer.block:
                        yield Closed(writer.block, event.reason in ("length", "abort"))
                    yield event


def _key(event: _Content) -> object:
    return event.number if isinstance(event, ToolCall) else type(event)


class _Writer:
    def __init__(self) -> None:
        self.block: Block | None = None
        self.key: object = None
        self._calls: set[int] = set()

    def is_inside_call(self) -> bool:
        return self.block is not None and self.block.kind == "call" and self.block.arguments() is None

    def write(self, event: _Content) -> Iterator[Opened | Grew | Closed]:
        if self.block is None or _key(event) != self.key:
            if isinstance(event, ToolCall) and event.number in self._calls:
                return  # white space behind the arguments of a closed call
            index = self.block.index + 1 if self.block else 0
            if self.block:
                yield Closed(self.block)
            if isinstance(event, ToolCall):
                self._calls.add(event.number)
                self.block = Block(index, "call", event.name, event.id or new_call_id())
            else:
                self.block = Block(index, "text" if isinstance(event, Text) else "reasoning")
            self.key = _key(event)
            yield Opened(self.block)
        if text := event.arguments if isinstance(event, ToolCall) else event.text:
            self.block.pieces.append(text)
            yield Grew(self.block, text)
