"""Steering a model through a scripted reply, and reading what it was asked and what it said."""

import json
import os
import re
from pathlib import Path
from unittest import mock

from llama_cpp import Llama
from tests.support import models

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "The sum of two numbers",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
        },
    },
}
TOOLS = [WEATHER, ADD]
QUESTION = [{"role": "user", "content": "Weather in Zürich?"}]
ZURICH = ("get_weather", {"city": "Zürich"})
SUM = ("add", {"a": 1, "b": 2})


def named(name):
    return {"type": "function", "function": {"name": name}}


def source(template):
    return Path(models.template(template)).read_text(encoding="utf-8")


def load(path=None, template=None, **options):
    if template:
        options["chat_template"] = source(template)
    return Llama(path or models.tiny(), **{"n_ctx": 4096, "n_threads": 1, "verbose": False, **options})


def write_model(path, markers):
    """A tiny model in whose vocabulary `markers` are control tokens, as in the models that use them."""
    from tests.support import tiny_text

    tokens = list(dict.fromkeys([*tiny_text.CONTROL_TOKENS, *markers]))
    with mock.patch.object(tiny_text, "CONTROL_TOKENS", tokens):
        tiny_text.write_llama(path, 1)
    return str(path)


class Script:
    """Makes the model want to say `text` and then stop. A grammar can still overrule it."""

    def __init__(self, llm, text):
        self.tokens = [*llm._model.tokenize(text.encode(), False, True), llm.token_eos()]
        self.start = None

    def __call__(self, input_ids, scores):
        if self.start is None:
            self.start = len(input_ids)
        scores[self.tokens[min(len(input_ids) - self.start, len(self.tokens) - 1)]] += 1000
        return scores


def say(llm, text, messages=QUESTION, **options):
    options = {"temperature": 0, "max_tokens": 400, **options}
    return llm.create_chat_completion(messages, logits_processor=[Script(llm, text)], **options)


def gathered(chunks):
    """A stream put together as OpenAI's clients do it: every string field of a delta is appended."""
    message, calls, endings = {}, [], []
    for chunk in chunks:
        (choice,) = chunk["choices"]
        endings.append(choice["finish_reason"])
        for key in ("role", "content", "reasoning_content"):
            if choice["delta"].get(key):
                message[key] = message.get(key, "") + choice["delta"][key]
        for delta in choice["delta"].get("tool_calls") or ():
            if delta["index"] == len(calls):
                calls.append({"id": delta["id"], "type": delta["type"], "function": dict(delta["function"])})
            else:
                assert delta.keys() == {"index", "function"}
                assert delta["function"].keys() == {"arguments"}
                calls[delta["index"]]["function"]["arguments"] += delta["function"]["arguments"]
    assert not any(endings[:-1])
    return {"message": {**message, "tool_calls": calls}, "finish_reason": endings[-1]}


def gist(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message.get("content") or "", message.get("reasoning_content"), functions


def say_both_ways(llm, text, messages=QUESTION, **options):
    """The plain response's choice, once the stream is seen to hold the same."""
    plain = say(llm, text, messages, **options)["choices"][0]
    streamed = gathered(say(llm, text, messages, stream=True, **options))
    assert gist(streamed) == gist(plain)
    assert streamed["finish_reason"] == plain["finish_reason"]
    return plain


def calls(choice):
    functions = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def completion_arguments(llm, messages, **options):
    """What a chat call hands to create_completion."""
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        return Llama.create_completion(llm, **arguments)

    llm.create_completion = spy
    try:
        llm.create_chat_completion(messages, max_tokens=1, **options)
    finally:
        del llm.create_completion
    return seen


def prompt_of(llm, messages, **options):
    return llm._model.detokenize(completion_arguments(llm, messages, **options)["prompt"], special=True).decode()


def planned(llm, messages, **options):
    """The prompt's text and the completion's other arguments. The model does not run."""

    def refuse(prompt, **arguments):
        raise LookupError(llm._model.detokenize(prompt, special=True).decode(), arguments)

    llm.create_completion = refuse
    try:
        llm.create_chat_completion(messages, **options)
    except LookupError as error:
        return error.args
    finally:
        del llm.create_completion


def planned_prompt(llm, messages, **options):
    return planned(llm, messages, **options)[0]


def with_results(messages, choice, result="sunny and 21 degrees"):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": result} for call in choice["message"]["tool_calls"]
    ]
    return [*messages, choice["message"], *results]


def written_call(llm, tools, name, arguments):
    """The reply with which the template says that its model makes this call."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    message = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    cue = planned_prompt(llm, QUESTION, tools=tools)
    whole = planned_prompt(llm, [*QUESTION, message], tools=tools, add_generation_prompt=False)
    cue, whole = (prompt.rpartition(QUESTION[0]["content"])[2] for prompt in (cue, whole))
    shared = os.path.commonprefix([cue, whole])  # noqa: RUF071
    return whole[len(re.sub(r"<[^<>]*$", "", shared)) :]
