"""A chat handler's keywords, checked and sorted by who reads them."""

import json
import math
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from .._engine.text import checked_stops
from .._errors import ArgumentTypeError, InvalidArgumentError
from .._native.grammar import JSON_GBNF, Grammar, schema_to_gbnf
from .messages import Message, as_dict, as_json, as_list, checked_messages, require_text, text_of

Schema = dict[str, Any]

# Where a handler's defaults are not those of create_completion.
_DEFAULTS = {"temperature": 0.2, "repeat_penalty": 1.1, "max_tokens": None, "stream": False}
_TOOL_KEYWORDS = ("functions", "function_call", "tools", "tool_choice")
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "$ref", "allOf", "anyOf", "oneOf"}
_DESCRIBE_KEYS = ("required", "$ref", "allOf", "anyOf", "oneOf", "patternProperties", "propertyNames", "minProperties")
_SPLITS_REASONING = {None: False, "none": False, "auto": True, "deepseek": True}


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    functions: list[dict[str, Any]]  # the "function" of each tool
    choice: str  # "auto", "required" or "none"; a named tool is "required"
    forced: str | None  # the named tool
    allowed: frozenset[str] | None  # those of `allowed_tools`; the prompt still lists all
    parallel: bool
    legacy: bool  # the reply also fills `function_call`
    schema: Schema | None  # of response_format; empty for any JSON object
    split_reasoning: bool
    prefill: bool  # the reply continues the last message
    literal: bool
    tool_keywords: dict[str, Any]  # as given, for formatters
    variables: dict[str, Any]  # for the template
    completion: dict[str, Any]  # for create_completion

    @property
    def callable(self) -> list[dict[str, Any]]:
        """The functions that this reply may call."""
        if self.choice == "none":
            return []
        names = {self.forced} if self.forced else self.allowed
        return [function for function in self.functions if names is None or function["name"] in names]

    @property
    def watches_reasoning(self) -> bool:
        budget = self.completion.get("reasoning_budget")
        return self.split_reasoning or budget not in (None, -1)

    def answer_grammar(self) -> Grammar:
        """That of `response_format`. A prefill that opens the JSON is part of it."""
        begun = text_of(self.messages[-1]).lstrip() if self.prefill else ""
        return Grammar(gbnf_of(self.schema or {}), prefill=begun if begun.startswith(("{", "[")) else "")

    def without_tool_keywords(self) -> "ChatRequest":
        return replace(self, tool_keywords=dict.fromkeys(_TOOL_KEYWORDS))


