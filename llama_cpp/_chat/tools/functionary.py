"""The formats of MeetKai's Functionary models, which read their tools as TypeScript."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._errors import ChatTemplateError, InvalidArgumentError
from ..._native.model import Model
from ..messages import Message, calls_of, text_of
from ..request import ChatRequest
from ..templates.formats import VICUNA_SYSTEM
from ..templates.formatter import ChatFormatterResponse
from ..turn import Turn, tokens_among
from .dialect import Dialect
from .generic import complete_turn, turn_from
from .parsed import ParsedCall, ParsedReply

_SYSTEM = f"{VICUNA_SYSTEM} The assistant calls functions with appropriate input when necessary"
_V1_CALL = "<|START_OF_FUNCTION_CALL|>"
_V2_CUE = "<|from|>assistant\n<|recipient|>"
_FIRST = Dialect(" to=functions.", ":\n", separator=None, opener=":\n", ending="</s>")
_V1 = Dialect(_V1_CALL, ":\n", separator=None, switch=_V1_CALL, ending="<|END_OF_FUNCTION_CALL|>")
_V2 = Dialect("", "\n<|content|>", "", f"\n{_V2_CUE}", "all\n<|content|>", switch="<|from|>", ending="<|stop|>")


class MissingTokenizerError(InvalidArgumentError, AssertionError):
    """The format needs the model's Hugging Face tokenizer."""


def _members(schema: Any, key: str) -> Mapping[str, Any]:
    found = schema.get(key) if isinstance(schema, Mapping) else None
    return found if isinstance(found, Mapping) else {}


def _typescript(schema: Any, depth: int) -> str:
    if not isinstance(schema, Mapping):
        return "any"
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if schema.get("type") == "array":
        return f"Array<{_typescript(schema.get('items'), depth + 1)}>"
    if schema.get("type") == "object":
        margin, fields = "  " * depth, _members(schema, "properties").items()
        body = "".join(f"{margin}  {name}: {_typescript(field, depth + 1)},\n" for name, field in fields)
        return f"{{\n{body}{margin}}}"
    if isinstance(schema.get("enum"), list):
        return " | ".join(f'"{value}"' for value in schema["enum"])
    return str(schema.get("type", "any"))


def _namespace(functions: Sequence[Mapping[str, Any]], margin: str) -> str:
    lines = ["// Supported function definitions that should be called when necessary.", "namespace functions {", ""]
    try:
        shared = {name: schema for f in functions for name, schema in _members(f.get("parameters"), "$defs").items()}
        lines += [f"  type {name} = {_typescript(schema, 1)};" for name, schema in shared.items()]
        for function in functions:
            parameters = function.get("parameters", {})
            lines += [f"{margin}// {function.get('description', '')}", f"{margin}type {function['name']} = (_: {{"]
            for name, schema in _members(parameters, "properties").items():
                optional = "" if isinstance(required := parameters.get("required"), list) and name in required else "?"
                lines.append(f"{margin * 2}// {schema.get('description', '') if isinstance(schema, Mapping) else ''}")
                lines.append(f"{margin * 2}{name}{optional}: {_typescript(schema, 2)},")
            lines += [f"{margin}}}) => any;", ""]
    except (AttributeError, TypeError, RecursionError) as error:
        raise InvalidArgumentError(f"The parameters of a tool are no valid JSON schema: {error}.") from None
    return "\n".join([*lines, "} // namespace functions"])


def _conversation(namespaces: list[str], request: ChatRequest) -> list[Message]:
    if request.prefill:
        raise ChatTemplateError("The functionary formats cannot continue a message; leave out assistant_prefill.")
    messages: list[Message] = [{"role": "system", "content": text} for text in (*namespaces, _SYSTEM)]
    for given in request.messages:
        message = {**given, "content": None if given["content"] is None else text_of(given)}
        if message["role"] == "function" and "name" in message:
            message["name"] = f"functions.{message['name']}"
        if call := message.get("function_call"):
            message["function_call"] = {**call, "name": f"functions.{call['name']}"}
        messages.append(message)
    return messages


def _first_version_turn(message: Message) -> str:
    role, text = message["role"], text_of(message)
    if role == "system":
        return f"system:\n{text}\n"
    if role == "user":
        return f"user:\n</s>{text}</s>\n"
    if role in ("function", "tool"):
        return f"function name={message.get('tool_call_id' if role == 'tool' else 'name', '')}:\n{text}\n"
    if role != "assistant":
        raise ChatTemplateError(f"Unsupported role: {role}")
    calls = calls_of(message)
    named = message.get("function_call", {}).get("name")
    words = f"assistant:\n{text}\n" if text or not calls else ""
    return words + "".join(f"assistant to={named or call['id']}:\n{call['arguments']}</s>\n" for call in calls)


def _turn(model: Model, request: ChatRequest, prompt: str, stop: list[str], dialect: Dialect) -> Turn:
    name = request.forced
    prompt += dialect.write(name, "") if name else "" if request.callable else dialect.opener
    turn = complete_turn(model, turn_from(model, ChatFormatterResponse(prompt, stop), request), request, dialect)
    if name:
        turn.parse = lambda text, _tokens, _final: ParsedReply(calls=[ParsedCall(name, text.strip())])
    elif not turn.parse and dialect is not _FIRST:
        turn.parse = lambda text, _tokens, _final: ParsedReply(text.lstrip())
    turn.visible_tokens |= tokens_among(model, *stop)
    return turn


def plan_first_version(model: Model, request: ChatRequest) -> Turn:
    # Tools are listed twice and plain functions once: the prompt that programs have been getting.
    copies = bool(request.tool_keywords["tools"] is not None) + (
        request.tool_keywords["tools"] is not None or request.tool_keywords["functions"] is not None
    )
    messages = _conversation([_namespace(request.functions, "  ") + "\n"] * copies, request)
    turn = _turn(model, request, "".join(map(_first_version_turn, messages)) + "assistant", ["user:", "</s>"], _FIRST)
    if parse := turn.parse:
        # This format finds a result's function by the id of its call.
        def parse_with_ids(text: str, tokens: Sequence[int], final: bool) -> ParsedReply:
            reply = parse(text, tokens, final)
            return replace(reply, calls=[replace(call, id=call.name) for call in reply.calls])

        turn.parse, turn.legacy = parse_with_ids, True
    return turn


def plan_v1_or_v2(tokenizer: Any, model: Model, request: ChatRequest) -> Turn:
    """`tokenizer` is the model's, from transformers."""
    if tokenizer is None:
        raise MissingTokenizerError(
            "The formats functionary-v1 and functionary-v2 need the model's own tokenizer: "
            "pass tokenizer=LlamaHFTokenizer.from_pretrained(...) to Llama."
        )
    given = request.tool_keywords
    declined = "none" in (given["tool_choice"], given["function_call"])
    listed = declined or given["tools"] is not None or given["functions"] is not None
    messages = _conversation([_namespace([] if declined else request.functions, "")] * listed, request)
    prompt = tokenizer.apply_chat_template(messages, tokenize=False)
    if _V1_CALL in tokenizer.get_added_vocab():
        stop = ["<|END_OF_ASSISTANT|>", *([_V1.ending] if request.callable else [])]
        return _turn(model, request, f"{prompt}assistant:\n", stop, _V1)
    return _turn(model, request, prompt + _V2_CUE, [_V2.ending], _V2)
