"""A call's arguments in every syntax. The scripts are what the templates themselves write for a call."""

import json
import warnings

import jsonschema
import pytest

from llama_cpp import InvalidArgumentError
from tests.chat.histories import history
from tests.chat.support import (
    ADD,
    QUESTION,
    SUM,
    TOOLS,
    WEATHER,
    ZURICH,
    calls,
    load,
    named,
    planned_prompt,
    say,
    say_both_ways,
    write_model,
    written_call,
)
from tests.chat.test_template_schemas import at_random, holding, tool
from tests.chat.test_template_tools import FAMILIES, HERMES, HERMES_SUM, MARKER

GEMMA, LFM, M3, GLM, QWEN = "google-gemma-4-31B-it", "LFM2.5-8B-A1B", "MiniMax-M3", "GLM-4.7-Flash", "Qwen3.5-4B"
DEEPSEEK, INKLING = "deepseek-ai-DeepSeek-V4", "thinkingmachines-Inkling"
FUNCTIONARY, GENERIC = "meetkai-functionary-medium-v3.2", "google-gemma-2-2b-it"
NOTATIONS = [QWEN, GLM, DEEPSEEK, M3, GEMMA, LFM]
# One for each parser that llama.cpp has for arguments, and for each of ours.
SYNTAXES = [
    *NOTATIONS,
    *("Kimi-K3", "IFM-K2-Horizon", "inclusionai-ling-3.0-flash", "muse-glimmer", "muse-spark", "openbmb-MiniCPM5-1B"),
    *(INKLING, "Qwen-Qwen2.5-7B-Instruct", FUNCTIONARY, GENERIC),
]


@pytest.fixture
def llm(template):
    with load(template=template, n_ctx=8192) as llm:
        yield llm


def said(llm, schema, arguments, edit=lambda script: script, both_ways=False, complete=True):
    """The arguments that come back when the model wants to say these."""
    tools = [tool(schema)]
    script = edit(written_call(llm, [tool({})], "f", arguments))
    options = {"tools": tools, "parallel_tool_calls": False, "max_tokens": len(script.encode()) + 200}
    choice = say_both_ways(llm, script, **options) if both_ways else say(llm, script, **options)["choices"][0]
    (call,) = choice["message"]["tool_calls"]
    text = call["function"]["arguments"]
    return json.loads(text, object_pairs_hook=without_repeats) if complete else text


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def properties(required=(), **members):
    return {"type": "object", "properties": members, "required": list(required)}


@pytest.mark.parametrize("template", SYNTAXES)
def test_what_the_model_means_comes_back(llm, template):
    schema = properties(
        ["start", "file"],
        start={"type": "integer"},
        note={"type": ["string", "null"]},
        file={"type": "string", "pattern": r"^[\p{L}.]+$", "maxLength": 9},
        count={"type": "integer"},
        all={"type": "boolean"},
        at=properties("zy", z={"type": "array", "items": {"type": "string"}}, y={"type": "number"}),
    )
    arguments = {"file": "ä.txt", "count": 20, "at": {"y": 47.376887123, "z": ["x", "y z"]}}
    arguments |= {"start": 129038475610293847561029, "all": True, "note": "12"}
    assert said(llm, schema, arguments, both_ways=template in NOTATIONS) == arguments


@pytest.mark.parametrize("template", SYNTAXES)
def test_a_wrong_call_is_put_right(llm):
    schema = properties(["mode", "code"], mode={"enum": ["r", "w"]}, code={"type": "string", "pattern": r"^\d{2}$"})
    jsonschema.validate(said(llm, schema, {"code": "1x", "mode": "x"}), schema)
    twice = said(llm, schema, {"mode": "r", "mose": "w"}, lambda script: script.replace("mose", "mode"))
    jsonschema.validate(twice, schema)


