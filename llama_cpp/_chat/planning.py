"""The reply to a conversation, for text and multimodal handlers alike."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .messages import calls_of
from .request import ChatRequest
from .templates.formats import FORMATS, Layout, guess_chat_format_from_gguf_metadata
from .templates.formatter import ChatFormatter, Jinja2ChatFormatter
from .templates.quirks import accepted_history
from .tools.generic import complete_turn, formatted, generic_turn, turn_from
from .tools.template_syntax import template_syntax_turn
from .turn import Encode, Turn, take_turn

if TYPE_CHECKING:
    from ..llama import Llama


def reply(
    llama: Llama, messages: Any, options: Mapping[str, Any], *, render: ChatFormatter, encode: Encode | None = None
) -> Any:
    """The response, or its stream.

    `options` are a handler's other keywords; those that mean nothing here go to `render`. `encode` makes the prompt
    from the rendered text and whether BOS is to be added, and by default tokenizes it.
    """
    return take_turn(llama, messages, options, functools.partial(_plan, render), encode)


def _plan(render: ChatFormatter, llama: Llama, request: ChatRequest) -> Turn:
    if isinstance(render, Jinja2ChatFormatter):
        request = replace(request, messages=accepted_history(render.template, request.messages))
    uses_tools = bool(request.functions) or any(map(calls_of, request.messages))
    if uses_tools or request.watches_reasoning:
        template = _template_of(llama, render, request)
        if template and (turn := template_syntax_turn(llama, template, request, uses_tools)):
            return turn
        if not template and (request.forced or request.choice != "required") and _prints_tools(render, request):
            # Such a program has its own way to show calls and to read them.
            request = request if request.forced else replace(request, choice="none")
            return complete_turn(llama, turn_from(llama, formatted(render, request), request), request)
    return generic_turn(llama, render, request)


def _prints_tools(render: ChatFormatter, request: ChatRequest) -> bool:
    if not request.functions or isinstance(render, Layout):
        return False
    prompt = formatted(render, request).prompt
    try:
        return prompt != formatted(render, request.without_tool_keywords()).prompt
    except (TypeError, AttributeError):
        return True  # it cannot do without them


def _template_of(llama: Llama, render: ChatFormatter, request: ChatRequest) -> Jinja2ChatFormatter | None:
    """The Jinja template that stands behind `render`, or the model's variant of it for tools."""
    default = llama.metadata.get("tokenizer.chat_template")
    for_tools = llama.metadata.get("tokenizer.chat_template.tool_use") if request.functions else None
    if isinstance(render, Jinja2ChatFormatter) and type(render).__call__ is Jinja2ChatFormatter.__call__:
        if not for_tools or render.template != default:
            return render
        return Jinja2ChatFormatter(for_tools, render.eos_token, render.bos_token, render.add_generation_prompt)
    if for_tools and render is FORMATS.get(guess_chat_format_from_gguf_metadata(llama.metadata) or ""):
        eos, bos = (
            llama._engine.model.token_text(id_) if id_ >= 0 else "" for id_ in (llama.token_eos(), llama.token_bos())
        )
        return Jinja2ChatFormatter(for_tools, eos, bos)
    return None
