"""Chooses how a turn is planned: in the template's own syntax for tools and thoughts, or in the generic form."""

from dataclasses import replace

from .._native.model import Model
from .messages import Message, calls_of
from .request import ChatRequest
from .templates.fitting import fitted
from .templates.foreign import warn_of_unprinted, with_known_roles, with_tool_messages
from .templates.formats import FORMATS, Layout, guess_chat_format_from_gguf_metadata
from .templates.formatter import ChatFormatter, TemplateFormatter
from .templates.quirks import accepted_history
from .templates.repairs import results_in_call_order
from .tools.generic import complete_turn, formatted, generic_turn, turn_from
from .turn import Turn

_PLAIN_TOOL = {"description": "a", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}


def plan_turn(render: ChatFormatter, model: Model, request: ChatRequest) -> Turn:
    def accepted(messages: list[Message]) -> list[Message]:
        return accepted_history(render.template, messages) if isinstance(render, TemplateFormatter) else messages

    if template := _template_of(model, render, request):
        # The tools' schemas have no part in which histories a template takes.
        plain = [{"name": function["name"], **_PLAIN_TOOL} for function in (request.callable or request.functions)[:1]]

        def prompt_of(history: list[Message], is_sample: bool) -> str:
            prefill = request.prefill and not is_sample
            trial = replace(request, messages=accepted(history), functions=plain, schema=None, prefill=prefill)
            turn = _plan(render, model, trial)
            turn.release()
            return turn.prompt

        messages = request.messages
        if not template._may_lose_text:
            messages = with_known_roles(with_tool_messages(template.template, messages), prompt_of)
        request = replace(request, messages=accepted(results_in_call_order(messages)))
        if _uses_tools(request):
            from .tools.template_syntax import with_thoughts_apart  # it brings `_schema`, which is slow to import

            request = replace(request, messages=with_thoughts_apart(model, template, request))
        messages = fitted(request.messages, prompt_of, only_if_refused=template._may_lose_text)
        warn_of_unprinted(template.template, messages, prompt_of)
        request = replace(request, messages=messages)
    return _plan(render, model, replace(request, messages=accepted(request.messages)))


def _uses_tools(request: ChatRequest) -> bool:
    return bool(request.functions) or any(map(calls_of, request.messages))


def _plan(render: ChatFormatter, model: Model, request: ChatRequest) -> Turn:
    uses_tools = _uses_tools(request)
    if uses_tools or request.watches_reasoning:
        from .tools.template_syntax import template_syntax_turn

        template = _template_of(model, render, request)
        if template and (turn := template_syntax_turn(model, template, request, uses_tools)):
            return turn
        if not template and (request.forced or request.choice != "required") and _prints_tools(render, request):
            # Such a program has its own way to show calls and to read them.
            request = request if request.forced else replace(request, choice="none")
            return complete_turn(model, turn_from(model, formatted(render, request), request), request)
    return generic_turn(model, render, request)


def _prints_tools(render: ChatFormatter, request: ChatRequest) -> bool:
    if not request.functions or isinstance(render, Layout):
        return False
    prompt = formatted(render, request).prompt
    try:
        return prompt != formatted(render, request.without_tool_keywords()).prompt
    except (TypeError, AttributeError):
        return True  # it cannot do without them


def _template_of(model: Model, render: ChatFormatter, request: ChatRequest) -> TemplateFormatter | None:
    """The Jinja template that stands behind `render`, or the model's variant of it for tools."""
    default = model.metadata.get("tokenizer.chat_template")
    for_tools = model.metadata.get("tokenizer.chat_template.tool_use") if request.functions else None
    if isinstance(render, TemplateFormatter) and not render._renders_its_own_way:
        if not for_tools or render.template != default:
            return render
        return TemplateFormatter(for_tools, render.eos_token, render.bos_token, render.add_generation_prompt)
    if for_tools and render is FORMATS.get(guess_chat_format_from_gguf_metadata(model.metadata) or ""):
        return TemplateFormatter(for_tools, model.token_text(model.eos), model.token_text(model.bos))
    return None
