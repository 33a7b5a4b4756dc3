"""Stop strings beside tools: they end words and thoughts, and never a call."""

import pytest

from llama_cpp import LlamaError
from llama_cpp.llama_chat_format import get_chat_completion_handler
from tests.chat.support import QUESTION, TOOLS, ZURICH, Script, calls, load, named, say, say_both_ways
from tests.chat.test_template_tools import CITY, HERMES

QWEN = {"template": "Qwen-Qwen2.5-7B-Instruct"}
STOPS = ["rich", "\n", "_"]


@pytest.mark.parametrize(
    ("form", "tool_choice", "script"),
    [
        (QWEN, "auto", HERMES),
        (QWEN, "required", HERMES),
        (QWEN, named("get_weather"), HERMES),
        ({}, "auto", HERMES),
        ({}, named("get_weather"), CITY),
        ({"chat_format": "chatml-function-calling"}, "auto", f"functions.get_weather:\n{CITY}"),
        ({"chat_format": "functionary"}, "auto", f" to=functions.get_weather:\n{CITY}"),
    ],
    ids=range(7),
)
def test_a_stop_inside_a_call_does_not_cut_it(form, tool_choice, script):
    with load(**form) as llm:
        choice = say_both_ways(llm, script, tools=TOOLS, tool_choice=tool_choice, stop=STOPS)
    assert (calls(choice), choice["finish_reason"]) == ([ZURICH], "tool_calls")


def test_nor_does_the_stop_of_a_format():
    with load(chat_format="open-orca") as llm:
        choice = say_both_ways(llm, HERMES.replace("Zürich", "User"), tools=TOOLS)
        assert calls(choice) == [("get_weather", {"city": "User"})]
        assert say_both_ways(llm, "Fine. User: and", tools=TOOLS)["message"]["content"] == "Fine. "


@pytest.mark.parametrize("form", [{}, QWEN, {**QWEN, "n_parallel": 2}], ids=str)
def test_a_stop_in_words_or_thoughts_ends_the_reply_there(form):
    options = {"tools": TOOLS, "stop": ["Seen:", "\n"], "reasoning_format": "auto"}
    with load(**form) as llm:
        choice = say_both_ways(llm, f"Se Seen: rain.{HERMES}", **options)
        assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": "Se "}, "stop")
        usage = say(llm, f"Se Seen: rain.{HERMES}", **options)["usage"]
        assert usage["completion_tokens"] == len(llm.tokenize(b"Se Seen:", False))
        assert say_both_ways(llm, "Rain.\n", **options)["message"]["content"] == "Rain."
        choice = say_both_ways(llm, f"Wait.\n{HERMES}", **options)
        assert (choice["message"]["content"], calls(choice)) == ("Wait.", [ZURICH])
        message = say_both_ways(llm, f"<think>So. Seen: rain</think>{HERMES}", **options)["message"]
        assert message == {"role": "assistant", "content": "", "reasoning_content": "So."}
        with pytest.raises(LlamaError, match="stop must be"):
            say(llm, "", tools=TOOLS, stop=[1])


@pytest.mark.parametrize(("tool_choice", "script"), [("auto", HERMES), (named("get_weather"), CITY)], ids=range(2))
def test_a_call_that_a_criterion_cuts_is_not_reported_as_whole(tool_choice, script):
    def ask(**options):
        hooks = {"logits_processor": [Script(llm, script)], "stopping_criteria": [inside_the_city]}
        return get_chat_completion_handler("chatml")(
            llama=llm, messages=QUESTION, tools=TOOLS, tool_choice=tool_choice, **hooks, **options
        )

    def inside_the_city(ids, logits):
        return llm.detokenize(ids[-8:].tolist()).endswith(b'"Z')

    with load() as llm:
        for response in (ask(), list(ask(stream=True))[-1]):
            assert response["choices"][0]["finish_reason"] == "stop"
