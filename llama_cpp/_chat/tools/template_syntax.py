"""A turn through llama.cpp's chat code, for templates that know tool calls or thinking."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ..._errors import ChatTemplateError
from ..._native.chat import Applied, Template, template_for
from ..._native.grammar import Grammar
from ..._native.model import Model
from ..messages import as_json
from ..request import ChatRequest, arguments_gbnf, gbnf_of, parameters_of
from ..templates.formatter import TemplateFormatter
from ..templates.quirks import repaired_source
from ..turn import Turn, tokens_among
from . import gbnf, template_grammar
from .generic import describe_tools, formatted, turn_from, with_instructions
from .parsed import ParsedCall, ParsedReply, Parser
from .template_inputs import template_inputs
from .thinking import Thinking


def template_syntax_turn(
    model: Model, formatter: TemplateFormatter, request: ChatRequest, uses_tools: bool
) -> Turn | None:
    """None if the template has nothing to offer this request."""
    template = template_for(model, repaired_source(formatter.template), formatter.bos_token)
    if template is None:
        return None
    if uses_tools and not template.writes_calls and not (request.callable and template.lists_tools):
        return None
    # llama.cpp's converter knows none of our limits, so ours reads each schema first.
    for function in request.callable:
        arguments_gbnf(function)
    if request.schema:
        gbnf_of(request.schema)
    if request.callable and not template.lists_tools:
        request = replace(request, messages=with_instructions(formatter, request, describe_tools(request)))

    with ExitStack() as parsers:
        try:
            turn = _plan(model, template, formatter, request, uses_tools, parsers)
        except ChatTemplateError:
            if uses_tools:
                raise
            return None  # Jinja2 may cope, or else says why not
        if turn and turn.parse:
            turn.release = parsers.pop_all().close
        return turn


def _plan(
    model: Model,
    template: Template,
    formatter: TemplateFormatter,
    request: ChatRequest,
    uses_tools: bool,
    parsers: ExitStack,
) -> Turn | None:
    def apply(choice: str, schema: dict[str, Any] | None = None) -> Applied:
        try:
            applied = template.apply(template_inputs(formatter, request, choice, schema))
        except ChatTemplateError:
            if not request.functions:
                raise
            applied = template.apply(template_inputs(formatter, request, choice, schema, strict=True))
        parsers.callback(applied.parser.close)
        if schema:
            return replace(applied, grammar=template_grammar.for_answer(applied.grammar, schema))
        parameters = [parameters_of(function) for function in request.callable]
        return (
            replace(applied, grammar=template_grammar.for_calls(applied.grammar, parameters)) if parameters else applied
        )

    schema = None
    if request.schema is not None and request.choice != "required":
        schema = as_json(request.schema or {"type": "object"}, "response_format")
    calls_or_json = bool(request.callable) and schema is not None
    thinks_before_json = schema is not None and request.watches_reasoning
    if request.callable:
        applied = apply("required" if calls_or_json else request.choice)
        if not applied.grammar and not apply("required").grammar:
            return None  # llama.cpp cannot tell how this template's model writes a call
    else:
        applied = apply("none", schema if thinks_before_json else None)
    thinking = _thinking(applied)
    if not uses_tools and not thinking:
        return None

    turn = Turn(applied.prompt, False, [formatter.eos_token] if formatter.eos_token else [])
    if not uses_tools and not request.prefill:
        # Asking for the reasoning apart must not change the prompt.
        usual = turn_from(model, formatted(formatter, request), request)
        turn = usual if usual.prompt.endswith(applied.generation_prompt) else turn
    if not request.callable and not thinks_before_json:
        if schema is not None:
            turn.options["grammar"] = request.answer_grammar()
        if not request.watches_reasoning or turn.options.get("grammar") or request.completion.get("grammar"):
            return turn

    grammar, parse = applied.grammar, _parser(applied, thinking, request)
    if calls_or_json:
        answer = apply("none", schema)
        grammar = (
            "root ::= calls | answer\n" + gbnf.embedded(grammar, "calls") + gbnf.embedded(answer.grammar, "answer")
        )
        parse = _calls_or_answer(parse, _parser(answer, thinking, request))
    if grammar:
        turn.options["grammar"] = Grammar(grammar, "root", tuple(applied.triggers), prefill=applied.generation_prompt)
    if thinking:
        options = thinking.sampler_options() | {"reasoning_end": tuple(applied.thinking_ends)}
        turn.options.update({name: request.completion.get(name) or value for name, value in options.items()})
    elif request.watches_reasoning and (applied.triggers or not grammar):
        thinking = Thinking.of(turn.prompt, request.completion)
        turn.options.update(thinking.sampler_options())
        parse = thinking.around(parse, split=request.split_reasoning)
    if request.callable or request.split_reasoning or grammar:
        turn.parse = parse
    turn.stop = [*(turn.stop or ()), *applied.stops]
    tags = (thinking.start, *thinking.ends) if thinking else ()
    turn.visible_tokens = tokens_among(model, *applied.markers, applied.thinking_start, *applied.thinking_ends, *tags)
    return turn


def _thinking(applied: Applied) -> Thinking | None:
    if not applied.thinking_start or not applied.thinking_ends:
        return None
    start, end = applied.thinking_start, applied.thinking_ends[0].strip()
    return Thinking(start, (end,), applied.generation_prompt.rfind(start) > applied.generation_prompt.rfind(end))


def _parser(applied: Applied, thinking: Thinking | None, request: ChatRequest) -> Parser:
    split = request.split_reasoning
    before = (applied.parse("", (), False) if request.prefill else None) or {"content": "", "reasoning": ""}

    def parse(text: str, tokens: Sequence[int], final: bool) -> ParsedReply:
        message = applied.parse(text, tokens, final)
        if message is None and not final:
            return ParsedReply()
        if message is None or (final and not any(message.values()) and not _only_thought(text, thinking)):
            thoughts, answer = thinking.split(text, final) if thinking and split else ("", text)
            return ParsedReply(answer if request.prefill else answer.lstrip(), thoughts)
        reply = ParsedReply(
            message["content"].removeprefix(before["content"]),
            message["reasoning"].removeprefix(before["reasoning"]),
            # Only an id that names its function (Kimi's) means something. The template may refuse any other.
            [ParsedCall(c["name"], c["arguments"], c["id"] if c["name"] in c["id"] else "") for c in message["calls"]],
        )
        return reply if split or not thinking else thinking.left_in_content(text, reply)

    return parse


def _only_thought(text: str, thinking: Thinking | None) -> bool:
    return thinking is not None and not thinking.split(text, True)[1]


def _calls_or_answer(parse_calls: Parser, parse_answer: Parser) -> Parser:
    def parse(text: str, tokens: Sequence[int], final: bool) -> ParsedReply:
        reply = parse_calls(text, tokens, final)
        if reply.calls:
            return reply
        # Some models write a call as bare JSON, so what looks like the answer waits until it is certain.
        return parse_answer(text, tokens, final) if final else ParsedReply(reasoning=reply.reasoning)

    return parse
