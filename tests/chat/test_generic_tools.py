"""Tool calls where the template knows none, and in the formats that have a way of their own."""

import json

import jsonschema
import pytest

from llama_cpp import LlamaError
from llama_cpp.llama_chat_format import (
    CHATML_CHAT_TEMPLATE,
    ChatFormatterResponse,
    chat_formatter_to_chat_completion_handler,
)
from llama_cpp.llama_tokenizer import LlamaTokenizer
from tests.chat.support import (
    ADD,
    QUESTION,
    SUM,
    TOOLS,
    WEATHER,
    ZURICH,
    calls,
    gathered,
    gist,
    load,
    named,
    prompt_of,
    say,
    say_both_ways,
    source,
    with_results,
    write_model,
)
from tests.chat.test_template_tools import CITY, HERMES, HERMES_SUM, NUMBERS
from tests.support import models


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"template": "google-gemma-2-2b-it"},
        *({"chat_format": name} for name in ("chatml", "llama-3", "mistral-instruct", "vicuna")),
    ],
    ids=str,
)
def test_the_generic_form(options):
    with load(**options) as llm:
        assert "The sum of two numbers" in prompt_of(llm, QUESTION, tools=TOOLS)
        choice = say_both_ways(llm, f"Let me see.\n{HERMES}{HERMES_SUM}", tools=TOOLS)
        assert (choice["message"]["content"], calls(choice)) == ("Let me see.", [ZURICH, SUM])
        assert choice["finish_reason"] == "tool_calls"

        history = with_results(QUESTION, choice)
        prompt = prompt_of(llm, history, tools=TOOLS)
        assert HERMES in prompt
        assert prompt.count("sunny and 21 degrees") == 2
        choice = say_both_ways(llm, "It is <b>sunny</b> <<tool", history, tools=TOOLS)
        assert choice["message"] == {"role": "assistant", "content": "It is <b>sunny</b> <<tool"}


@pytest.mark.parametrize("rambling", ["\nThe result is sunny.", "\n<tool_response>\nSunny", "\n\n<b>Sunny</b>"])
def test_going_on_after_a_call_does_not_become_another_call(rambling):
    with load() as llm:
        choice = say_both_ways(llm, HERMES.rstrip() + rambling, tools=TOOLS)
    assert (calls(choice), choice["message"]["content"], choice["finish_reason"]) == ([ZURICH], None, "tool_calls")


def test_the_generic_grammar_holds_each_tool_to_its_own_schema(tmp_path):
    def tool(name, value):
        parameters = {"properties": {"x": {"$ref": "#/$defs/X"}}, "required": ["x"], "$defs": {"X": {"const": value}}}
        return {"type": "function", "function": {"name": name, "parameters": {"type": "object", **parameters}}}

    with load(write_model(tmp_path / "model.gguf", ["<tool_call>", "</tool_call>"])) as llm:
        for name, value in [("one", "root"), ("two", "]\\")]:
            script = f'<<tool_call>\n{{"name": "{name}", "arguments": {{"x": "none"}}}}\n</tool_call>'
            options = {"tools": [tool("one", "root"), tool("two", "]\\")], "parallel_tool_calls": False}
            assert calls(say_both_ways(llm, script, **options)) == [(name, {"x": value})]


def test_generic_tools_with_thoughts_or_a_schema():
    with load() as llm:
        choice = say_both_ways(llm, f"<think>A <tool_call>?</think>\n{HERMES}", tools=TOOLS, reasoning_format="auto")
        assert (choice["message"]["reasoning_content"], calls(choice)) == ("A <tool_call>?", [ZURICH])
        options = {"tools": TOOLS, "response_format": {"type": "json_object", "schema": {"const": [1]}}}
        assert calls(say_both_ways(llm, HERMES, **options)) == [ZURICH]
        assert json.loads(say_both_ways(llm, "[2]", **options)["message"]["content"]) == [1]


