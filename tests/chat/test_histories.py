"""Histories as agents send them, under real templates."""

import copy
import re

import pytest

from llama_cpp import llama_chat_format, llama_multimodal
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from tests.chat.histories import TEMPLATES, history
from tests.chat.support import QUESTION, WEATHER, load, named, planned_prompt, say, source
from tests.chat.test_template_tools import FAMILIES, THOUGHT
from tests.media import chatting
from tests.media.samples import noise, part, user
from tests.support import models

MINISTRAL, NEMO = "mistralai-Ministral-3-14B-Reasoning-2512", "mistralai-Mistral-Nemo-Instruct-2407"
QWEN = "Qwen-Qwen2.5-7B-Instruct"
WITH_AND_WITHOUT = ({}, {"tools": [WEATHER]})


@pytest.fixture
def llm():
    with load(n_ctx=32768) as llm:
        yield llm


def under(llm, template):
    llm.chat_handler = Jinja2ChatFormatter(template, "</s>", "<s>").to_chat_handler()
    return llm


@pytest.mark.parametrize("template", TEMPLATES)
def test_no_template_refuses_a_history_or_loses_text(llm, template):
    under(llm, source(template))
    for letters in ("SsdAuUsakeus", "st", "SuwTaupttrtuojactntfgcu"):
        messages, texts = history(letters)
        before = copy.deepcopy(messages)
        for options in WITH_AND_WITHOUT:
            prompt = planned_prompt(llm, messages, **options)
            assert [text for text in texts if prompt.count(text) != 1] == [], (letters, options)
            assert not re.search("type.: .text", prompt)
        assert messages == before


@pytest.mark.parametrize(
    ("template", "letters", "expected"),
    [
        ("Qwen3.5-4B", "ssu", "<|im_start|>system\nText0here\n\nText1here<|im_end|>\n<|im_start|>user\nText2here<"),
        ("Qwen3.5-4B", "suasu", "Text2here<|im_end|>\n<|im_start|>user\nText3here\n\nText4here<|im_end|>"),
        ("google-gemma-2-2b-it", "uct", "</tool_call><end_of_turn>\n<start_of_turn>user\n<tool_response>\nText2here"),
        ("google-gemma-2-2b-it", "su", "<s><start_of_turn>user\nText0here\n\nText1here<end_of_turn>"),
        ("meta-llama-Llama-3.1-8B-Instruct", "uptt", '"Text3here"<|eot_id|><|start_header_id|>assistant'),
        ("LFM2.5-Instruct", "uct", '<|tool_call_start|>[get_weather(city="Text1here")]<|tool_call_end|>'),
        (NEMO, "uuwt", '[INST]Text0here\n\nText1here[/INST][TOOL_CALLS][{"name": "get_weather"'),
    ],
)
def test_only_what_the_template_needs_is_changed(llm, template, letters, expected):
    assert expected in planned_prompt(under(llm, source(template)), history(letters)[0])


def test_a_history_that_the_template_takes_stays_as_it_is(llm):
    for template, letters in ((source("Qwen-Qwen2.5-7B-Instruct"), "ssauuasu"), ("{{ messages[-1].content }}", "suu")):
        messages = history(letters)[0]
        expected = Jinja2ChatFormatter(template, "</s>", "<s>")(messages=messages).prompt
        assert planned_prompt(under(llm, template), messages) == expected


def test_a_long_history_is_fitted_for_one_odd_message_in_its_middle(llm):
    messages, texts = history("u" + "ctau" * 20 + "asu" + "ctau" * 20)
    prompt = planned_prompt(under(llm, source("Qwen3.5-4B")), messages, tools=[WEATHER])
    assert [text for text in texts if prompt.count(text) != 1] == []


def test_results_follow_their_own_calls_where_calls_are_taken_apart(llm):
    *messages, first, second = history("uptt")[0]
    prompt = planned_prompt(under(llm, source("openai-gpt-oss-120b")), [*messages, second, first], tools=[WEATHER])
    assert sorted("1234", key=lambda number: prompt.index(f"Text{number}here")) == list("1324")


@pytest.mark.parametrize(
    "form",
    [*({"template": name} for name in (QWEN, "google-gemma-2-2b-it", "LFM2.5-Instruct")), {"chat_format": "chatml"}],
)
def test_results_are_put_in_the_order_of_their_calls(form):
    question, calls, first, second = history("uptt")[0]
    apart = [{**calls, "tool_calls": [call]} for call in calls["tool_calls"]]
    with load(**form) as llm:
        for said in ([calls], apart):
            for last in (first, {**first, "tool_call_id": None}):
                prompt = planned_prompt(llm, [question, *said, second, last], tools=[WEATHER])
                assert prompt.index("Text3here") < prompt.index("Text4here")


def test_a_fitted_history_may_end_in_a_prefill_or_a_named_call(llm):
    under(llm, source("google-gemma-2-2b-it"))
    messages, texts = history("ssuaa")
    assert planned_prompt(llm, messages, assistant_prefill=True).endswith("model\nText3here\n\nText4here")
    prompt = planned_prompt(llm, messages[:3], tools=[WEATHER], tool_choice=named("get_weather"))
    assert all(text in prompt for text in texts[:3])


