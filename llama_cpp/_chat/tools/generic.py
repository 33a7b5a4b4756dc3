"""A turn whose prompt a chat formatter writes, with a generic form of tool calls if it knows none."""

import secrets
from dataclasses import replace
from typing import Any

from ..._errors import ChatTemplateError
from ..._native.grammar import Grammar
from ..._native.model import Model
from ..messages import RESULT_ROLES, Message, calls_of, text_of, to_json, with_text
from ..request import ChatRequest, arguments_gbnf
from ..templates.formatter import ChatFormatter, ChatFormatterResponse, StopAtTokens
from ..turn import Turn, tokens_among
from .dialect import Dialect
from .thinking import Thinking

# The form that most open models have met in training.
GENERIC = Dialect('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", switch="<tool_call>")


def formatted(render: ChatFormatter, request: ChatRequest) -> ChatFormatterResponse:
    keywords = {**request.tool_keywords, **request.variables}
    if not request.prefill:
        return render(messages=request.messages, **keywords)
    # Only the formatter knows how an answer opens: let it write one, and cut that off where its text ends.
    *earlier, last = request.messages
    end = secrets.token_hex(8)
    result = render(messages=[*earlier, with_text(last, after=end)], **keywords)
    prompt, found, _ = result.prompt.partition(end)
    if not found:
        raise ChatTemplateError("This chat format leaves out the last message, so assistant_prefill cannot work.")
    return replace(result, prompt=prompt)


def turn_from(model: Model, result: ChatFormatterResponse, request: ChatRequest) -> Turn:
    """A turn that answers in words, or as `response_format` says."""
    turn = Turn(result.prompt, not result.added_special, result.stop)
    covered = {model.eos}  # it ends every completion anyway
    criteria = result.stopping_criteria or ()
    turn.criteria = [c for c in criteria if not (isinstance(c, StopAtTokens) and covered >= {*c.ids})]
    if request.schema is not None:
        turn.options["grammar"] = request.answer_grammar()
    return turn


def complete_turn(model: Model, turn: Turn, request: ChatRequest, dialect: Dialect = GENERIC) -> Turn:
    """Give the turn the grammar and the parser that the request's tools and reasoning options need."""
    thinking = Thinking.of(turn.prompt, request.completion)
    if request.forced:
        turn.forced = request.forced
        turn.options["grammar"] = Grammar(arguments_gbnf(request.callable[0]))
        return turn
    if request.callable:
        may_think = thinking.opened or request.watches_reasoning
        turn.options["grammar"] = dialect.grammar(request, thinking if may_think else None)
        turn.parse = thinking.around(dialect.parser(request), split=request.split_reasoning)
        markers = dialect.write("a", "{}"), dialect.opener, dialect.separator or "", dialect.ending
        turn.visible_tokens = tokens_among(model, *markers)
    elif request.schema is not None or request.completion.get("grammar") is not None:
        return turn  # the grammar leaves no room for thinking
    elif request.split_reasoning:
        turn.parse = thinking.around(None, split=True)
    if request.watches_reasoning:
        turn.options.update(thinking.sampler_options())
        turn.visible_tokens |= tokens_among(model, thinking.start, *thinking.ends)
    return turn


def generic_turn(model: Model, render: ChatFormatter, request: ChatRequest) -> Turn:
    if request.functions:
        request = replace(request, messages=_calls_as_text(request.messages))
    if request.callable and not request.forced:
        # The formatter must not list the tools a second time, with another way to call them.
        request = request.without_tool_keywords()
        example = GENERIC.write("the tool's name", "its arguments as JSON")
        rule = "Answer in words when no tool is needed." if request.choice == "auto" else "You must call a tool now."
        instructions = f"{describe_tools(request)}\n\nTo call a tool, write:\n{example}\n{rule}"
        request = replace(request, messages=with_instructions(render, request, instructions))
    return complete_turn(model, turn_from(model, formatted(render, request), request), request)


def describe_tools(request: ChatRequest) -> str:
    listing = "\n".join(to_json(function, "tools") for function in request.functions)
    return f"You can call these tools:\n{listing}"


def with_instructions(render: ChatFormatter, request: ChatRequest, instructions: str) -> list[Message]:
    """The messages with `instructions` in the system message or, if the format has none, in the user's first."""
    system: Message = {"role": "system", "content": instructions}
    probe = replace(request, messages=[system, {"role": "user", "content": "a"}], prefill=False)
    try:
        shown = instructions in formatted(render, probe).prompt
    except ChatTemplateError:
        shown = False
    messages = list(request.messages)
    if shown and messages and messages[0]["role"] == "system":
        return [with_text(messages[0], after=f"\n\n{instructions}"), *messages[1:]]
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if shown or first is None:
        return [system, *messages]
    messages[first] = with_text(messages[first], before=f"{instructions}\n\n")
    return messages


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """The history with only the roles and fields that every format knows."""
    plain: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] in RESULT_ROLES
        if is_result:
            message = with_text(message, before="<tool_response>\n", after="\n</tool_response>")
            message = {"role": "user", "content": message["content"]}
        elif calls := calls_of(message):
            lines = [text_of(message), *(GENERIC.write(call["name"], call["arguments"]) for call in calls)]
            message = {"role": message["role"], "content": "\n".join(filter(None, lines))}
        previous: Any = plain[-1]["content"] if after_result else None
        if message["role"] == "user" and isinstance(previous, str):  # some templates insist that roles alternate
            plain[-1] = with_text(message, before=f"{previous}\n")
        else:
            plain.append(message)
        after_result = is_result
    return plain
