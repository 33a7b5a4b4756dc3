"""Tool calls and reasoning under real chat templates."""

import json
import re
from typing import NamedTuple

import pytest

import llama_cpp
from tests.chat.support import (
    QUESTION,
    SUM,
    TOOLS,
    WEATHER,
    ZURICH,
    calls,
    gathered,
    load,
    named,
    prompt_of,
    say,
    say_both_ways,
    with_results,
    write_model,
)
from tests.support import models


class Family(NamedTuple):
    template: str
    call: str
    second: str | None = None  # what follows `call` in a reply with two
    thinking: str | None = None  # around THOUGHT
    words: str = "{}"
    closing: str = ""
    json: str = "{}"  # around an answer under a schema
    options: dict = {}  # noqa: RUF012
    markers: tuple = ()  # control tokens besides those in the texts

    def reply(self, *pieces):
        return "".join([(self.thinking or "").replace("{}", THOUGHT), *pieces])


THOUGHT = "The user wants the weather."
CITY, NUMBERS = '{"city": "Zürich"}', '{"a": 1, "b": 2}'
HERMES = f'<tool_call>\n{{"name": "get_weather", "arguments": {CITY}}}\n</tool_call>'
HERMES_SUM = f'\n<tool_call>\n{{"name": "add", "arguments": {NUMBERS}}}\n</tool_call>'
THINK = {"chat_template_kwargs": {"enable_thinking": True}}
DEEPSEEK_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁sep｜>{}<｜tool▁call▁end｜>"  # noqa: RUF001

FAMILIES = {
    "qwen-2.5": Family("Qwen-Qwen2.5-7B-Instruct", HERMES, HERMES_SUM),
    "qwen-3": Family("Qwen-Qwen3-0.6B", HERMES, HERMES_SUM, "<think>\n{}\n</think>\n\n"),
    "qwen-3.5": Family(
        "Qwen3.5-4B",
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nZürich\n</parameter>\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>\n"
        "</tool_call>",
        "{}\n</think>\n\n",
        markers=("<think>",),
    ),
    "llama-3.1": Family("meta-llama-Llama-3.1-8B-Instruct", f'{{"name": "get_weather", "parameters": {CITY}}}'),
    "llama-3.3": Family("meta-llama-Llama-3.3-70B-Instruct", f'{{"name": "get_weather", "parameters": {CITY}}}'),
    "gemma-4": Family(
        "google-gemma-4-31B-it",
        '<|tool_call>call:get_weather{city:<|"|>Zürich<|"|>}<tool_call|>',
        "<|tool_call>call:add{a:1,b:2}<tool_call|>",
        "<|channel>thought\n{}<channel|>",
        options=THINK,
        json="```json\n{}\n```",
        markers=("<|turn>", "<turn|>"),
    ),
    "mistral-nemo": Family(
        "mistralai-Mistral-Nemo-Instruct-2407",
        f'[TOOL_CALLS][{{"name": "get_weather", "arguments": {CITY}, "id": "abcdefghi"}}',
        f', {{"name": "add", "arguments": {NUMBERS}, "id": "bcdefghij"}}',
        closing="]",
    ),
    "mistral-small": Family(
        "Mistral-Small-3.2-24B-Instruct-2506",
        f"[TOOL_CALLS]get_weather[CALL_ID]abcdefghi[ARGS]{CITY}",
        f"[TOOL_CALLS]add[CALL_ID]bcdefghij[ARGS]{NUMBERS}",
    ),
    "deepseek-3.1": Family(
        "deepseek-ai-DeepSeek-V3.1",
        "<｜tool▁calls▁begin｜>" + DEEPSEEK_CALL.format("get_weather", CITY),  # noqa: RUF001
        DEEPSEEK_CALL.format("add", NUMBERS),
        "{}</think>",
        closing="<｜tool▁calls▁end｜>",  # noqa: RUF001
        options=THINK,
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{CITY}",
        thinking="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        words="<|channel|>final<|message|>{}",
        markers=("<|return|>", "<|call|>"),
    ),
    "glm-4.7": Family(
        "GLM-4.7-Flash",
        "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Zürich</arg_value></tool_call>",
        "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key><arg_value>2</arg_value>"
        "</tool_call>",
        "{}</think>",
    ),
}
MARKER = re.compile(r"<(?!/?(?:function|parameter))[^<>\s]+>|\[[A-Z_]+\]")


