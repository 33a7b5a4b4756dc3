"""A turn whose prompt a chat formatter writes, with a generic form of tool calls if it knows none."""

import secrets
from dataclasses import replace

from ..._errors import ChatTemplateError
from ..._native.grammar import Grammar
from ..._native.model import Model
from ..messages import Message, text_of, to_json, with_text
from ..request import ChatRequest, arguments_gbnf
from ..templates.formatter import ChatFormatter, ChatFormatterResponse, StopAtTokens
from ..templates.repairs import calls_as_text
from ..turn import Turn, tokens_among
from .dialect import GENERIC, Dialect
from .thinking import Thinking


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


def complete_turn(model: Model, turn: Turn, request: ChatRequest, dialect: Dialect = GENERIC, begun: str = "") -> Turn:
    """Give the turn the grammar and the parser that the request's tools and reasoning options need.

    `begun` is the part of a reply that the prompt holds already.
    """
    thinking = Thinking.of(turn.prompt, request.completion)
    if request.forced:
        turn.forced = request.forced
        turn.options["grammar"] = Grammar(arguments_gbnf(request.callable[0]))
        return turn
    if request.callable:
        begun = dialect.begun_call(text_of(request.messages[-1])) if request.prefill else begun
        may_think = not begun and (thinking.opened or request.watches_reasoning)
        turn.options["grammar"] = replace(dialect.grammar(request, thinking if may_think else None), prefill=begun)
        turn.parse = thinking.around(dialect.parser(request, begun), split=request.split_reasoning)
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
        request = replace(request, messages=calls_as_text(request.messages))
    if request.callable and not request.forced:
        # The formatter must not list the tools a second time, with another way to call them.
        request = request.without_tool_keywords()
        request = replace(request, messages=with_instructions(render, request, _instructions(request)))
    return complete_turn(model, turn_from(model, formatted(render, request), request), request)


def _instructions(request: ChatRequest) -> str:
    """Small models are sensitive to every word of this. `tests.benchmarks.tool_tasks` measures a change."""
    how = "To call a tool, write:\n" + GENERIC.write("the tool's name", "its arguments as JSON")
    if request.choice != "auto":
        return f"{describe_tools(request)}\n\n{how}\nYou must call a tool now."
    has_role = any(message["role"] == "system" for message in request.messages[:1])
    return (
        f"{'' if has_role else 'You are a helpful assistant. '}Answer in words, from what you know. "
        f"Only when the user needs something that one of these tools provides, call it:\n{_listing(request)}\n\n{how}\n"
        "The result of the call comes back in <tool_response> tags. Never repeat a call. "
        "When you have the results that you need, give the answer in words."
    )


def describe_tools(request: ChatRequest) -> str:
    return f"You can call these tools:\n{_listing(request)}"


def _listing(request: ChatRequest) -> str:
    return "\n".join(to_json(function, "tools") for function in request.functions)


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