def test_a_forced_tool_is_named_in_the_first_delta_only():
    with load() as llm:
        choice = say_both_ways(llm, CITY, tools=TOOLS, tool_choice=named("get_weather"))
        assert calls(choice) == [ZURICH]
        for options in ({"tools": TOOLS, "tool_choice": "get_weather"}, {"tools": TOOLS, "tool_choice": WEATHER}):
            assert calls(say(llm, CITY, **options)["choices"][0]) == [ZURICH]
        chunks = say(llm, CITY, functions=[WEATHER["function"]], function_call={"name": "get_weather"}, stream=True)
        legacy = [call for chunk in chunks if (call := chunk["choices"][0]["delta"]["function_call"])]
    assert "".join(call.get("name", "") for call in legacy) == "get_weather"
    assert "".join(call["arguments"] for call in legacy) == CITY


def test_a_guessed_format_takes_the_models_template_for_tools():
    with load(chat_format="chatml") as llm:
        llm.metadata["tokenizer.chat_template"] = CHATML_CHAT_TEMPLATE
        llm.metadata["tokenizer.chat_template.tool_use"] = source("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use")
        assert "You are a function calling AI model" in prompt_of(llm, QUESTION, tools=TOOLS)
        assert calls(say_both_ways(llm, HERMES, tools=TOOLS)) == [ZURICH]


def test_a_programs_formatter_that_prints_tools_reads_the_calls_itself():
    def formatter(messages, tools=None, **kwargs):
        return ChatFormatterResponse(f"{len(tools or ())} tools")

    with load(chat_handler=chat_formatter_to_chat_completion_handler(formatter)) as llm:
        assert prompt_of(llm, QUESTION, tools=TOOLS).endswith("2 tools")
        assert say(llm, HERMES, tools=TOOLS)["choices"][0]["message"]["content"] == HERMES


@pytest.mark.parametrize(
    "form", [{}, {"chat_format": "chatml-function-calling"}, {"template": "Qwen-Qwen2.5-7B-Instruct"}], ids=str
)
def test_an_unscripted_agent_loop(form):
    messages = [{"role": "user", "content": "What is 17 plus 25?"}]
    options = {"tools": [ADD], "temperature": 0, "max_tokens": 60}
    with load(models.smollm(), n_threads=2, **form) as llm:
        forcing = {"tool_choice": "required", "parallel_tool_calls": False, **options}
        choice = llm.create_chat_completion(messages, **forcing)["choices"][0]
        assert gist(gathered(llm.create_chat_completion(messages, stream=True, **forcing))) == gist(choice)
        ((name, arguments),) = calls(choice)
        assert (name, choice["finish_reason"]) == ("add", "tool_calls")
        jsonschema.validate(arguments, ADD["function"]["parameters"])
        messages = with_results(messages, choice, "The result is 4711.")
        answer = llm.create_chat_completion(messages, tool_choice="none", **options)["choices"][0]
    assert "4711" in answer["message"]["content"]


def test_chatml_function_calling():
    with load(chat_format="chatml-function-calling") as llm:
        script = f"functions.get_weather:\n{CITY}\nfunctions.add:\n{NUMBERS}"
        for tool_choice in (None, "auto", "required"):
            choice = say_both_ways(llm, script, tools=TOOLS, tool_choice=tool_choice)
            assert calls(choice) == [ZURICH, SUM]
        assert choice["message"]["function_call"]["name"] == "get_weather"

        history = with_results(QUESTION, choice, "It's <fine>")
        prompt = prompt_of(llm, history, tools=TOOLS)
        assert f"assistant\n{script}<|im_end|>\n<|im_start|>tool\nIt's <fine><|im_end|>" in prompt
        assert "You have access to the following functions" in prompt
        choice = say_both_ways(llm, "message:\nUse functions.add:\n{}", history, tools=TOOLS)
        assert choice["message"] == {"role": "assistant", "content": "Use functions.add:\n{}"}

        texts = [llm.create_chat_completion(QUESTION, seed=seed, temperature=2, max_tokens=12) for seed in (1, 1, 2)]
        assert texts[0]["choices"] == texts[1]["choices"] != texts[2]["choices"]