@pytest.mark.parametrize("template", [name for name in NOTATIONS if name != M3])
def test_keys_that_the_schema_leaves_open(llm):
    free = {"type": "object", "properties": {}}
    arguments = {"a": {"bb": {"c": [1, "x"]}, "bc": "y"}}
    assert said(llm, holding(free), arguments) == arguments
    schema = {**properties(a={"type": "string"}), "additionalProperties": {"type": "integer"}}
    assert said(llm, schema, {"aa": 1, "a": "2", "ab": 3}, both_ways=True) == {"aa": 1, "a": "2", "ab": 3}
    assert said(llm, free, {}) == {}
    twice = said(
        llm, {"type": "object"}, {"key": 1, "kex": 2}, lambda script: script.replace("kex", "key"), complete=False
    )
    assert twice.count('"key"') == 1


@pytest.mark.parametrize("template", [QWEN, "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", GLM])
def test_null_and_booleans_beside_text(llm, template):
    text, date = {"type": ["string", "null"]}, {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}
    schema = properties(a=text, b=date, c={}, d={"type": ["string", "boolean"]}, e={"type": "string"}, f=text, g=text)
    arguments = {"a": None, "b": None, "c": False, "d": True, "e": "None", "f": "None left", "g": "None"}
    assert said(llm, schema, arguments, both_ways=True) == {**arguments, "g": "None" if template == GLM else None}


@pytest.mark.parametrize("template", [QWEN])
def test_text_that_only_python_reads_as_json_stays_text(llm):
    arguments = {"a": "[NaN]", "b": "-Infinity", "c": "1e999"}
    assert said(llm, properties(a={}, b={}, c={}), arguments) == arguments


@pytest.mark.parametrize("template", [QWEN, GLM])
def test_the_branch_of_the_whole_call_gives_text_its_type(llm):
    text, number = {"type": "string"}, {"type": "integer"}
    branches = (
        properties("kvw", k={"const": "a"}, v=text, w=number),
        properties("kvw", k={"const": "b"}, v=number, w=text),
    )
    for arguments in ({"k": "a", "v": "12", "w": 3}, {"v": 12, "w": "3", "k": "b"}):
        assert said(llm, {"oneOf": list(branches)}, arguments, both_ways=True) == arguments


@pytest.mark.parametrize("template", [QWEN, GLM, "Kimi-K3"])
def test_text_gets_the_type_that_the_schema_leaves_for_it(llm):
    either = {"anyOf": [{"enum": ["1", "x"]}, {"type": "integer", "minimum": 5}, {"type": "array"}, {"type": "null"}]}
    schema = properties(**dict.fromkeys("abcd", either), e={"type": "string"}, f={"type": ["integer", "null"]})
    schema["properties"] |= dict.fromkeys("gh", {"type": ["array", "null"]})  # noqa: RUF024
    arguments = {"a": "1", "b": 7, "c": [1], "d": "null", "e": "null", "f": None, "g": None, "h": ["é\n"]}
    assert said(llm, schema, arguments, both_ways=True) == {**arguments, "d": None}


@pytest.mark.parametrize("template", [QWEN, GLM, DEEPSEEK, M3, GEMMA, "openbmb-MiniCPM5-1B"])
def test_text_comes_back_whole(llm):
    code = ' <p a="1">\\n</p>\n\t"é" \'\n</para'
    schema = properties(a={"type": "string"}, b={"type": "string", "minLength": 1, "maxLength": 99})
    assert said(llm, schema, {"a": code, "b": code}) == {"a": code, "b": code}


@pytest.mark.parametrize("template", NOTATIONS)
def test_parameters_that_hold_themselves_or_are_a_choice(llm):
    tree = properties(["name"], name={"type": "string"}, parts={"type": "array", "items": {"$ref": "#"}})
    arguments = {"parts": [{"name": "b"}], "name": "a"}
    assert said(llm, tree, arguments) == arguments
    choice = {"oneOf": [properties("a", a={"type": "string"}), properties("b", b={"type": "integer"})]}
    assert [said(llm, choice, given) for given in ({"a": "1"}, {"b": 1})] == [{"a": "1"}, {"b": 1}]


