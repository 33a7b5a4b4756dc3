"""Schemas as people write them: with contradictions, and in the dialects of other tools."""

import json

import pytest

from llama_cpp._chat.request import arguments_gbnf
from llama_cpp.llama_grammar import json_schema_to_gbnf as gbnf
from tests.chat.support import load, say, written_call
from tests.chat.test_template_schemas import tool
from tests.sampling.tools import accepts, ramble

TEXT, NULL = {"type": "string"}, {"type": "null"}
DIGITS_AS_TEXT = {"type": "integer", "enum": ["1", "2"]}
MANY = dict.fromkeys("abcdefghijklmno", 0)
CONTRADICTIONS = [
    (DIGITS_AS_TEXT, 1),
    ({"type": "array", "items": TEXT, "enum": ["a", "b"]}, ["a"]),
    ({"type": "string", "pattern": "/^[a-z]+$/"}, "abc"),
    ({"type": ["string", "null"], "pattern": "/^[a-z]+$/"}, "abc"),
    ({"type": "string", "enum": []}, "a"),
    ({"type": "string", "format": "date", "maxLength": 8}, "20240101"),
    ({"type": "integer", "minimum": 5, "maximum": 1}, 3),
    ({"type": "array", "items": DIGITS_AS_TEXT}, [1]),
    ({"type": "array", "minItems": 2, "maxItems": 1}, [1]),
    ({"type": "object", "additionalProperties": DIGITS_AS_TEXT}, {"k": 1}),
    ({"properties": {"id": TEXT}, "required": ["ID"], "additionalProperties": False}, {"ID": "a"}),
    ({"anyOf": [DIGITS_AS_TEXT, NULL]}, 1),
    ({"allOf": [{"type": "integer"}, TEXT]}, 1),
    ({**DIGITS_AS_TEXT, "nullable": True}, 1),
    ({"$ref": "#/$defs/odd"}, 1),
]


def allowed(model, grammar, *values):
    return [accepts(model, grammar, json.dumps(value)) for value in values]


@pytest.mark.parametrize(("part", "meant"), CONTRADICTIONS, ids=range(len(CONTRADICTIONS)))
def test_an_optional_part_that_nothing_fits_is_not_dropped_in_silence(model, part, meant):
    schema = {"properties": {"x": part, "q": TEXT}, "$defs": {"odd": DIGITS_AS_TEXT}}
    with pytest.warns(UserWarning, match="a broken part .* at #/"):
        grammar = arguments_gbnf({"name": "f", "parameters": schema})
    assert allowed(model, grammar, {"x": meant}, {"q": 1}) == [True, False]
    with pytest.warns(UserWarning, match="no value fits: .* at #/"):
        assert allowed(model, gbnf(json.dumps(schema)), {"x": meant}, {"q": "a"}) == [False, True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("never", [False, {"not": {}}, {"allOf": [False]}])
def test_a_part_that_is_forbidden_on_purpose_stays_so(model, never):
    grammar = arguments_gbnf({"name": "f", "parameters": {"properties": {"x": never, "q": TEXT}}})
    assert allowed(model, grammar, {"x": 1}, {"q": "a"}) == [False, True]


@pytest.mark.parametrize(
    ("pattern", "good", "bad", "warns"),
    [
        (r"^[[:alnum:]_]+$", "abc_1", "a_]", False),
        (r"^[^[:space:][:punct:]][[:^digit:]]$", "a-", "a1", False),
        (r"^[\040-\176]+$", "abc xyz", "\t", False),
        (r"^a\040\101\0$", "a A\0", "a 1\0", False),
        (r"^a{,3}$", "aa", "aaaa", False),
        (r"^\Qa.b\E+\\Q$", "a.bb\\Q", "axb\\Q", False),
        (r"^[]a]\e$", "]\x1b", "ae", False),
        (r"^a\h+$", "a \t", "b ", True),
        (r"^a[^\h]\R$", "ah\r\n", "bh\n", True),
        (r"^[a-z&&[^b]]!$", "a!", "a]!", True),
        (r"^[[:vowel:]]!$", "a!", "v]!", True),
    ],
)
def test_patterns_of_other_dialects(model, recwarn, pattern, good, bad, warns):
    assert allowed(model, gbnf(json.dumps({"pattern": pattern})), good, bad) == [True, False]
    assert bool(recwarn) == warns


@pytest.mark.parametrize("divisor", [0.5, 1])
def test_unique_multiples(model, divisor):
    rating = {"type": "number", "multipleOf": divisor, "minimum": 0, "maximum": 3}
    grammar = gbnf(json.dumps({"items": rating, "uniqueItems": True, "minItems": 4}))
    assert accepts(model, grammar, "[1.00, 2, 0, 3.0]")
    for seed in range(10):
        values = json.loads(ramble(model, grammar, seed)[0])
        assert len(set(values)) == len(values) >= 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({**TEXT, "nullable": True}, [None, "a"], [1]),
        ({**TEXT, "nullable": False}, ["a"], [None]),
        ({**TEXT, "enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"allOf": [{"$ref": "#/$defs/a"}], "nullable": True, "$defs": {"a": TEXT}}, [None, "a"], [1]),
        ({"type": "object", "required": ["id"]}, [{"name": "n", "id": 1}], [{"name": "n"}]),
        ({"required": ["id"]}, [{**MANY, "id": 1, "y": 1, "z": 1}], [{**MANY, "y": 1, "z": 1, "id": 1}]),
        ({"contains": TEXT, "unevaluatedItems": False}, [["a", "b"]], [["a", 1], []]),
        ({"contains": TEXT, "unevaluatedItems": NULL}, [[None, "a"]], [["a", 1], [None]]),
    ],
)
def test_keywords_mean_what_their_authors_do(model, schema, good, bad):
    assert allowed(model, gbnf(json.dumps(schema)), *good, *bad) == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "MiniMax-M3"])
def test_a_loosened_argument_keeps_its_type_where_calls_are_not_json(template):
    tools, meant = [tool({"type": "object", "properties": {"x": CONTRADICTIONS[1][0]}})], {"x": ["a"]}
    with load(template=template, n_ctx=8192) as llm, pytest.warns(UserWarning, match="a broken part"):
        reply = say(llm, written_call(llm, [tool({})], "f", meant), tools=tools, parallel_tool_calls=False)
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == meant
