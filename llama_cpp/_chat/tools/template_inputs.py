"""A request as the JSON that llama.cpp's chat code reads."""

import json
import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from ..._errors import GrammarError, InvalidArgumentError
from ..._native.chat import PLACEHOLDERS
from ..._schema.algebra import Invalid
from ..._schema.portable import for_strict_templates, stand_in
from ..messages import (
    MEDIA_MARKER,
    Message,
    arguments_as_object,
    as_one_argument,
    calls_of,
    is_text,
    parts_of,
    text_of,
    to_json,
    utf8,
    without_thought_parts,
)
from ..request import ChatRequest, Schema, parameters_of
from ..templates.formatter import TemplateFormatter
from ..templates.jinja import thinks_by_default
from .parsed import new_call_id

# llama.cpp copies and prints JSON by recursion, and its Jinja gives up at this depth.
_DEEPEST = 128
_STRING_OR_NUMBER = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|(-?\d[\d.eE+-]*)')
_ANSWER = {"type": "object", "properties": PLACEHOLDERS}
_NUMBER = "7319460"  # begins the stand-in for a number
_STAND_IN = re.compile(rf"{re.escape(json.dumps(_ANSWER))}|{_NUMBER}\d{{7}}(?:\.5)?")


class Inputs(NamedTuple):
    json: bytes
    real_texts: dict[str, str]  # by the stand-in that the prompt may show

    def restored(self, prompt: str) -> str:
        return _STAND_IN.sub(lambda match: self.real_texts.get(match[0], match[0]), prompt)


def template_inputs(
    formatter: TemplateFormatter,
    request: ChatRequest,
    choice: str,
    schema: Schema | None,
    syntax: str,
    strict: bool = False,
    in_words: Container[str] = (),
) -> Inputs:
    """For a template that fails on the tools as they are, `strict` spells out the types of their parameters, and
    those `in_words` have them in their description.
    """
    real_texts = {json.dumps(_ANSWER): to_json(schema, "response_format")} if schema else {}
    variables = dict(request.variables)
    functions = request.callable or request.functions
    given = [request.functions, variables, schema, request.messages]
    # First, because it finds a value that holds itself.
    to_json(given, "With tools or reasoning options, each message and template variable")
    if _too_deep(given):
        raise InvalidArgumentError(f"A tool or a template variable is nested more than {_DEEPEST} deep; flatten it.")
    # The grammar is built from `tools`, and the variable of that name takes their place in the prompt.
    if functions:
        shown = functions if request.forced else request.functions
        variables["tools"] = [
            _in_words(function) if function["name"] in in_words else _tool(function, _shown(function, strict))
            for function in shown
        ]
    tools = [_tool(function, _stand_in(function, syntax) if request.callable else {}) for function in functions]
    inputs = {
        "messages": _messages(request.messages, real_texts),
        "tools": tools,
        "tool_choice": choice,
        "eos": formatter.eos_token,
        "parallel_tool_calls": request.parallel,
        "schema": schema and _ANSWER,
        "prefill": request.prefill,
        "add_generation_prompt": bool(variables.pop("add_generation_prompt", formatter.add_generation_prompt)),
        # llama.cpp always defines it, and Jinja2 leaves it to the template.
        "enable_thinking": bool(variables.get("enable_thinking", thinks_by_default(formatter.template))),
        "variables": variables,
    }
    return Inputs(utf8(to_json(inputs, "The request")), real_texts)


def _stand_in(function: dict[str, Any], syntax: str) -> Schema:
    """What llama.cpp builds its parser from: see shim/arguments.h."""
    if syntax == "gemma":
        return {"type": "object", "additionalProperties": True}
    members = {} if syntax == "json" else _bounded(stand_in, parameters_of(function), syntax == "xml")
    if syntax == "python":
        members = {name: {"type": "integer"} for name in members}  # its parser reads any value
    return {"type": "object", "properties": {n: s for n, s in members.items() if n not in PLACEHOLDERS} | PLACEHOLDERS}


def _shown(function: dict[str, Any], strict: bool) -> Schema:
    parameters: Schema = function.get("parameters", {})
    return _bounded(for_strict_templates, {"type": "object", **parameters}) if strict else parameters


def _in_words(function: dict[str, Any]) -> dict[str, Any]:
    words = f"{function.get('description', '')} Its parameters: {to_json(function.get('parameters', {}), 'tools')}"
    return _tool({**function, "description": words.lstrip()}, {"type": "object", "properties": {}})


def _bounded(respell: Callable[..., Schema], *arguments: Any) -> Schema:
    try:
        return respell(*arguments)
    except (Invalid, RecursionError) as error:
        raise GrammarError(f"The parameters of a tool cannot be read: {error}") from None


def _tool(function: dict[str, Any], parameters: Schema) -> dict[str, Any]:
    """With the fields that llama.cpp gives a template, in its order."""
    fields = {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
    deferred = {"defer_loading": True} if function.get("defer_loading") else {}
    return {"type": "function", "function": {**fields, **deferred}}


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_DEEPEST):
        containers = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, (dict, list, tuple)))
        level = [item for items in containers for item in items]
    return bool(level)


def _messages(messages: list[Message], real_texts: dict[str, str]) -> list[Message]:
    """The messages in the one form that llama.cpp reads. Old-style calls and results get ids that pair them."""
    converted = []
    unanswered: list[str] = []
    for index, given in enumerate(map(without_thought_parts, messages)):
        message = {key: value for key, value in given.items() if key != "function_call"}
        message["content"] = _content(given)
        if calls := calls_of(given):
            unanswered = [call["id"] or f"{index:05}{number:04}" for number, call in enumerate(calls)]
            functions = ({"name": call["name"], "arguments": _arguments(call, real_texts)} for call in calls)
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": function}
                for id_, function in zip(unanswered, functions, strict=True)
            ]
        if given["role"] in ("tool", "function"):
            next_id = unanswered.pop(0) if unanswered else new_call_id()
            message.update(role="tool", tool_call_id=str(given.get("tool_call_id", next_id)))
        converted.append(message)
    return converted


def _content(message: Message) -> str | list[dict[str, Any]]:
    parts = parts_of(message)
    if not parts:
        return text_of(message)
    return [part if is_text(part) else {"type": MEDIA_MARKER, "text": _placeholder(message, part)} for part in parts]


def _placeholder(message: Message, part: dict[str, Any]) -> str:
    """The text that a multimodal handler put into a media part, to find in the prompt."""
    return part["text"] if isinstance(part.get("text"), str) else text_of(message)


def _arguments(call: dict[str, Any], real_texts: dict[str, str]) -> str:
    """llama.cpp refuses a history with broken arguments, such as those of a reply that was cut short."""
    text = arguments_as_object(call["arguments"])
    try:
        value = json.loads(text)
        usable = not _too_deep(value) and utf8(to_json(value, "arguments"))
    except (ValueError, RecursionError):
        usable = False

    def exact(match: re.Match[str]) -> str:
        """llama.cpp's Jinja has integers of 64 bits, and prints six decimal places."""
        if not (digits := match[1]):
            return match[0]
        is_whole = digits.lstrip("-").isdigit()
        if abs(int(digits)) < 2**63 if is_whole else float(f"{float(digits):f}") == float(digits):
            return digits
        number = f"{_NUMBER}{len(real_texts):07}" + ("" if is_whole else ".5")
        real_texts[number] = digits
        return number

    return _STRING_OR_NUMBER.sub(exact, text) if usable else as_one_argument(text)