@pytest.mark.parametrize("template", NOTATIONS)
def test_whatever_the_grammar_allows_is_valid(llm):
    short = {"type": "string", "maxLength": 2}
    schema = properties(
        "abcd",
        a={"anyOf": [{"enum": ["x", "7"]}, {"type": "integer", "minimum": 3, "maximum": 9}, {"type": "null"}]},
        b={"type": "array", "items": properties("k", k=short, j={"type": "boolean"}), "minItems": 1, "maxItems": 2},
        c={"type": "string", "pattern": "^[a-c'\"\\\\]{1,3}$"},
        d={"type": "string", "format": "date"},
        e=short,
    )
    options = {"tools": [tool(schema)], "tool_choice": "required", "parallel_tool_calls": False, "temperature": -1}
    options |= {"logits_processor": [at_random], "reasoning_budget": 0, "max_tokens": 900}
    for seed in range(2):
        ((_, arguments),) = calls(llm.create_chat_completion(QUESTION, seed=seed, **options)["choices"][0])
        jsonschema.validate(arguments, schema)


@pytest.mark.filterwarnings("ignore:The grammar does not enforce")
def test_special_tokens_as_quotes_and_inside_text(tmp_path):
    for name, text in (("gemma-4", "a<|channel>b"), ("qwen-3.5", "a<tool_call>b")):
        family = FAMILIES[name]
        markers = [*MARKER.findall(family.reply(family.call)), *family.markers]
        with load(write_model(tmp_path / f"{name}.gguf", markers), family.template) as llm:
            items = {"type": "array", "items": {"enum": ["x", "y"]}, "uniqueItems": True}
            arguments = {"a": text, "b": ["y", "x"]}
            assert said(llm, properties(a={"type": "string"}, b=items), arguments) == arguments


@pytest.mark.parametrize("template", [LFM])
def test_python_s_quotes_and_words(llm):
    schema = properties(a={"type": "object"}, b={"type": "array", "items": {"type": "string"}, "uniqueItems": True})
    written = """a={'k': None, "l": True, 'm': 'it\\'s\\n'}, b=['x', 'y']"""
    expected = {"a": {"k": None, "l": True, "m": "it's\n"}, "b": ["x", "y"]}
    assert said(llm, schema, {"a": 1}, lambda script: script.replace("a=1", written), both_ways=True) == expected
    schema = holding({**properties(k={"type": "integer"}), "additionalProperties": True})
    wrong = said(llm, schema, {"a": 1}, lambda script: script.replace("a=1", "a={'k': 'x'}"), complete=False)
    assert '"k": "x"' not in wrong


@pytest.mark.parametrize("template", [GLM])
def test_white_space_before_the_end_of_a_call(llm):
    def spaced(script):
        return script.replace("</tool_call>", "\n</tool_call>")

    assert said(llm, holding({"type": "integer"}), {"a": 1}, spaced, both_ways=True) == {"a": 1}


ODD = [
    holding({"type": "string", "pattern": r"^[\p{L}\p{N} ]+$"}),
    holding({"$ref": "#/$defs/Kind", "$defs": {"Kind": {"enum": ["b"]}}}),
    {"type": "object", "properties": []},
    [],
    {"type": "string"},
    properties(
        ["a", "undeclared", "e"],
        a={"type": "object", "properties": []},
        b=True,
        c={"$ref": "other.json"},
        d={"type": "datetime", "required": True},
        e={"enum": []},
        f={"type": ["string", "null"], "description": None, "enum": ["a", None]},
    ),
]
ODD_TOOLS = [tool(schema, f"odd{index}") for index, schema in enumerate(ODD)]


@pytest.mark.filterwarnings("ignore:The grammar does not enforce")
@pytest.mark.parametrize("chat_format", ["chatml", "chatml-function-calling", "functionary"])
def test_odd_tools_fail_no_named_format(chat_format):
    with load(chat_format=chat_format, n_ctx=8192) as llm:
        assert "odd5" in planned_prompt(llm, QUESTION, tools=ODD_TOOLS)


