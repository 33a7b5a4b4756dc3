"""llama.cpp's own chat code, which knows how each family of models writes tool calls and thoughts."""

import json
import re
import weakref
from array import array
from collections.abc import Sequence
from contextlib import suppress
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any

from .._errors import ChatTemplateError, EngineError, OutOfMemoryError
from .bridge import Function, take_text
from .handle import Handle
from .model import Model

_control_tokens = Function("shim_control_tokens", c_void_p)
_new_template = Function("shim_chat_template_new", c_void_p, c_void_p, c_char_p)
_free_template = Function("shim_chat_template_free", c_void_p)
_apply = Function("shim_chat_apply", c_void_p, c_void_p, c_void_p, c_char_p)
_free_parser = Function("shim_chat_parser_free", c_void_p)
_parse = Function("shim_chat_parse", c_void_p, c_char_p, c_int64, c_void_p, c_int64, c_bool)

# The last two arguments of each tool that llama.cpp is given: see shim/arguments.h.
TEXT_PLACEHOLDER, JSON_PLACEHOLDER = "__any_text__", "__any_json__"
PLACEHOLDERS = {TEXT_PLACEHOLDER: {"type": "string"}, JSON_PLACEHOLDER: {"type": "integer"}}
_SAMPLE_TOOL = {"name": "f", "description": "a", "parameters": {"type": "object", "properties": PLACEHOLDERS}}
_SAMPLE: dict[str, Any] = {
    "messages": [{"role": "user", "content": "a"}],
    "tools": [{"type": "function", "function": _SAMPLE_TOOL}],
    "tool_choice": "auto",
    "variables": {},
    "eos": "",
    "schema": None,
    "prefill": False,
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt", "enable_thinking"), True),
}
_TEMPLATES_KEPT = 8  # for each model
_templates: "weakref.WeakKeyDictionary[Model, dict[bytes, Template | None]]" = weakref.WeakKeyDictionary()
_control_patterns: "weakref.WeakKeyDictionary[Model, re.Pattern[str]]" = weakref.WeakKeyDictionary()


def control_pattern(model: Model) -> re.Pattern[str]:
    """Finds, as its one group, the text of any token that only `tokenize(special=True)` gives."""
    if model not in _control_patterns:
        with model.handle.lock:
            texts = json.loads(take_text(_control_tokens(model.handle)))
        branches = "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True)))
        _control_patterns[model] = re.compile(f"({branches or '(?!)'})")
    return _control_patterns[model]


def _create(kind: str, make: Function, free: Function, parent: Handle, *arguments: object) -> tuple[Handle, Any]:
    """The handle of what `make` made, and the JSON that it returned."""
    returned = []
    try:
        handle = Handle.create(
            kind, lambda *all_: returned.append(take_text(make(*all_))), *arguments, free=free, parent=parent
        )
    except OutOfMemoryError:
        raise
    except EngineError as error:
        parent.check_open()
        raise ChatTemplateError(f"The chat template cannot render this request: {str(error).strip()}") from None
    return handle, json.loads(returned[0])


@dataclass(frozen=True)
class Applied:
    """A rendered request, and the parser of its reply."""

    parser: Handle
    prompt: str
    generation_prompt: str  # the prompt's end, from where the assistant's turn opens
    grammar: str
    syntax: str  # this and the two forms are the `Syntax` of shim/arguments.h
    text_form: str
    json_form: str
    triggers: list[str]  # regular expressions; the grammar is lazy if there are any
    markers: list[str]  # the parser has to see these, special tokens or not
    stops: list[str]
    thinking_start: str
    thinking_ends: list[str]

    def parse(self, text: str, tokens: Sequence[int], complete: bool) -> dict[str, Any] | None:
        """The "content", "reasoning" and "calls" of a reply, or None if it has not the template's form."""
        data, ids = text.encode(errors="replace"), array("i", tokens)
        with self.parser.lock:
            size = _parse(self.parser, data, len(data), *ids.buffer_info(), complete)
        message: dict[str, Any] | None = json.loads(take_text(size))
        return message


class Template:
    """A parsed and analysed template. The analysis renders it many times over, so get one from `template_for`."""

    def __init__(self, model: Handle, description: bytes) -> None:
        self._model = model
        self._handle, capabilities = _create("chat template", _new_template, _free_template, model, model, description)
        self.lists_tools: bool = capabilities["supports_tools"]
        self.writes_calls: bool = capabilities["supports_tool_calls"]
        # Shows the family's tags and syntax. Its parser is closed.
        self.sample: Applied | None = None
        with suppress(ChatTemplateError):
            self.sample = self.apply(json.dumps(_SAMPLE).encode())
            self.sample.parser.close()

    def apply(self, request: bytes) -> Applied:
        """`request` is the JSON that `read_inputs` of shim/chat.cpp reads."""
        # The model outlives this call: closing it closes the template first, which waits for the template's lock.
        parser, fields = _create("chat parser", _apply, _free_parser, self._handle, self._handle, self._model, request)
        return Applied(parser, **fields)


def template_for(model: Model, source: str, bos: str) -> Template | None:
    """None for a template that llama.cpp's Jinja cannot read."""
    description = json.dumps({"source": source, "bos": bos}).encode()
    with model.handle.lock:
        known = _templates.setdefault(model, {})
        if description not in known:
            if len(known) == _TEMPLATES_KEPT:
                del known[next(iter(known))]
            try:
                known[description] = Template(model.handle, description)
            except ChatTemplateError:
                known[description] = None
        return known[description]