def those(condition):
    return pytest.mark.parametrize("family", [name for name, f in FAMILIES.items() if condition(f)], indirect=True)


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture
def llm(family, tmp_path):
    markers = [*MARKER.findall(family.reply(family.call, family.closing)), *family.markers]
    with load(write_model(tmp_path / "model.gguf", markers), family.template) as llm:
        yield llm


def test_a_real_model_calls_a_tool(family):
    with load(models.smollm(), family.template, n_threads=2) as llm:
        script = family.reply(family.call, family.closing)
        choice = say_both_ways(llm, script, tools=[WEATHER], reasoning_format="auto", **family.options)
    assert calls(choice) == [ZURICH]
    assert choice["message"]["content"] is None
    assert choice["message"].get("reasoning_content") == (family.thinking and THOUGHT)
    assert choice["finish_reason"] == "tool_calls"


def test_each_tool_choice_and_the_turn_after(llm, family):
    script = family.reply(family.call, family.closing)
    options = {"tools": TOOLS, "reasoning_format": "auto", **family.options}
    for tool_choice in ("auto", "required", named("get_weather")):
        choice = say_both_ways(llm, script, tool_choice=tool_choice, **options)
        assert calls(choice) == [ZURICH]
        assert choice["message"]["content"] is None
        assert choice["finish_reason"] == "tool_calls"
        assert ("function_call" in choice["message"]) == isinstance(tool_choice, dict)
    assert choice["message"]["function_call"] == choice["message"]["tool_calls"][0]["function"]

    history = with_results(QUESTION, choice)
    for later in (options, {**options, "tool_choice": "none"}, {}):
        prompt = prompt_of(llm, history, **later)
        assert prompt.count("Zürich") == 2
        assert "sunny and 21 degrees" in prompt
    assert "The sum of two numbers" in prompt_of(llm, QUESTION, **options)
    options["chat_template_kwargs"] = {"enable_thinking": False}
    answer = say_both_ways(llm, family.words.format("Sunny."), history, **options)
    assert (answer["message"], answer["finish_reason"]) == ({"role": "assistant", "content": "Sunny."}, "stop")


@those(lambda family: "mistral" in family.template.lower())
def test_a_history_may_have_the_call_ids_of_another_provider(llm):
    call = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": CITY}}
    history = with_results(QUESTION, {"message": {"role": "assistant", "tool_calls": [call]}})
    ids = re.findall(r"\b[0-9a-f]{9}\b", prompt_of(llm, history, tools=TOOLS))
    assert (len(ids), len(set(ids))) == (2, 1)


@those(lambda family: family.thinking)
def test_a_reply_with_its_thoughts_in_the_content_can_go_back(llm, family):
    script = family.reply(family.words.format("Sunny."))
    message = say(llm, script, tools=TOOLS, **family.options)["choices"][0]["message"]
    for content in (message["content"], script):
        for options in ({}, {"tools": TOOLS}):
            prompt = prompt_of(llm, [*QUESTION, {**message, "content": content}, *QUESTION], **options)
            assert "Sunny." in prompt
            assert THOUGHT not in prompt


def test_words_stay_words(llm, family):
    for tool_choice in ("auto", "none"):
        script = family.reply(family.words.format("It is 1 < 2 degrees.\n\nTake a coat."))
        options = {"tools": TOOLS, "tool_choice": tool_choice, "reasoning_format": "auto", **family.options}
        choice = say_both_ways(llm, script, **options)
        assert choice["message"]["content"] == "It is 1 < 2 degrees.\n\nTake a coat."
        assert "tool_calls" not in choice["message"]
        assert choice["finish_reason"] == "stop"


