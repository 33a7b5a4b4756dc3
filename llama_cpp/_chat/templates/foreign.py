"""Roles and parts of other APIs, which most templates pass over in silence."""

import re
from typing import Any

from ..._native.log import warn_of_loss
from ..messages import MEDIA_KEYS, Message, checked_messages, is_text, is_thought, parts_of
from .fitting import KNOWN_ROLES, Render, unprinted_roles

_ALIASES = {"human": "user", "ai": "assistant", "bot": "assistant", "chatbot": "assistant", "gpt": "assistant"}
_ALIASES |= {"model": "assistant", "observation": "tool"}
_TOOL_PARTS = ("tool_use", "tool_result")


def with_known_roles(messages: list[Message], render: Render) -> list[Message]:
    """A role that the template prints stays as it is."""
    lost = unprinted_roles(messages, render)
    names = {role: _ALIASES.get(role.strip().lower(), role.strip().lower()) for role in lost}
    known = {role: name for role, name in names.items() if name in KNOWN_ROLES}
    return checked_messages({**m, "role": known.get(m["role"], m["role"])} for m in messages) if known else messages


def with_tool_messages(source: str, messages: list[Message]) -> list[Message]:
    """Anthropic's parts as calls and results, unless the template `source` knows them."""
    if not any(map(_tool_parts, messages)) or all(_names(source, kind) for kind in _TOOL_PARTS):
        return messages
    found = []
    for message in messages:
        if not (parts := _tool_parts(message)):
            found.append(message)
            continue
        found += [_result(part) for part in parts if part["type"] == "tool_result"]
        calls = [_call(part) for part in parts if part["type"] == "tool_use"]
        rest = [part for part in message["content"] if part.get("type") not in _TOOL_PARTS]
        if calls or rest:
            found.append({**message, "content": rest or None, "tool_calls": [*message.get("tool_calls", ()), *calls]})
    return checked_messages(found)


def warn_of_unprinted(source: str, messages: list[Message], render: Render) -> None:
    if roles := unprinted_roles(messages, render, if_refused=False):
        advice = "Use system, user, assistant or tool."
        warn_of_loss("The chat template leaves out the messages with the role %.200a. %s", sorted(roles), advice)
    kinds = {str(part.get("type")) for message in messages for part in parts_of(message) or () if _is_foreign(part)}
    if kinds := {kind for kind in kinds if not _names(source, kind)}:
        warn_of_loss("The chat template does not know parts of the type %.200a. Pass them as text.", sorted(kinds))


def _names(source: str, kind: str) -> bool:
    return bool(re.search(f"""['"]{re.escape(kind)}['"]""", source))


def _is_foreign(part: dict[str, Any]) -> bool:
    return not (is_text(part) or is_thought(part) or part.keys() & MEDIA_KEYS or str(part.get("type")) in MEDIA_KEYS)


def _tool_parts(message: Message) -> list[dict[str, Any]]:
    return [part for part in parts_of(message) or () if part.get("type") in _TOOL_PARTS]


def _call(part: dict[str, Any]) -> dict[str, Any]:
    function = {"name": part.get("name"), "arguments": part.get("input") or {}}
    return {"id": part.get("id"), "type": "function", "function": function}


def _result(part: dict[str, Any]) -> Message:
    content = part.get("content") or ""
    if isinstance(content, list):
        content = [item for item in content if not (isinstance(item, dict) and "source" in item and "type" in item)]
        if len(content) < len(part["content"]):
            warn_of_loss("Pictures and documents in a tool_result part are left out. Use a message with the role tool.")
    return {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": content or ""}
