"""A request as the JSON that llama.cpp's chat code reads."""

import json
from typing import Any

from ..._errors import InvalidArgumentError
from ..._schema.portable import for_converter, for_strict_templates
from ..messages import MEDIA_MARKER, Message, calls_of, is_text, parts_of, text_of, to_json, utf8
from ..request import ChatRequest, Schema, parameters_of
from ..templates.formatter import TemplateFormatter
from ..templates.jinja import thinks_by_default
from .parsed import new_call_id

# llama.cpp copies and prints JSON by recursion, and its Jinja gives up at this depth.
_DEEPEST = 128


def template_inputs(
    formatter: TemplateFormatter, request: ChatRequest, choice: str, schema: Schema | None, *, strict: bool = False
) -> bytes:
    """`strict` spells out the types of the tools' parameters, for a template that fails on them as they are."""
    variables = dict(request.variables)
    functions = request.callable or request.functions
    given = [functions, variables, schema, request.messages]
    # First, because it finds a value that holds itself.
    to_json(given, "With tools or reasoning options, each message and template variable")
    if _too_deep(given):
        raise InvalidArgumentError(f"A tool or a template variable is nested more than {_DEEPEST} deep; flatten it.")
    # The grammar is built from `tools`, and the variable of that name takes their place in the prompt.
    if functions:
        variables["tools"] = [_tool(function, _shown(function, strict)) for function in functions]
    tools = [
        _tool(function, for_converter(parameters_of(function), f"tool{index}") if request.callable else {})
        for index, function in enumerate(functions)
    ]
    inputs = {
        "messages": _messages(request.messages),
        "tools": tools,
        "tool_choice": choice,
        "eos": formatter.eos_token,
        "parallel_tool_calls": request.parallel,
        "schema": schema and _answer(schema),
        "prefill": request.prefill,
        "add_generation_prompt": bool(variables.pop("add_generation_prompt", formatter.add_generation_prompt)),
        # llama.cpp always defines it, and Jinja2 leaves it to the template.
        "enable_thinking": bool(variables.get("enable_thinking", thinks_by_default(formatter.template))),
        "variables": variables,
    }
    return utf8(to_json(inputs, "The request"))


def _answer(schema: Schema) -> Schema:
    """Inside a choice, a value of any type gets a rule of its own, which `template_grammar` looks for."""
    found = for_converter(schema, "answer")
    return found if found.get("type") == "object" else {"anyOf": [found], "$defs": found.pop("$defs", {})}


def _shown(function: dict[str, Any], strict: bool) -> Schema:
    parameters: Schema = function.get("parameters", {})
    return for_strict_templates({"type": "object", **parameters}, parameters) if strict else parameters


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


def _messages(messages: list[Message]) -> list[Message]:
    """The messages in the one form that llama.cpp reads. Old-style calls and results get ids that pair them."""
    converted = []
    unanswered: list[str] = []
    for index, given in enumerate(messages):
        message = {key: value for key, value in given.items() if key != "function_call"}
        message["content"] = _content(given)
        if calls := calls_of(given):
            unanswered = [call["id"] or f"{index:05}{number:04}" for number, call in enumerate(calls)]
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": call["name"], "arguments": _arguments(call)}}
                for id_, call in zip(unanswered, calls, strict=True)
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


def _arguments(call: dict[str, Any]) -> str:
    """llama.cpp refuses a history with broken arguments, such as those of a reply that was cut short."""
    try:
        value = json.loads(call["arguments"])
        usable = isinstance(value, dict) and not _too_deep(value) and utf8(to_json(value, "arguments"))
    except (ValueError, RecursionError):
        usable = False
    return str(call["arguments"]) if usable else "{}"