# Random weights would never end Mistral's call id, nor a second analysis channel of gpt-oss.
@those(lambda family: family not in (FAMILIES["mistral-small"], FAMILIES["gpt-oss"]))
def test_a_required_call_leaves_no_room_for_talk(llm, family):
    tools = [{"type": "function", "function": {"name": "ring"}}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_format": "auto", **family.options}
    message = say(llm, family.reply("No."), tools=tools, max_tokens=150, **options)["choices"][0]["message"]
    assert not message["content"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["ring"]


@those(lambda family: family.second)
def test_parallel_calls(llm, family):
    script = family.reply(family.call, family.second, family.closing)
    choice = say_both_ways(llm, script, tools=TOOLS, **family.options)
    assert calls(choice) == [ZURICH, SUM]
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2
    choice = say(llm, script, tools=TOOLS, parallel_tool_calls=False, **family.options)["choices"][0]
    assert calls(choice) == [ZURICH]


def test_a_reply_cut_anywhere_agrees_with_its_stream_and_can_go_back(llm, family):
    script = family.reply(family.call, family.closing)
    for max_tokens in range(1, len(llm.tokenize(script.encode(), False, True)), 5):
        choice = say_both_ways(llm, script, tools=TOOLS, max_tokens=max_tokens, **family.options)
        assert choice["finish_reason"] == "length"
    history = with_results(QUESTION, choice) if "tool_calls" in choice["message"] else [*QUESTION, choice["message"]]
    assert "Zürich" in prompt_of(llm, history, tools=TOOLS)


@those(lambda family: family.thinking)
def test_reasoning_without_tools(llm, family):
    script = family.reply(family.words.format("Sunny."))
    message = say_both_ways(llm, script, reasoning_format="auto", **family.options)["message"]
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, "Sunny.")
    for options in ({}, family.options):
        assert prompt_of(llm, QUESTION, reasoning_format="auto", **options) == prompt_of(llm, QUESTION, **options)


@those(lambda family: family.thinking)
def test_thoughts_stay_in_the_content_by_default(llm, family):
    choice = say_both_ways(llm, family.reply(family.call, family.closing), tools=TOOLS, **family.options)
    assert calls(choice) == [ZURICH]
    assert "reasoning_content" not in choice["message"]
    assert choice["message"]["content"] == family.reply().removesuffix("<|start|>assistant").rstrip()


@those(lambda family: family.thinking)
def test_a_budget_closes_the_block_with_the_templates_own_tag(llm, family):
    endless = family.thinking.partition("{}")[0] + "x" * 60
    options = {"reasoning_format": "auto", "max_tokens": 50, **family.options}
    unbounded = say(llm, endless, **options)["choices"][0]["message"]["reasoning_content"]
    bounded = say(llm, endless, reasoning_budget=8, **options)["choices"][0]["message"]["reasoning_content"]
    assert len(unbounded) > 30
    assert 0 < len(bounded) <= 8


@those(lambda family: family.thinking)
def test_a_schema_applies_after_the_thoughts(llm, family):
    response_format = {"type": "json_object", "schema": WEATHER["function"]["parameters"]}
    script = family.reply(family.words.format(family.json.format(CITY)))
    options = {"response_format": response_format, "reasoning_format": "auto", **family.options}
    message = say_both_ways(llm, script, **options)["message"]
    assert (message["reasoning_content"], json.loads(message["content"])) == (THOUGHT, ZURICH[1])


def test_tools_beside_a_schema_allow_a_call_or_that_json(llm, family):
    response_format = {"type": "json_object", "schema": {"type": "object", "properties": {"city": {"const": "Bern"}}}}
    options = {"tools": TOOLS, "response_format": response_format, "reasoning_format": "auto", **family.options}
    assert calls(say_both_ways(llm, family.reply(family.call, family.closing), **options)) == [ZURICH]
    choice = say_both_ways(llm, family.reply(family.words.format(family.json.format('{"city": "Genf"}'))), **options)
    assert json.loads(choice["message"]["content"]) == {"city": "Bern"}


def test_prefill_with_tools(llm, family):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    options = {"tools": TOOLS, "assistant_prefill": True, "reasoning_format": "auto"}
    assert prompt_of(llm, messages, **options).endswith("It is")
    assert say_both_ways(llm, " sunny.", messages, **options)["message"]["content"] == " sunny."


@those(lambda family: family is FAMILIES["qwen-2.5"])
def test_the_grammar_corrects_a_call_and_words_before_it_are_kept(llm):
    choice = say_both_ways(llm, "Let me see.\n" + HERMES.replace("city", "ciao"), tools=TOOLS)
    assert choice["message"]["content"] == "Let me see."
    assert calls(choice) == [ZURICH]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama-3.1", 'Use {"city": 1} or {braces}.'),
        ("gpt-oss", "No channel at all."),
        ("qwen-2.5", "It ends in <tool"),
    ],
    indirect=["family"],
)
def test_unparsable_output_is_content(llm, text):
    choice = say_both_ways(llm, text, tools=TOOLS)
    assert (choice["message"], choice["finish_reason"]) == ({"role": "assistant", "content": text}, "stop")


