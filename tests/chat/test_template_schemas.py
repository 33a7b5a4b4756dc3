"""Schemas that llama.cpp's converter or a real template does not read as they are written."""

import datetime
import enum
import json

import pytest
from pydantic import BaseModel, Field

from llama_cpp import ArgumentTypeError
from tests.chat.support import QUESTION, calls, load, prompt_of, say, write_model
from tests.chat.test_template_tools import FAMILIES, MARKER

QWEN = "Qwen-Qwen2.5-7B-Instruct"


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def holding(value, **more):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], **more}


def hermes(arguments, name="f"):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def called(llm, script, *tools):
    return calls(say(llm, script, tools=tools, parallel_tool_calls=False)["choices"][0])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (True, [1]),
        ({"anyOf": [False, {"$ref": "#"}, {"type": "null"}]}, {"a": {"a": None}}),
        ({"type": "object", "properties": {"never": False, "b": True}}, {"b": 1}),
        ({"type": "array", "prefixItems": [{"type": "integer"}, True], "items": False}, [1, "x"]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True, "enum": None}, 2),
        ({"type": "string", "maxLength": 2**32 - 1}, "abc"),
        ({"type": "string", "pattern": "b"}, "abc"),
        ({"type": "string", "pattern": r"^\S+$"}, "abc"),
        ({"type": "string", "pattern": r"^[\w\.-]+\s\d{2}$"}, "a.b-c 12"),
        ({"type": "string", "pattern": r"^ab\.?é+$"}, "abéé"),
    ],
)
def test_a_valid_call_passes_in_silence_and_the_prompt_has_the_schema_as_given(schema, value, capfd):
    given = tool(holding(schema))
    with load(template=QWEN) as llm:
        assert called(llm, hermes({"a": value}), given) == [("f", {"a": value})]
        assert json.dumps(holding(schema), ensure_ascii=False) in prompt_of(llm, QUESTION, tools=[given])
    assert capfd.readouterr() == ("", "")


class Stay(BaseModel):
    code: str = Field(pattern=r"^[A-Z]\S\d$")
    day: datetime.date


class Trip(BaseModel):
    stays: list[Stay] = Field(min_length=1, max_length=2)
    share: float = Field(gt=0, lt=1)
    rooms: int | None = Field(ge=101, le=200)


def at_random(input_ids, scores):
    """Mostly printable bytes, and closing ones above all."""
    scores[:] = -30
    scores[ord("!") : ord("~")] = 0
    scores[list(b'"]}')] = 3
    return scores


@pytest.mark.parametrize("name", ["qwen-2.5", "qwen-3.5", "llama-3.1", "mistral-nemo", "deepseek-3.1", "glm-4.7"])
def test_whatever_the_grammar_of_a_call_allows_is_valid(name, tmp_path):
    family = FAMILIES[name]
    options = {"tools": [tool(Trip.model_json_schema())], "tool_choice": "required", "parallel_tool_calls": False}
    options |= {"temperature": -1, "logits_processor": [at_random], "reasoning_budget": 0, "max_tokens": 600}
    markers = [*MARKER.findall(family.reply(family.call, family.closing)), *family.markers]
    with load(write_model(tmp_path / "model.gguf", markers), family.template) as llm:
        for seed in range(2):
            (call,) = llm.create_chat_completion(QUESTION, seed=seed, **options)["choices"][0]["message"]["tool_calls"]
            Trip.model_validate_json(call["function"]["arguments"])


