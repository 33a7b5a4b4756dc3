"""Replies whose text is parsed into reasoning, content and tool calls, whole or as deltas."""

import secrets
import string
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from ..responses import (
    Json,
    call_delta,
    call_ending,
    chat_chunk,
    chat_logprobs,
    chat_response,
    closing_stream,
    usage_chunk,
)

# Parsers read the whole reply each time. Waiting until it has grown by this share keeps the sum linear.
_REPARSE_SHARE = 512


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: str
    id: str = ""


@dataclass(frozen=True)
class ParsedReply:
    content: str = ""
    reasoning: str = ""
    calls: Sequence[ParsedCall] = ()


# (the text so far, its token ids, whether it is complete). What it gives for more text extends what it gave before.
Parser = Callable[[str, Sequence[int], bool], ParsedReply]


def before_marker(text: str, marker: str) -> str:
    """The text up to the marker, or up to an ending that may become it."""
    head, found, _ = text.partition(marker)
    if not found:
        for size in range(min(len(marker) - 1, len(text)), 0, -1):
            if text.endswith(marker[:size]):
                return text[:-size]
    return head


def worth_parsing(parsed: str, unread: str) -> bool:
    return len(unread) * _REPARSE_SHARE > len(parsed)


def new_call_id() -> str:
    """Nine letters and digits, as Mistral's templates accept no other kind."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass
class Reader:
    """Follows one reply. `tokens` is filled by whoever generates it."""

    parse: Parser
    legacy: bool
    close: Callable[[], None]
    tokens: list[int] = field(default_factory=list)
    _sent: ParsedReply = field(default_factory=ParsedReply)
    _ids: list[str] = field(default_factory=list)

    def response(self, completion: Json) -> Json:
        choice = completion["choices"][0]
        with closing(self):
            reply = self._sent = self._read(choice["text"], final=True)
        message: Json = {"content": reply.content or (None if reply.calls else "")}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.calls:
            functions = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
            message["tool_calls"] = [
                {"id": self._next_id(call), "type": "function", "function": function}
                for call, function in zip(reply.calls, functions, strict=True)
            ]
            if self.legacy:
                message["function_call"] = dict(functions[0])
        return chat_response(completion, message, self._ending(choice["finish_reason"]))

    def chunks(self, chunks: Iterable[Json]) -> Generator[Json, None, None]:
        text, unread, logprobs = "", "", []
        with closing(self), closing_stream(chunks):
            for number, chunk in enumerate(chunks):
                if number == 0:
                    yield chat_chunk(chunk, {"role": "assistant"})
                if not chunk["choices"]:
                    yield usage_chunk(chunk)
                    continue
                choice = chunk["choices"][0]
                ending = choice["finish_reason"]
                unread += choice["text"]
                logprobs.append(choice["logprobs"])
                if ending or worth_parsing(text, unread):
                    text, unread = text + unread, ""
                    for delta in self._deltas(self._read(text, final=bool(ending))):
                        yield chat_chunk(chunk, delta, chat_logprobs(*logprobs))
                        logprobs.clear()
                if ending:
                    yield chat_chunk(chunk, {}, chat_logprobs(*logprobs), self._ending(ending))

    def _read(self, text: str, *, final: bool) -> ParsedReply:
        reply = self.parse(text, self.tokens, final)
        calls = list(reply.calls)
        if calls and not (calls[-1].name and (final or calls[-1].arguments)):
            calls.pop()  # its name and id may still grow
        # White space before a call is layout, so it waits for whatever follows it.
        content = reply.content if final and not calls else reply.content.rstrip()
        return ParsedReply(content, reply.reasoning.strip(), calls)

    def _next_id(self, call: ParsedCall) -> str:
        self._ids.append(call.id if call.id and call.id not in self._ids else new_call_id())
        return self._ids[-1]

    def _ending(self, finish_reason: str) -> str:
        return call_ending(finish_reason, self._sent.calls[-1].arguments) if self._sent.calls else finish_reason

    def _deltas(self, reply: ParsedReply) -> list[Json]:
        """What is new in `reply`. Nothing can be taken back, so a part that contradicts what was sent is left out."""
        sent = self._sent
        reasoning, content = _added(sent.reasoning, reply.reasoning), _added(sent.content, reply.content)
        deltas: list[Json] = [
            {key: text} for key, text in (("reasoning_content", reasoning), ("content", content)) if text
        ]
        calls = list(sent.calls)
        for index, call in enumerate(reply.calls):
            if index == len(calls):
                function, call_id = {"name": call.name, "arguments": call.arguments}, self._next_id(call)
                calls.append(call)
            elif more := _added(calls[index].arguments, call.arguments):
                function, call_id = {"arguments": more}, None
                calls[index] = replace(calls[index], arguments=call.arguments)
            else:
                continue
            deltas.append({"tool_calls": [call_delta(index, function, call_id)]})
            if self.legacy and index == 0:
                deltas[-1]["function_call"] = dict(function)
        self._sent = ParsedReply(sent.content + content, sent.reasoning + reasoning, calls)
        return deltas


def _added(before: str, after: str) -> str:
    return after[len(before) :] if after.startswith(before) else ""