@those(lambda family: family is FAMILIES["qwen-2.5"])
def test_a_stream_carries_usage_logprobs_and_arguments_in_pieces(llm):
    options = {"tools": TOOLS, "logprobs": True, "top_logprobs": 1}
    *chunks, last = say(llm, HERMES, stream=True, stream_options={"include_usage": True}, **options)
    plain = say(llm, HERMES, **options)
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
    assert calls(gathered(chunks)) == [ZURICH]
    assert sum("tool_calls" in chunk["choices"][0]["delta"] for chunk in chunks) > 5
    streamed = [entry for chunk in chunks for entry in (chunk["choices"][0]["logprobs"] or {"content": []})["content"]]
    assert [e["token"] for e in streamed] == [e["token"] for e in plain["choices"][0]["logprobs"]["content"]]


@those(lambda family: family is FAMILIES["qwen-2.5"])
def test_each_of_n_streamed_choices_has_its_own_call(llm):
    chunks = list(say(llm, HERMES, tools=TOOLS, n=2, stream=True))
    choices = [gathered(chunk for chunk in chunks if chunk["choices"][0]["index"] == index) for index in range(2)]
    assert list(map(calls, choices)) == [[ZURICH]] * 2


@those(lambda family: family is FAMILIES["qwen-2.5"])
def test_the_parser_is_freed_on_every_ending(llm):
    def parsers():
        return llama_cpp.live_handles().get("chat parser", 0)

    def fail(input_ids, scores):
        raise KeyError

    stream = say(llm, HERMES, tools=TOOLS, stream=True)
    assert parsers() == 1
    del stream
    assert parsers() == 0
    stream = say(llm, HERMES, tools=TOOLS, stream=True)
    next(stream)
    stream.close()
    with pytest.raises(KeyError) as held:
        llm.create_chat_completion(QUESTION, tools=TOOLS, logits_processor=[fail])
    assert held.value.__traceback__
    assert parsers() == 0


def test_dropping_a_model_frees_its_templates():
    llm = load(template=FAMILIES["qwen-2.5"].template)
    say(llm, HERMES, tools=TOOLS)
    assert llama_cpp.live_handles()["chat template"] == 1
    del llm
    assert not any(llama_cpp.live_handles().values())


def test_tools_together_with_a_picture():
    from PIL import Image

    model, mmproj = models.tiny_vision()
    content = [{"type": "image_url", "image_url": {"url": Image.new("RGB", (8, 8), "red")}}, "Weather here?"]
    with load(model, FAMILIES["qwen-2.5"].template, mmproj_path=mmproj) as llm:
        choice = say_both_ways(llm, HERMES, [{"role": "user", "content": content}], tools=TOOLS)
        assert calls(choice) == [ZURICH]
        assert min(llm.input_ids[: llm.n_tokens]) < 0  # the picture's cells


@those(lambda family: family is FAMILIES["qwen-2.5"])
def test_the_usual_tags_serve_a_template_that_knows_tools_but_no_thinking(llm):
    options = {"tools": TOOLS, "reasoning_format": "auto"}
    choice = say_both_ways(llm, f"<think>{THOUGHT}</think>\n{HERMES}", **options)
    assert (choice["message"].get("reasoning_content"), choice["message"]["content"]) == (THOUGHT, None)
    assert calls(choice) == [ZURICH]
    assert calls(say_both_ways(llm, HERMES, tool_choice="required", **options)) == [ZURICH]


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (
            "Kimi-K3",
            f"{THOUGHT}<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
            '<|open|>call tool="get_weather" index="1"<|sep|><|open|>argument key="city" type="string"<|sep|>Zürich'
            "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
        ),
        (
            "thinkingmachines-Inkling",
            f"<|content_thinking|>{THOUGHT}<|end_message|><|message_model|>get_weather<|content_invoke_tool_json|>"
            '{"name":"get_weather","args":{"city":"Zürich"}}<|end_message|>',
        ),
        (
            "ByteDance-Seed-OSS",
            f"<seed:think>{THOUGHT}</seed:think><seed:tool_call>\n<function=get_weather>\n"
            "<parameter=city>Zürich</parameter>\n</function>\n</seed:tool_call>",
        ),
    ],
    ids=["kimi-k3", "inkling", "seed-oss"],
)
def test_a_call_in_further_families(template, script, tmp_path):
    markers = [*MARKER.findall(script), "<|content_text|>"]
    with load(write_model(tmp_path / "model.gguf", markers), template) as llm:
        for tool_choice in ("auto", "required"):
            choice = say_both_ways(llm, script, tools=TOOLS, tool_choice=tool_choice, reasoning_format="auto")
            assert (calls(choice), choice["finish_reason"]) == ([ZURICH], "tool_calls")
            assert choice["message"]["reasoning_content"] == THOUGHT
