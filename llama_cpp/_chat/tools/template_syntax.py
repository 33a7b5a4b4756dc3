"""A turn through llama.cpp's chat code, for templates that know tool calls or thinking."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from ..._errors import ChatTemplateError, GrammarError
from ..._native.chat import Applied, Template, template_for
from ..._native.grammar import Grammar
from ..._native.model import Model
from ..._native.sampler import Sampler
from ..._native.sampling_options import SamplingOptions
from ..messages import Message, as_json, is_text, parts_of, text_of, without_thought_parts
from ..request import ChatRequest
from ..templates.formatter import TemplateFormatter
from ..templates.jinja import prints_thought_parts
from ..templates.quirks import python_words, repaired_source
from ..turn import Turn, tokens_among
from . import gbnf, template_grammar
from .argument_types import ArgumentTypes
from .dialect import Dialect
from .generic import complete_turn, describe_tools, formatted, turn_from, with_instructions
from .parsed import ParsedCall, ParsedReply, Parser
from .template_inputs import template_inputs
from .thinking import Thinking

_FUNCTIONARY = Dialect(">>>", "\n", separator=" ", opener=">>>all\n", switch=">>>")
# Headers that have named a message's recipient, so that it cannot be a call.
_TO_THE_USER = (_FUNCTIONARY.opener, "to=user<|message|>")


def with_thoughts_apart(model: Model, formatter: TemplateFormatter, request: ChatRequest) -> list[Message]:
    """The history with its thoughts where templates look for them, whichever `reasoning_format` it was made under."""
    template = template_for(model, repaired_source(formatter.template), formatter.bos_token)
    thinking = _thinking(template.sample) if template and template.sample else None
    if not thinking:
        return request.messages

    def apart(message: Message) -> Message:
        if message["role"] != "assistant":
            knows_parts = prints_thought_parts(formatter.template, message["role"])
            return without_thought_parts(message, thinking.start, thinking.ends[0]) if knows_parts else message
        if "reasoning_content" in message or not all(map(is_text, parts_of(message) or ())):
            return message
        text = text_of(message)
        tagged = replace(thinking, opened=False) if text.lstrip().startswith(thinking.start) else thinking
        thoughts, answer = tagged.split(text, True)
        if thinking.ends[0] not in text or not thoughts.strip():
            return message
        return {**message, "content": answer, "reasoning_content": thoughts.strip()}

    kept = len(request.messages) - request.prefill
    return [*map(apart, request.messages[:kept]), *request.messages[kept:]]


def template_syntax_turn(
    model: Model, formatter: TemplateFormatter, request: ChatRequest, uses_tools: bool
) -> Turn | None:
    """None if the template has nothing to offer this request."""
    template = template_for(model, repaired_source(formatter.template), formatter.bos_token)
    if template is None:
        return None
    if uses_tools and not template.writes_calls and not (request.callable and template.lists_tools):
        return None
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
        applied = _apply(template, formatter, request, choice, schema)
        parsers.callback(applied.parser.close)
        return replace(applied, grammar=template_grammar.for_answer(applied.grammar, schema)) if schema else applied

    schema = None
    if request.schema is not None and request.choice != "required":
        schema = as_json(request.schema or {"type": "object"}, "response_format")
    calls_or_json = bool(request.callable) and schema is not None
    thinks_before_json = schema is not None and request.watches_reasoning
    if request.callable:
        applied = apply("required" if calls_or_json else request.choice)
        if not applied.grammar and not apply("required").grammar:
            return None  # llama.cpp cannot tell how this template's model writes a call
        if applied.generation_prompt.endswith(">>>") and not request.prefill:
            return _functionary_turn(model, Turn(applied.prompt, False, _ends(formatter)), request)
        if applied.grammar:
            applied = replace(applied, grammar=template_grammar.for_calls(applied, request.callable))
    else:
        applied = apply("none", schema if thinks_before_json else None)
    if request.prefill and request.choice == "required":
        words = text_of(request.messages[-1])
        cue = applied.generation_prompt.removesuffix(words)
        has_room = not cue.endswith(_TO_THE_USER)
        if has_room and not _begins(model, applied):
            # This family's grammar for a required call has no place for words, but its parser may read them.
            applied = replace(applied, generation_prompt=cue, parser=apply("auto").parser)
            has_room = _begins(model, applied) and (
                not words.strip() or any((applied.parse("", (), False) or {}).values())
            )
        if not has_room:  # the call goes into a message of its own
            return _plan(model, template, formatter, replace(request, prefill=False), uses_tools, parsers)
    thinking = _thinking(applied)
    if not uses_tools and not thinking:
        return None

    turn = Turn(applied.prompt, False, _ends(formatter))
    if not uses_tools and not request.prefill:
        # Asking for the reasoning apart must not change the prompt.
        usual = turn_from(model, formatted(formatter, request), request)
        turn = usual if usual.prompt.endswith(applied.generation_prompt) else turn
    if not request.callable and not thinks_before_json:
        if schema is not None:
            turn.options["grammar"] = request.answer_grammar()
        if not request.watches_reasoning or turn.options.get("grammar") or request.completion.get("grammar"):
            return turn

    grammar, parse = applied.grammar, _parser(applied, thinking, request, formatter.template)
    if calls_or_json:
        answer = apply("none", schema)
        grammar = (
            "root ::= calls | answer\n" + gbnf.embedded(grammar, "calls") + gbnf.embedded(answer.grammar, "answer")
        )
        parse = _calls_or_answer(parse, _parser(answer, thinking, request, formatter.template))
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


def _ends(formatter: TemplateFormatter) -> list[str]:
    return [formatter.eos_token] if formatter.eos_token else []


def _functionary_turn(model: Model, turn: Turn, request: ChatRequest) -> Turn:
    """For version 3.2, whose first call llama.cpp's grammar misses: the mark that opens it is in the prompt."""
    if request.forced:
        turn.prompt += request.forced + _FUNCTIONARY.after_name
    return complete_turn(model, turn, request, _FUNCTIONARY, _FUNCTIONARY.before_name)


