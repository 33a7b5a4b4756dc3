"""From the events of a completion to those of a chat reply, with its thoughts and tool calls apart."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from .._chat.tools.parsed import ParsedCall, ParsedReply, Parser, new_call_id, worth_parsing
from .._chat.turn import Turn
from .events import Done, Event, Events, Reasoning, Start, Text, ToolCall


def read_reply(turn: Turn, completion: Events) -> Events:
    """Frees what the turn's parser holds, however the reply ends."""
    reader = _Reader(turn.parse, bool(turn.options.get("stream"))) if turn.parse else None
    arguments: list[str] = []
    try:
        with closing(completion):
            for event in completion:
                match event:
                    case Start():
                        only_arguments = bool(turn.forced and not reader)
                        yield replace(
                            event,
                            function_call=turn.legacy or only_arguments,
                            only_arguments=only_arguments,
                            dropped_messages=turn.dropped_messages,
                        )
                    case Text() if reader:
                        yield from reader.read(event)
                    case Done() if reader:
                        yield from reader.read(None)
                        stop = event.stop or (turn.word_stops.matched if turn.word_stops else None)
                        yield _ending(
                            Done(event.reason, event.usage, stop, *event[3:]),
                            reader.sent.calls[-1].arguments if reader.sent.calls else "",
                        )
                    case Text() if turn.forced:
                        yield ToolCall(0, event.text, "" if arguments else turn.forced)
                        arguments.append(event.text)
                    case Done() if turn.forced:
                        yield ToolCall(0, "", "" if arguments else turn.forced)
                        yield _ending(event, "".join(arguments))
                    case _:
                        yield event
    finally:
        turn.release()


def _ending(done: Done, last_arguments: str) -> Done:
    """A reply whose last call was cut short keeps its own reason, as those arguments are broken."""
    try:
        json.loads(last_arguments)
    except (ValueError, RecursionError):
        return done
    return Done("tool_calls", *done[1:]) if done.reason == "stop" else done


class _Reader:
    """Parses the text so far, and gives what is new in it."""

    def __init__(self, parse: Parser, streams: bool) -> None:
        self._parse, self._streams = parse, streams
        self._text = self._unread = ""
        self._tokens: list[int] = []
        self.sent = ParsedReply()

    def read(self, more: Text | None) -> Iterator[Event]:
        """None ends the text. Nothing can be taken back, so a part that contradicts what was sent is left out."""
        final = more is None
        if more is not None:
            self._unread += more.text
            self._tokens += more.tokens
        if not (final or (self._streams and worth_parsing(self._text, self._unread))):
            return
        self._text, self._unread = self._text + self._unread, ""
        reply, sent = self._parse(self._text, self._tokens, final), self.sent
        found = list(reply.calls)
        if found and not (found[-1].name and (final or found[-1].arguments)):
            found.pop()  # its name and id may still grow

        # White space before a call is layout, so it waits for whatever follows it.
        content = _added(sent.content, reply.content if final and not found else reply.content.rstrip())
        if reasoning := _added(sent.reasoning, reply.reasoning.strip()):
            yield Reasoning(reasoning)
        if content:
            yield Text(content)
        calls = list(sent.calls)
        for number, call in enumerate(found):
            if number == len(calls):
                call_id = call.id if call.id and all(call.id != other.id for other in calls) else new_call_id()
                calls.append(ParsedCall(call.name, call.arguments, call_id))
                yield ToolCall(number, call.arguments, call.name, call_id)
            elif arguments := _added(calls[number].arguments, call.arguments):
                calls[number] = replace(calls[number], arguments=call.arguments)
                yield ToolCall(number, arguments)
        self.sent = ParsedReply(sent.content + content, sent.reasoning + reasoning, calls)


def _added(before: str, after: str) -> str:
    return after[len(before) :] if after.startswith(before) else ""