@pytest.mark.parametrize("template", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B"])
def test_an_answer_after_thoughts_keeps_to_its_bounds(template):
    share = {"type": "number", "minimum": 0.5, "maximum": 0.5}
    with load(template=template) as llm:
        for schema, script in ((share, "0.7"), (holding(share), '{"a": 0.7}')):
            options = {"response_format": {"type": "json_object", "schema": schema}, "reasoning_format": "auto"}
            opening = "" if "3.5" in template else "<think>\n"
            message = say(llm, f"{opening}So.\n</think>\n\n{script}", **options)["choices"][0]["message"]
            assert json.loads(message["content"]) == json.loads(script.replace("7", "5"))


def test_arguments_may_be_indented():
    arguments = json.dumps({"a": [{"b": 1}, 2]}, indent=2)
    with load(template=QWEN) as llm:
        script = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
        (call,) = say(llm, script, tools=[tool(holding({"type": "array"}))])["choices"][0]["message"]["tool_calls"]
    assert call["function"]["arguments"] == arguments


def test_a_schema_written_with_tuples_and_enums():
    unit = enum.Enum("Unit", {"celsius": "c", "fahrenheit": "f"}, type=str)
    schema = {"type": "object", "properties": {"a": {"enum": tuple(unit)}}, "required": ("a",)}
    with load(template=QWEN) as llm:
        assert called(llm, hermes({"a": "f"}), tool(schema)) == [("f", {"a": "f"})]


def test_a_family_that_reads_an_arguments_type_finds_it_behind_a_reference_or_a_choice(tmp_path):
    arguments = {"stay": {"code": "AB1", "day": "2024-02-29"}, "rooms": 101}
    properties = {"stay": {"$ref": "#/$defs/Stay"}, "rooms": Trip.model_json_schema()["properties"]["rooms"]}
    script = (
        "<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="f" index="1"<|sep|>'
        + "".join(
            f'<|open|>argument key="{key}" type="x"<|sep|>{json.dumps(value)}<|close|>argument<|sep|>'
            for key, value in arguments.items()
        )
        + "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>"
    )
    given = tool({"type": "object", "properties": properties, "$defs": {"Stay": Stay.model_json_schema()}})
    with load(write_model(tmp_path / "model.gguf", MARKER.findall(script)), "Kimi-K3") as llm:
        assert called(llm, script, given) == [("f", arguments)]


def test_a_pattern_with_shorthands_is_enforced():
    with load(template=QWEN) as llm:
        ((_, arguments),) = called(llm, hermes({"a": "1x3"}), tool(holding({"pattern": r"^\d{3}$"})))
    assert arguments["a"][::2] == "13"
    assert arguments["a"].isdigit()


@pytest.mark.parametrize("pattern", ["^.{3}$", "^[^x]{3}$", "^[^x]{3}?$"])
def test_a_pattern_cannot_break_the_json(pattern):
    with load(template=QWEN) as llm:
        ((_, arguments),) = called(llm, hermes({"a": ""}), tool(holding({"pattern": pattern})))
    assert len(arguments["a"]) == 3


def test_two_tools_may_define_one_name_differently():
    tools = [tool(holding({"$ref": "#/$defs/Kind"}, **{"$defs": {"Kind": {"enum": [n]}}}), n) for n in "fg"]
    with load(template=QWEN) as llm:
        for name in "fg":
            assert called(llm, hermes({"a": name}, name), *tools) == [(name, {"a": name})]


@pytest.mark.parametrize("root", [{"$ref": "#/$defs/Node"}, {"allOf": [{"$ref": "#/$defs/Node"}]}])
def test_parameters_that_are_a_reference_as_pydantic_writes_a_recursive_model(root):
    script = "</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"
    with load(template="Qwen3.5-4B") as llm:
        assert called(llm, script, tool({**root, "$defs": {"Node": holding({"type": "integer"})}})) == [("f", {"a": 7})]


def test_a_response_format_after_thoughts_may_refer_to_itself(capfd):
    schema = holding({"anyOf": [{"$ref": "#"}, {"type": "string", "pattern": "x"}]})
    options = {"response_format": {"type": "json_object", "schema": schema}, "reasoning_format": "auto"}
    with load(template="Qwen-Qwen3-0.6B") as llm:
        message = say(llm, '<think>\nSo.\n</think>\n\n{"a": {"a": "x"}}', **options)["choices"][0]["message"]
    assert json.loads(message["content"]) == {"a": {"a": "x"}}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "template",
    [
        "ByteDance-Seed-OSS",
        "openai-gpt-oss-120b",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "CohereForAI-c4ai-command-r-plus-tool_use",
    ],
)
def test_templates_that_expect_one_type_for_everything(template):
    properties = {
        "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "nullable": {"type": ["null", "string"]},
        "listed": {"type": "array"},
    }
    with load(template=template, n_ctx=8192) as llm:
        prompt = prompt_of(llm, QUESTION, tools=[tool({"type": "object", "properties": properties})])
    assert all(name in prompt for name in properties)


def test_a_template_variable_that_holds_itself():
    loop = []
    loop.append(loop)
    with load(template=QWEN) as llm, pytest.raises(ArgumentTypeError, match="Circular"):
        llm.create_chat_completion(QUESTION, tools=[tool({})], chat_template_kwargs={"loop": loop})


def test_the_range_of_an_unsigned_64_bit_integer():
    given = tool(holding({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}))
    with load(template=QWEN) as llm:
        assert called(llm, hermes({"a": 12}), given) == [("f", {"a": 12})]