def test_functionary():
    with load(chat_format="functionary") as llm:
        choice = say_both_ways(llm, f" to=functions.get_weather:\n{CITY}", tools=TOOLS)
        assert calls(choice) == [ZURICH]
        assert calls(say_both_ways(llm, NUMBERS, tools=TOOLS, tool_choice=named("add"))) == [SUM]
        history = with_results(QUESTION, choice)
        assert f"to=functions.get_weather:\n{CITY}</s>\nfunction name=get_weather:\n" in prompt_of(
            llm, history, tools=TOOLS
        )
        assert say_both_ways(llm, ":\nSunny.", history, tools=TOOLS)["message"]["content"] == "Sunny."


V1_MARKERS = ["<|START_OF_FUNCTION_CALL|>", "<|END_OF_FUNCTION_CALL|>", "<|END_OF_ASSISTANT|>"]
V2_MARKERS = ["<|from|>", "<|recipient|>", "<|content|>", "<|stop|>"]
NEXT = "\n<|from|>assistant\n<|recipient|>"


def load_functionary(folder, markers):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    llm = load(write_model(folder / "model.gguf", markers), chat_format="functionary-v2")
    llm.tokenizer_ = LlamaTokenizer(llm)
    llm.tokenizer_.hf_tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()),
        additional_special_tokens=markers,
        chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    )
    return llm


def test_functionary_v1(tmp_path):
    with load_functionary(tmp_path, V1_MARKERS) as llm:
        assert "type add = (_: {\n// \na: integer,\n" in prompt_of(llm, QUESTION, tools=TOOLS)
        choice = say_both_ways(llm, f"Wait.{V1_MARKERS[0]}get_weather:\n{CITY}{V1_MARKERS[1]}", tools=TOOLS)
        assert (choice["message"]["content"], calls(choice)) == ("Wait.", [ZURICH])
        assert say_both_ways(llm, f"Sunny.{V1_MARKERS[2]}more", tools=TOOLS)["message"]["content"] == "Sunny."


def test_functionary_v2(tmp_path):
    with load_functionary(tmp_path, V2_MARKERS) as llm:
        two = f"get_weather\n<|content|>{CITY}{NEXT}add\n<|content|>{NUMBERS}<|stop|>"
        assert calls(say_both_ways(llm, two, tools=TOOLS)) == [ZURICH, SUM]
        choice = say_both_ways(llm, f"all\n<|content|>Wait.{NEXT}{two}", tools=TOOLS)
        assert (choice["message"]["content"], calls(choice)) == ("Wait.", [ZURICH, SUM])
        assert calls(say_both_ways(llm, CITY, tools=TOOLS, tool_choice=named("get_weather"))) == [ZURICH]
        assert prompt_of(llm, QUESTION).endswith("<|from|>assistant\n<|recipient|>all\n<|content|>")
        assert say_both_ways(llm, " Sunny.<|stop|>more")["message"]["content"] == "Sunny."


def test_functionary_v2_says_what_it_lacks():
    with load(chat_format="functionary-v2") as llm, pytest.raises(LlamaError, match="LlamaHFTokenizer"):
        llm.create_chat_completion(QUESTION)


def test_a_named_tool_that_is_cut_short_says_so():
    with load() as llm:
        for max_tokens, ending in ((3, "length"), (40, "tool_calls")):
            choice = say_both_ways(llm, CITY, tools=TOOLS, tool_choice=named("get_weather"), max_tokens=max_tokens)
            assert choice["finish_reason"] == ending


def test_any_of_several_tags_ends_the_thoughts():
    with load() as llm:
        for end in ("</a>", "</b>"):
            options = {"reasoning_format": "auto", "reasoning_end": ["</a>", "</b>"]}
            message = say_both_ways(llm, f"<think>So.{end}Yes.", **options)["message"]
            assert (message["reasoning_content"], message["content"]) == ("So.", "Yes.")


def test_tags_of_one_character_around_thoughts_before_a_call():
    options = {"tools": TOOLS, "reasoning_format": "auto", "reasoning_start": "[", "reasoning_end": "]"}
    with load() as llm:
        message = say_both_ways(llm, "[So.]Yes.", **options)["message"]
    assert (message["reasoning_content"], message["content"]) == ("So.", "Yes.")


def test_an_empty_list_of_functions_does_not_hide_the_tools():
    with load() as llm:
        assert prompt_of(llm, QUESTION, functions=[], tools=TOOLS) == prompt_of(llm, QUESTION, tools=TOOLS)