def read_request(messages: Any, options: Mapping[str, Any], of_completion: Container[str]) -> ChatRequest:
    """`of_completion` are the keywords that the completion reads."""
    rest = {**_DEFAULTS, **options}
    conversation = checked_messages(messages)
    tool_keywords = {name: rest.pop(name, None) for name in _TOOL_KEYWORDS}
    if tool_keywords["functions"] == [] and tool_keywords["tools"]:
        tool_keywords["functions"] = None
    functions = _functions(tool_keywords["functions"], tool_keywords["tools"])
    tool_keywords["tool_choice"], allowed = _allowed(tool_keywords["tool_choice"], functions)
    choice, forced = _choice(tool_keywords["function_call"] or tool_keywords["tool_choice"], functions)
    schema = schema_of(rest.pop("response_format", None))
    if rest.get("grammar") is not None and not forced and schema is None:
        if choice == "required":
            raise InvalidArgumentError('tool_choice="required" brings its own grammar. Leave out one of the two.')
        choice = "none"

    reasoning_format = rest.pop("reasoning_format", None)
    if reasoning_format not in tuple(_SPLITS_REASONING):
        raise InvalidArgumentError(f'reasoning_format must be "auto" or "none", not {reasoning_format!r}.')
    prefill = _flag(rest, "assistant_prefill", False)
    if prefill and not (conversation and conversation[-1]["role"] == "assistant"):
        raise InvalidArgumentError("assistant_prefill continues the last message, which must be the assistant's.")
    parallel, literal = _flag(rest, "parallel_tool_calls", True), _flag(rest, "literal_special_tokens", False)

    top_logprobs = rest.pop("top_logprobs", None) or 0
    rest["logprobs"] = top_logprobs if rest.get("logprobs") else None
    rest["stop"] = checked_stops(rest.get("stop"))
    variables = as_dict(rest.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
    if rest.get("add_generation_prompt") is None:
        rest.pop("add_generation_prompt", None)
    variables.update({name: value for name, value in rest.items() if name not in of_completion})
    for name in variables:
        if not isinstance(name, str) or name in ("self", "messages", *_TOOL_KEYWORDS):
            raise InvalidArgumentError(f"chat_template_kwargs cannot set {name!r}.")
    return ChatRequest(
        messages=conversation,
        functions=functions,
        choice=choice,
        forced=forced,
        allowed=allowed,
        parallel=parallel and not forced and tool_keywords["functions"] is None,
        legacy=bool(forced) or tool_keywords["functions"] is not None,
        schema=schema,
        split_reasoning=_SPLITS_REASONING[reasoning_format],
        prefill=prefill,
        literal=literal,
        tool_keywords=tool_keywords,
        variables=variables,
        completion={name: value for name, value in rest.items() if name in of_completion},
    )


def _flag(options: dict[str, Any], name: str, default: bool) -> bool:
    value = options.pop(name, None)
    if value not in (None, True, False):
        raise ArgumentTypeError(f"{name} must be True or False, not {type(value).__name__}.")
    return default if value is None else bool(value)


def _functions(legacy: Any, tools: Any) -> list[dict[str, Any]]:
    label, given = ("tools", tools) if legacy is None else ("functions", legacy)
    found: dict[str, dict[str, Any]] = {}
    for index, item in enumerate([] if given is None else as_list(given, label)):
        where = f"{label}[{index}]"
        tool = as_dict(item, where)
        if tool.get("type", "function") != "function":
            raise InvalidArgumentError(f'{where} has the type {tool["type"]!r}; only "function" is supported.')
        function = as_dict(tool.get("function", tool), f"{where}.function")
        name = require_text(function, "name", where)
        if not name or not name.isprintable() or set(name) & set('"\\') or name in found:
            raise InvalidArgumentError(f"{where} needs a name of its own, without quotes or line breaks, not {name!r}.")
        for key in ("description", "parameters"):
            if function.get(key) in (None, []):  # PHP and Lua write an empty object so
                function.pop(key, None)
        if "description" in function:
            require_text(function, "description", where)
        if "parameters" in function:
            function["parameters"] = as_dict(function["parameters"], f"The parameters of {where}")
        with suppress(TypeError, ValueError, RecursionError):  # `as_json` reports these
            function = json.loads(json.dumps(function), object_hook=_without_infinities)
        found[name] = as_json(function, where)
    return list(found.values())


def _without_infinities(schema: Schema) -> Schema:
    """Python's programs write a missing bound or default so, and JSON cannot."""
    return {key: value for key, value in schema.items() if value not in (math.inf, -math.inf)}


def _allowed(given: Any, functions: list[dict[str, Any]]) -> tuple[Any, frozenset[str] | None]:
    """A `tool_choice` of the type "allowed_tools" as its mode and its names. Any other stays as it is."""
    if not isinstance(given, Mapping) or given.get("type") != "allowed_tools":
        return given, None
    where = "tool_choice.allowed_tools"
    fields = as_dict(given.get("allowed_tools", given), where)  # the Responses API does not nest them
    mode = fields.get("mode") or "auto"
    if mode not in ("auto", "required"):
        raise InvalidArgumentError(f'{where}.mode must be "auto" or "required", not {mode!r}.')
    known = {function["name"] for function in functions}
    names = frozenset(_named(tool, known) for tool in as_list(fields.get("tools"), f"{where}.tools"))
    if not names and mode == "required":
        raise InvalidArgumentError(f'{where}.tools cannot be empty when the mode is "required".')
    return mode if names else "none", names


def _choice(given: Any, functions: list[dict[str, Any]]) -> tuple[str, str | None]:
    if given in (None, "auto", "none"):
        return "auto" if functions and given != "none" else "none", None
    names = [function["name"] for function in functions]
    # LangChain says "any", or gives a tool's bare name.
    if given == "required" or (given == "any" and given not in names):
        if not functions:
            raise InvalidArgumentError(f"tool_choice={given!r} needs at least one entry in tools.")
        return "required", None
    return "required", _named(given, names)


def _named(tool: Any, names: Container[str]) -> str:
    if not isinstance(tool, str):
        named = as_dict(tool, "A tool_choice that is no string")
        tool = require_text(as_dict(named.get("function", named), "tool_choice.function"), "name", "tool_choice")
    if tool not in names:
        raise InvalidArgumentError(f"Tool choice '{tool}' not found in tools.")
    return str(tool)


def schema_of(response_format: Any) -> Schema | None:
    """The schema that the reply must meet: None for free text, empty for any JSON object."""
    if response_format is None:
        return None
    if isinstance(response_format, type) and hasattr(response_format, "model_json_schema"):
        from .._schema.pydantic_models import schema_of_model  # Pydantic is optional

        return schema_of_model(response_format)
    if not isinstance(response_format, Mapping):
        raise ArgumentTypeError(
            f"response_format must be a dict or a Pydantic model class, not {type(response_format).__name__}."
        )
    kind, schema = response_format.get("type"), response_format.get("schema")
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise InvalidArgumentError(
            f'The type of response_format must be "text", "json_object" or "json_schema", not {kind!r}.'
        )
    if kind == "json_schema" and schema is None:
        described = response_format.get("json_schema")
        described = {} if described is None else as_dict(described, "response_format.json_schema")
        # Some clients send the schema itself there. To ignore it would be a silent loss.
        schema = described if described.keys() & _SCHEMA_KEYWORDS else None
        schema = described.get("schema", schema)
    return {} if schema is None else as_dict(schema, "The schema of response_format")


def gbnf_of(schema: Schema) -> str:
    return schema_to_gbnf(schema) if schema else JSON_GBNF


def parameters_of(function: Mapping[str, Any]) -> Schema:
    """A tool that declares no arguments takes none, while an argument that declares no properties takes any."""
    given = function.get("parameters") or {"properties": {}}
    is_empty = given.get("properties") in ({}, []) and not any(map(given.get, _DESCRIBE_KEYS))
    return {"type": "object", **({"additionalProperties": False} if is_empty else {}), **given}


def arguments_gbnf(function: Mapping[str, Any]) -> str:
    return schema_to_gbnf(parameters_of(function), lenient=True)
