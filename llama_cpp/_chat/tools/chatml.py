"""The format "chatml-function-calling": ChatML whose assistant begins with `message:` or `functions.NAME:`."""

from dataclasses import replace
from typing import Any

from ..._native.model import Model
from ..messages import RESULT_ROLES, calls_of, text_of
from ..request import ChatRequest
from ..templates.formatter import ChatFormatterResponse
from ..turn import Turn
from .dialect import Dialect
from .generic import complete_turn, formatted, turn_from

_DIALECT = Dialect("functions.", ":\n", opener="message:\n")
_EXAMPLE = _DIALECT.write("<function_name>", '{ "arg1": "value1", "arg2": "value2" }')
_RULES = (
    "\n\nYou can respond to users messages with either a single message or one or more function calls."
    "\n\nTo respond with a message begin the message with 'message:', use the following format:"
    "\n\nmessage:\n<message>"
    "\n\nTo respond with one or more function calls begin the message with 'functions.<function_name>:', "
    f"use the following format:\n\n{_EXAMPLE}\n{_EXAMPLE}"
)


def _instructions(request: ChatRequest) -> str:
    from jinja2.utils import htmlsafe_json_dumps

    listing = "".join(
        f"\n{_DIALECT.write(f['name'], str(htmlsafe_json_dumps(f.get('parameters', {}), sort_keys=True)))}\n"
        for f in request.functions
    )
    return f"\n\nYou have access to the following functions:\n{listing}{_RULES}"


def plan(model: Model, request: ChatRequest) -> Turn:
    instructions = _instructions(request) if request.callable else ""

    def render(messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        if instructions and not request.forced and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": ""}, *messages]
        turns = []
        for message in messages:
            role, text = message["role"], text_of(message)
            if role == "system":
                text += instructions
            elif role == "assistant":
                words = [_DIALECT.opener + text if instructions else text] if text else []
                text = "\n".join(words + [_DIALECT.write(c["name"], c["arguments"]) for c in calls_of(message)])
            turns.append(f"<|im_start|>{'tool' if role in RESULT_ROLES else role}\n{text}<|im_end|>\n")
        cue = "<|im_start|>assistant\n" if kwargs.get("add_generation_prompt", True) else ""
        return ChatFormatterResponse("".join(turns) + cue, "<|im_end|>")

    turn = turn_from(model, formatted(render, request), request)
    if request.forced:
        turn.prompt += _DIALECT.write(request.forced, "")
    elif request.prefill and request.choice == "required":
        turn.prompt += "\n"
    elif request.prefill:
        request = replace(request, choice="none")  # the message has begun, and no call can follow one
    turn.legacy = True
    return complete_turn(model, turn, request, _DIALECT)