def _apply(
    template: Template, formatter: TemplateFormatter, request: ChatRequest, choice: str, schema: dict[str, Any] | None
) -> Applied:
    """A template that fails on the tools gets them in plainer forms."""
    syntax = template.sample.syntax if template.sample else "tags"

    def attempt(request: ChatRequest, strict: bool, in_words: Sequence[str] = ()) -> Applied:
        inputs = template_inputs(formatter, request, choice, schema, syntax, strict, in_words)
        applied = template.apply(inputs.json)
        return replace(applied, prompt=inputs.restored(applied.prompt))

    def is_refused(function: dict[str, Any]) -> bool:
        alone = replace(request, messages=[{"role": "user", "content": "a"}], functions=[function], prefill=False)
        with suppress(ChatTemplateError):
            attempt(replace(alone, forced=None, allowed=None), True).parser.close()
            return False
        return True

    if not request.functions:
        return attempt(request, False)
    with suppress(ChatTemplateError):
        return attempt(request, False)
    try:
        return attempt(request, True)
    except ChatTemplateError:
        if not (refused := [function["name"] for function in request.functions if is_refused(function)]):
            raise
    return attempt(request, True, refused)


def _begins(model: Model, applied: Applied) -> bool:
    """Whether the grammar admits the end of the prompt."""
    grammar = Grammar(applied.grammar, prefill=applied.generation_prompt)
    with suppress(GrammarError), closing(Sampler(model, SamplingOptions(grammar=grammar))):
        return True
    return False


def _thinking(applied: Applied) -> Thinking | None:
    if not applied.thinking_start or not applied.thinking_ends:
        return None
    start, end = applied.thinking_start, applied.thinking_ends[0].strip()
    return Thinking(start, (end,), applied.generation_prompt.rfind(start) > applied.generation_prompt.rfind(end))


def _parser(applied: Applied, thinking: Thinking | None, request: ChatRequest, source: str) -> Parser:
    split = request.split_reasoning
    before = (applied.parse("", (), False) if request.prefill else None) or {"content": "", "reasoning": ""}
    in_bare_text = request.callable if applied.syntax in ("tags", "xml") else ()
    types = ArgumentTypes(
        in_bare_text,
        only_never_text=template_grammar.notation_of(applied).says_type,
        python_words=python_words(source) if in_bare_text else (),
    )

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
            [
                ParsedCall(c["name"], types.apply(c["name"], c["arguments"]), c["id"] if c["name"] in c["id"] else "")
                for c in message["calls"]
            ],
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