@pytest.mark.parametrize("thought", ["Hm.", [{"type": "text", "text": "Hm."}]], ids=["string", "chunks"])
def test_thinking_parts(llm, thought):
    def said(role):
        return {"role": role, "content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "So."}]}

    messages = [said("system"), *QUESTION, said("assistant"), *QUESTION]
    for options in WITH_AND_WITHOUT:
        prompt = planned_prompt(under(llm, source(MINISTRAL)), messages, **options)
        assert "[SYSTEM_PROMPT][THINK]Hm.[/THINK]So.[/SYSTEM_PROMPT]" in prompt
        assert "[/INST][THINK]Hm.[/THINK]So.</s>" in prompt
        prompt = planned_prompt(under(llm, source("google-gemma-2-2b-it")), messages, **options)
        assert "model\nSo.<end_of_turn>" in prompt


@pytest.mark.parametrize("template", [QWEN, "Qwen3.5-4B", NEMO])
def test_the_roles_and_tool_parts_of_other_providers(llm, template):
    usual = history("suauwtu")[0]
    roles = ("System", "human", "model", "USER")
    other = [{**message, "role": role} for message, role in zip(usual[:4], roles, strict=True)]
    call = {"type": "tool_use", "id": "call_0", "name": "get_weather", "input": {"city": "Text5here"}}
    result = {"type": "tool_result", "tool_use_id": "call_0", "content": "Text6here"}
    other += [{"role": "assistant", "content": ["Text4here", call]}, {"role": "user", "content": [result, "Text7here"]}]
    under(llm, source(template))
    for options in WITH_AND_WITHOUT:
        assert planned_prompt(llm, other, **options) == planned_prompt(llm, usual, **options)


def test_an_unknown_role_is_printed_or_brings_a_warning(llm, caplog):
    messages = [{"role": "human", "content": "One"}, {"role": "critic", "content": "Two"}, *QUESTION]
    with caplog.at_level("WARNING", "llama-cpp-python"):
        prompt = planned_prompt(under(llm, source("meta-llama-Llama-3.1-8B-Instruct")), messages)
        assert "human<|end_header_id|>\n\nOne" in prompt
        assert "leaves out" not in caplog.text
        assert "Two" not in planned_prompt(under(llm, source(QWEN)), messages)
        assert "with the role ['critic']" in caplog.text
        planned_prompt(under(llm, source("google-gemma-4-31B-it")), user({"type": "document"}))
        assert "of the type ['document']" in caplog.text


def test_the_parts_of_other_providers(llm):
    parts = [{"type": "reasoning", "text": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    messages = [
        {"role": "user", "content": [{"type": "input_text", "text": "One"}]},
        {"role": "assistant", "content": [*parts, {"type": "output_text", "text": "Two"}]},
        *QUESTION,
        {"role": "assistant", "content": None, "refusal": "Three"},
        *QUESTION,
    ]
    plain = [{**message, "content": text} for message, text in zip(messages[:2], ("One", "Two"), strict=True)]
    plain += [*QUESTION, {"role": "assistant", "content": "Three"}, *QUESTION]
    for options in WITH_AND_WITHOUT:
        under(llm, source("Qwen3.5-4B"))
        assert planned_prompt(llm, messages, **options) == planned_prompt(llm, plain, **options)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thinking])
def test_a_call_goes_back_alike_with_its_thoughts_apart_or_in_the_content(llm, name):
    family = FAMILIES[name]
    under(llm, source(family.template))
    question, call, result = history("uct")[0]
    options = {"tools": [WEATHER], **family.options}
    apart = planned_prompt(llm, [question, {**call, "reasoning_content": THOUGHT}, result], **options)
    assert planned_prompt(llm, [question, {**call, "content": family.reply().rstrip()}, result], **options) == apart


@pytest.mark.parametrize("template", ["Qwen3.5-4B", NEMO, "GLM-4.7-Flash"])
def test_a_template_that_was_saved_on_windows(template):
    saved = "\ufeff" + source(template).replace("\n", "\r\n")
    with load(template=template) as usual, load(chat_template=saved) as llm:
        for options in WITH_AND_WITHOUT:
            assert planned_prompt(llm, QUESTION, **options) == planned_prompt(usual, QUESTION, **options)
        assert say(llm, "Fine.")["choices"][0]["message"]["content"] == "Fine."


def test_a_projector_leaves_the_end_of_each_turn_but_in_the_old_handler_classes():
    messages = [*user(part(noise())), {"role": "assistant", "content": "Red."}, *QUESTION]
    template, path = source(NEMO), models.tiny_vision().mmproj
    for options, ending in (
        ({}, "<|im_end|>"),
        ({"chat_handler": llama_multimodal.GenericMTMDChatHandler(None, path, verbose=False)}, "<|im_end|>"),
        ({"chat_handler": llama_chat_format.MTMDChatHandler(path, verbose=False)}, ""),
    ):
        with chatting.load(chat_template=template, **options) as llm:
            prompt = chatting.prompt_text(llm, messages)
        assert f"Red.{ending}[INST]" in prompt
        assert prompt.count("<s>") == 1


def test_pictures_keep_their_place_in_a_fitted_history():
    messages = [*history("ss")[0], *user("One", part(noise())), *user(part(noise(1)), "Two")]
    with chatting.load(chat_template=source("google-gemma-2-2b-it")) as llm:
        prompt = chatting.prompt_text(llm, messages)
    assert prompt.index("Text1here") < prompt.index("One") < prompt.index("□") < prompt.index("Two")
    assert prompt.count("<global-img>□") == 2