@pytest.mark.parametrize("template", [QWEN, GEMMA, "openai-gpt-oss-120b", GENERIC])
def test_an_odd_tool_warns_once_and_the_others_are_still_checked(llm):
    script = written_call(llm, [WEATHER], "odd1", {"a": "x"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        choice = say(llm, script, tools=[*ODD_TOOLS[:4], ODD_TOOLS[5]], parallel_tool_calls=False)["choices"][0]
    assert calls(choice) == [("odd1", {"a": "b"})]
    assert len(caught) == 1


def allowing(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


@pytest.mark.parametrize("template", [QWEN, LFM, INKLING, GENERIC])
def test_allowed_tools_bound_the_call_and_leave_the_prompt(llm):
    ring = tool({}, "gong")
    tools = [*TOOLS, ring]
    assert planned_prompt(llm, QUESTION, tools=tools, tool_choice=allowing("auto", "add")) == planned_prompt(
        llm, QUESTION, tools=tools
    )
    options = {"tools": tools, "parallel_tool_calls": False}
    script = written_call(llm, tools, *SUM)
    assert calls(say(llm, script, tool_choice=allowing("auto", "gong", "add"), **options)["choices"][0]) == [SUM]
    choice = say(llm, script, tool_choice=allowing("auto", "gong"), **options)["choices"][0]
    assert calls(choice) == [("gong", {})]


def test_the_modes_of_allowed_tools():
    with load(template="Qwen-Qwen2.5-7B-Instruct") as llm:

        def reply(script, choice):
            return say(llm, script, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)["choices"][0]

        assert reply("No.", allowing("auto", "add"))["message"]["content"] == "No."
        assert reply(HERMES, allowing("auto"))["message"]["content"] == HERMES
        flat = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "add"}]}
        assert calls(reply(HERMES_SUM.strip(), flat)) == [SUM]
        for wrong in (allowing("auto", "other"), allowing("often", "add"), allowing("required")):
            with pytest.raises(InvalidArgumentError):
                reply("", wrong)


def test_a_json_schema_format_without_a_schema():
    with load() as llm:
        for described, expected in (({"name": "any"}, {"a": 1}), (None, {"a": 1}), (holding({"const": 2}), {"a": 2})):
            reply = say(llm, '{"a": 1}', response_format={"type": "json_schema", "json_schema": described})
            assert json.loads(reply["choices"][0]["message"]["content"]) == expected


def test_a_template_that_shows_the_format_gets_the_real_one():
    schema = holding({"type": "string", "description": "A city"})
    with load(template=DEEPSEEK) as llm:
        options = {"response_format": {"type": "json_object", "schema": schema}, "reasoning_format": "auto"}
        assert json.dumps(schema) in planned_prompt(llm, QUESTION, **options, tools=[ADD], tool_choice="none")


def prefilled(text):
    return [*QUESTION, {"role": "assistant", "content": text}]


REQUIRED = {"tools": [WEATHER], "tool_choice": "required", "assistant_prefill": True, "parallel_tool_calls": False}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_follows_a_prefill(name, tmp_path):
    family = FAMILIES[name]
    markers = [*MARKER.findall(family.reply(family.call, family.closing)), *family.markers]
    with load(write_model(tmp_path / "model.gguf", markers), family.template) as llm:
        ending = "Let me see." + "<|end|><|start|>assistant" * (name == "gpt-oss")
        assert planned_prompt(llm, prefilled("Let me see."), **REQUIRED).endswith(ending)
        choice = say_both_ways(llm, family.call + family.closing, prefilled("Let me see."), **REQUIRED)
        assert (calls(choice), choice["message"]["content"]) == ([ZURICH], None)


