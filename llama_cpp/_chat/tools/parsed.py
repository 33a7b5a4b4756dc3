"""What a parser makes of a reply's text: its reasoning, content and tool calls."""

import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def worth_parsing(parsed: str, unread: str) -> bool:
    return len(unread) * _REPARSE_SHARE > len(parsed)


def new_call_id() -> str:
    """Nine letters and digits, as Mistral's templates accept no other kind."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