@pytest.mark.parametrize(
    "template",
    [FUNCTIONARY, "muse-spark", *(f"CohereForAI-c4ai-command-{name}-tool_use" for name in ("r-plus", "r7b-12-2024"))],
)
def test_a_required_call_opens_the_next_message_if_it_must(llm):
    options = {**REQUIRED, "tools": [tool(holding({"const": 1}))], "logit_bias": {llm.token_eos(): 100}}
    assert "Let me see." in planned_prompt(llm, prefilled("Let me see."), **options)
    script = written_call(llm, [tool({})], "f", {"a": 1})
    assert calls(say(llm, script, prefilled("Let me see."), **options)["choices"][0]) == [("f", {"a": 1})]


@pytest.mark.parametrize("template", ["Qwen-Qwen2.5-7B-Instruct", GENERIC])
def test_a_prefill_may_begin_the_call_and_words_cannot_go_on_for_ever(llm):
    begun, mark, rest = HERMES.partition("Zü")
    assert calls(say_both_ways(llm, rest, prefilled(begun + mark), **REQUIRED)) == [ZURICH]
    options = {**REQUIRED, "tools": [tool({})]}
    assert calls(say(llm, " no" * 100, prefilled("I say"), **options)["choices"][0]) == [("f", {})]


def test_a_required_call_follows_a_prefill_in_a_named_format():
    with load(chat_format="chatml-function-calling") as llm:
        script = 'functions.get_weather:\n{"city": "Zürich"}'
        assert calls(say_both_ways(llm, script, prefilled("Let me see."), **REQUIRED)) == [ZURICH]


@pytest.mark.parametrize("template", [QWEN, "Qwen-Qwen2.5-7B-Instruct", "LFM2.5-Instruct"])
def test_broken_arguments_in_the_history_are_shown(llm):
    question, call, result = history("uct")[0]
    for arguments in ('{"city": "Oslo', "{'city': 'Oslo'}", '["Oslo"]', '{"Oslo": NaN}', " ", "null"):
        call["tool_calls"][0]["function"]["arguments"] = arguments
        assert ("Oslo" in planned_prompt(llm, [question, call, result], tools=[WEATHER])) == ("Oslo" in arguments)


@pytest.mark.parametrize("template", [M3])
def test_minimax_warns_that_it_cannot_have_undeclared_arguments(llm):
    for schema in ({"type": "object", "additionalProperties": True}, holding({}, patternProperties={"^x": {}})):
        with pytest.warns(UserWarning, match="undeclared keys"):
            planned_prompt(llm, QUESTION, tools=[tool(schema)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        planned_prompt(llm, QUESTION, tools=[WEATHER, tool({})])


@pytest.mark.parametrize("template", [FUNCTIONARY])
def test_functionary_tells_words_from_calls(llm):
    options = {"tools": [*TOOLS, tool({}, "allot")]}
    choice = say_both_ways(llm, 'all\nI add\nthese.>>>add\n{"a": 1, "b": 2}>>>allot\n{}', **options)
    assert (choice["message"]["content"], calls(choice)) == ("I add\nthese.", [SUM, ("allot", {})])
    assert calls(say_both_ways(llm, "allot\n{}", **options)) == [("allot", {})]
    assert calls(say_both_ways(llm, '{"a": 1, "b": 2}', tool_choice=named("add"), **options)) == [SUM]


@pytest.mark.parametrize("template", [QWEN, GEMMA, "Qwen-Qwen2.5-7B-Instruct"])
def test_numbers_in_the_history_keep_their_digits(llm):
    question, call, result = history("uct")[0]
    numbers = ["47.376887123", "1e-09", "18446744073709551615", "-129038475610293847561029", "2.5"]
    members = ", ".join(f'"n{index}": {number}' for index, number in enumerate(numbers))
    call["tool_calls"][0]["function"]["arguments"] = f"{{{members}}}"
    prompt = planned_prompt(llm, [question, call, result], tools=[WEATHER])
    assert [number for number in numbers if number not in prompt] == []
