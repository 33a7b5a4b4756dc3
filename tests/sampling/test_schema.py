import codecs
import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest

from llama_cpp import llama_cpp as raw
from llama_cpp._chat.request import arguments_gbnf
from llama_cpp._errors import GrammarError
from llama_cpp._limits import limits
from llama_cpp.llama_grammar import JSON_GBNF, LlamaGrammar
from llama_cpp.llama_grammar import json_schema_to_gbnf as gbnf
from tests.sampling.tools import accepts, llama_cpp_chain, ramble

NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/a~1b"}, "n": {"type": "null"}}}
SCHEMAS = [
    {},
    {"description": "anything"},
    {"type": "string"},
    {"type": "string", "minLength": 3, "maxLength": 300},
    {"type": "integer", "minimum": 731},
    {"type": "integer", "minimum": 101},
    {"type": "integer", "maximum": -105},
    {"type": "integer", "minimum": 10**30, "exclusiveMaximum": 10**30 + 2},
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    {"type": "number", "minimum": 1e-30, "maximum": 2e-30},
    {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308},
    {"type": ["string", "integer", "null"], "maxLength": 2, "maximum": 4},
    {"enum": ["a\nb", 'q"\\', "é😀", 1.5, None, {"a": [1]}, "\ud800"]},
    {"type": "string", "enum": ["a", 1, None, "long"], "maxLength": 2},
    {"const": None},
    {"type": "string", "pattern": r"^\d{3}-[A-F\d]+(x|yy)?\.\w$"},
    {"type": "string", "pattern": r'^[^a]{2}.["\\]\t[^\W\d][\x01]$'},
    {"type": "string", "pattern": "^a$|^b+$|^https?://"},
    {"type": "string", "pattern": "^x[a-z]*$", "minLength": 4, "maxLength": 6},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
    {"type": "array", "maxItems": 0},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "string"}], "items": {"const": 2}, "minItems": 3},
    {"type": "array", "prefixItems": [{"const": 1}], "items": False},
    {"type": "object", "required": ["unlisted"]},
    {"properties": {"a": {"type": "integer"}, "ab": {"const": 1}, '"]-^\\': {"const": 2}, "": {"const": 3}},
     "additionalProperties": {"type": "null"}},
    {"properties": {"root": {"const": 1}, "sp": {"const": 2}, "never": False}, "required": ["root", "sp"]},
    {"$ref": "#/$defs/a~1b", "$defs": {"a/b": NODE}},
    {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"const": 0}]}, "maxItems": 1},
    {"type": "array", "items": {"$ref": "#", "minItems": 0}, "maxItems": 1},
    {"allOf": [{"type": "number", "minimum": 3}, {"type": "integer", "maximum": 5}]},
    {"allOf": [{"properties": {"a": {"minimum": 1}}}, {"properties": {"a": {"maximum": 2}}, "required": ["a"]}]},
    {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"allOf": [{"items": {"type": "null"}}, {"prefixItems": [{"type": ["string", "null"]}]}]},
    {"type": "integer", "anyOf": [{"type": "string"}, {"minimum": 5, "maximum": 6}]},
]  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_whatever_the_grammar_allows_is_valid(model, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    grammar = gbnf(json.dumps(schema))
    for seed in range(25):
        text, ended = ramble(model, grammar, seed)
        assert ended
        validator.validate(json.loads(text.decode()))


def test_integer_bounds_are_exact(model):
    choose = random.Random(0)
    for _ in range(80):
        low, high = sorted(choose.choice([-1, 1]) * choose.randrange(10 ** choose.randint(1, 4)) for _ in range(2))
        bounds = choose.choice([{"minimum": low}, {"maximum": high}, {"minimum": low, "maximum": high}])
        grammar = gbnf({"type": "integer", **bounds})
        for n in {0, 9, -10, 100, low - 1, low, high, high + 1, choose.randint(low, high), low // 10, high * 10}:
            assert accepts(model, grammar, str(n)) == (bounds.get("minimum", n) <= n <= bounds.get("maximum", n))
        assert not accepts(model, grammar, f"0{abs(high)}")


def test_number_bounds_are_exact(model):
    choose = random.Random(1)
    for _ in range(60):
        low, high = sorted(round(choose.uniform(-150, 150), choose.randrange(3)) for _ in range(2))
        grammar = gbnf({"type": "number", "minimum": low, "exclusiveMaximum": high + 1})
        for near in (low, high + 1, 0.001, round(choose.uniform(low, high))):
            for text in (f"{near + step:.3f}" for step in (-0.01, 0, 0.01)):
                for spelling in {text, text.rstrip("0").rstrip(".")} - {"-0", "-0.000"}:
                    assert accepts(model, grammar, spelling) == (low <= float(spelling) < high + 1), (low, high)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "maxLength": 300}, "é" * 300, "a" * 301),
        ({"type": "string", "maxLength": 2500}, "a" * 2500, "a" * 2501),
        ({"items": {"const": 1}, "maxItems": 1500}, [1] * 1500, [1] * 1501),
        ({"pattern": "b+c"}, "abbcd", "ac"),
        ({"pattern": "^(?<year>\\d{4})$"}, "2024", "202"),
        ({"format": "date"}, "2024-02-29", "2100-02-29"),
        ({"format": "date-time"}, "2000-02-29T23:59:00.123+01:00", "2024-04-31T00:00:00Z"),
        ({"type": "integer", "minimum": 3, "exclusiveMinimum": True}, 4, 3),
        ({"items": [{"const": 1}, {"const": 2}]}, [1, 2], [1, 2, 3]),
        ({"properties": {"a": {"const": 1}}}, {"a": 1}, {"a": 1, "b": 2}),
        ({"properties": {"ab": {"const": 1}}, "additionalProperties": True}, {"a": 2, "abc": [3]}, {"ab": 2}),
        ({"properties": {"a": {}, "b": {}}, "required": ["b"]}, {"a": "x", "b": 1}, {"a": 1}),
        ({"type": "object", "properties": {}}, {"any": {"key": 1}}, []),
        ({"properties": []}, {"any": 1}, []),
        ({"type": "integer"}, 1290384756102938475, 1.5),
        ({"type": "integer", "minimum": 0}, 2**256 - 1, -1),
        ({"type": "number", "minimum": 0}, 2.5e-07, -2.5e-07),
        ({"type": "number", "maximum": 1, "exclusiveMinimum": 0}, 1e-05, 1e22),
        ({"enum": [2.0]}, 2, 3),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "integer", "multipleOf": 3600, "minimum": 1}, 86400, 86401),
        ({"patternProperties": {"^x-": {"type": "null"}}}, {"x-a": None}, {"y": None}),
        ({"propertyNames": {"maxLength": 2}, "minProperties": 1}, {"ab": 1}, {"abc": 1}),
        ({"pattern": "^(abc)*$|^x{4}$", "minLength": 4, "maxLength": 5}, "xxxx", "abc"),
        ({"pattern": r"^(?=.*\d)(?=.*[a-z]).+$", "minLength": 8, "maxLength": 5000}, "password1", "passwords"),
        ({"format": "email", "maxLength": 12}, "a.b+c@d-e.fg", "a.b+c@d-e.fgh"),
        ({"format": "uri"}, "https://u@[::1]:80/a%20b?c#d", "example.com/a b"),
        ({"format": "uri-reference"}, "../a?b", "a b"),
        ({"format": "hostname"}, "a-1.example.com", "-a.com"),
        ({"format": "ipv4"}, "192.168.0.255", "192.168.0.256"),
        ({"format": "ipv6"}, "2001:db8::1", "1::2::3"),
        ({"format": "duration"}, "P1DT2H", "P1H"),
        ({"format": "json-pointer"}, "/a~1b", "/a~2"),
        (
            {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": {"type": "null"}},
            {"a": 1, "b": None},
            {"b": 1},
        ),
        ({"items": {"$ref": "#n"}, "definitions": {"x": {"$id": "#n", "type": "null"}}}, [None], [1]),
        ({"properties": {f"p{i}": {"const": i} for i in range(3000)}}, {"p7": 7, "p2999": 2999}, {"p7": 8}),
        ({"enum": [f"city {i}" for i in range(20000)]}, "city 19999", "city 20000"),
    ],
    ids=range(37),
)
def test_what_is_allowed(model, schema, good, bad):
    assert accepts(model, gbnf(schema), json.dumps(good, ensure_ascii=False))
    assert not accepts(model, gbnf(schema), json.dumps(bad, ensure_ascii=False))


def test_a_long_chain_of_definitions_is_not_deep(model):
    links = {f"d{i}": {"properties": {"x": {"$ref": f"#/$defs/d{(i + 1) % 500}"}}} for i in range(500)}
    assert accepts(model, gbnf({"$ref": "#/$defs/d0", "$defs": links}), '{"x": {"x": {}}}')


def test_prop_order(model):
    schema = json.dumps({"properties": {name: {"const": 0} for name in "abc"}, "required": list("abc")})
    assert accepts(model, gbnf(schema, ["c", "b"]), '{"c": 0, "b": 0, "a": 0}')
    assert not accepts(model, gbnf(schema, ["c", "b"]), '{"b": 0, "c": 0, "a": 0}')


def test_keys_come_in_any_order_and_each_once(model):
    grammar = gbnf({"properties": {name: {"const": 0} for name in "abc"}, "required": ["a", "c"]})
    for length in range(5):
        for keys in itertools.product("abcd", repeat=length):
            text = "{" + ", ".join(f'"{key}": 0' for key in keys) + "}"
            assert accepts(model, grammar, text) == (sorted(keys) in (list("ac"), list("abc"))), text


@pytest.mark.parametrize(
    ("schema", "good", "stuck"),
    [
        ({"additionalProperties": {"const": 0}}, '{"é": 0, "éa": 0}', r'{"é": 0, "\u00e9"'),
        ({"type": "object"}, '{"a": {"a": 1}, "b": 1}', '{"a": {"b": 1}, "a"'),
        ({"propertyNames": {"pattern": "^[ab]$"}}, '{"a": 0, "b": 0}', '{"a": 0, "b": 0,'),
        ({"properties": {"a": {}, "b": {}}, "required": ["b"], "maxProperties": 1}, '{"b": 0}', '{"a'),
        ({"items": {"enum": ["ab", "ac"]}, "uniqueItems": True}, '["ab", "ac"]', '["ab", "ab'),
        ({"items": {"type": "boolean"}, "uniqueItems": True}, "[true, false]", "[true, false,"),
        ({"items": {"type": "number"}, "uniqueItems": True}, "[1, 1.01]", "[10, 1.0e1]"),
        ({"contains": {"const": 1}, "maxItems": 2}, "[0, 1]", "[0, 0"),
        ({"pattern": "^(abc)*$|^x{4}$", "minLength": 4, "maxLength": 5}, '"xxxx"', '"a'),
        ({"type": "string"}, r'"\ud83d\ude00"', r'"\ud83d"'),
        ({"type": "string", "pattern": "^.+$"}, r'"\u00e9\ud83d\ude00"', r'"\ude'),
    ],
    ids=range(11),
)
def test_a_model_is_not_let_into_a_dead_end(model, schema, good, stuck):
    assert accepts(model, gbnf(schema), good)
    assert accepts(model, gbnf(schema), stuck[:-1], end=False)
    assert not accepts(model, gbnf(schema), stuck, end=False)


def test_open_objects(model):
    schema = json.dumps({"properties": {"a": {"const": 0}}, "required": ["a"]})
    closed, opened = (LlamaGrammar.from_json_schema(schema, open_objects=flag)._grammar for flag in (False, True))
    for text in ('{"b": 1, "a": 0}', "[]"):
        assert accepts(model, opened, text)
        assert not accepts(model, closed, text)
    assert not accepts(model, opened, '{"a": 0, "a": 1}')


def test_any_json_object_has_whole_numbers_and_whole_characters(model):
    assert accepts(model, JSON_GBNF, r'{"id": 1290384756102938475, "x": 1e10, "face": "\ud83d\ude00"}')
    assert not accepts(model, JSON_GBNF, r'{"face": "\ud83d"}')


def test_unions_inside_unions_do_not_multiply_the_work(model):
    kinds = [{"properties": {"next": {"$ref": "#"}, "tag": {"const": tag}}, "required": ["tag"]} for tag in range(8)]
    text = '{"next": ' * 60 + '{"tag": 0}' + ', "tag": 7}' * 60
    assert accepts(model, gbnf({"type": "object", "oneOf": kinds}), text)


def test_the_scalars_in_a_set_of_anything_are_unique(model):
    with pytest.warns(UserWarning, match="uniqueItems of objects"):
        grammar = gbnf({"type": "array", "uniqueItems": True})
    assert accepts(model, grammar, '["a", ["a"], "1", 1, {"a": 1}]')
    assert not accepts(model, grammar, '["a", {}, "a"]')


def test_a_set_from_a_long_enum_stays_within_the_work_limit(model, monkeypatch):
    monkeypatch.setattr(limits, "grammar_steps", 100_000)
    grammar = gbnf({"items": {"enum": [f"city {index}" for index in range(5000)]}, "uniqueItems": True})
    assert accepts(model, grammar, '["city 1", "city 10", "city 4999"]')
    assert not accepts(model, grammar, '["city 1", "city 1"]')


def test_what_was_said_survives_when_the_matchers_tables_are_cleared(model):
    names = [f"p{index}" for index in range(1000)]
    grammar = gbnf({"properties": {name: {"const": 0} for name in names}, "additionalProperties": True})
    start = json.dumps(dict.fromkeys(["other", *names[::-5]], 0))[:-1]
    assert accepts(model, grammar, start + ', "p0": 0}')
    for repeated in ("p999", "other"):
        assert not accepts(model, grammar, f'{start}, "{repeated}"', end=False)


@pytest.mark.parametrize("schema", SCHEMAS[15:], ids=range(15, len(SCHEMAS)))
def test_llama_cpps_own_matcher_reads_the_text_too(model, schema):
    row = np.zeros(model.n_vocab, np.float32)
    row[[*b'"]}', model.eos]], row[128:256] = 5, -np.inf
    theirs = raw.llama_sampler_init_grammar(model.vocab, gbnf(schema).encode(), b"root")
    assert theirs
    with llama_cpp_chain(theirs, raw.llama_sampler_init_dist(1)) as pick:
        tokens = itertools.takewhile(lambda token: token not in model.end_tokens, map(pick, [row] * 3000))
        text = b"".join(model.piece(token, True) for token in tokens)
    jsonschema.Draft202012Validator(schema).validate(json.loads(text))


def inner(kind):
    return {"$ref": "#/$defs/value", "$defs": {"value": {"type": kind}}}


@pytest.mark.parametrize(
    ("part", "good", "bad", "warning"),
    [
        ({"type": "string", "pattern": r"^[\p{L}\p{N} ]+$"}, "Zoë 北京 ٣", "a!", None),
        ({"prefixItems": [inner("string"), inner("null")]}, ["a", None], ["a", "a"], None),
        ({"type": "object", "properties": [], "required": {}}, {"a": 1}, 1, None),
        ({"type": "INT"}, 1, "a", None),
        ({"anyOf": [{"$ref": "#/properties/odd"}, {"type": "null"}]}, None, 1, None),
        ({"type": "string", "pattern": "(", "maxLength": 2}, "((", "(((", "pattern cannot be used"),
        ({"pattern": r"^a\p{Script=Greek}$"}, "aβ", "bβ", "Script=Greek"),
        ({"type": "array", "items": {"$ref": "https://example.com/a.json"}}, [1], 1, "does not point into"),
        ({"type": "integer", "minimum": "1", "maximum": 5}, 0, 6, "minimum cannot be"),
        ({"type": "text", "maxLength": 1}, "a", "aa", "not a type"),
        ({"properties": {"a": {"enum": []}}, "required": ["a"]}, {"a": 1}, {}, "no value"),
        ({"$ref": "#/properties/odd", "type": "null"}, None, 1, "its own target"),
    ],
    ids=range(12),
)
def test_only_the_odd_part_of_a_tool_is_loosened(model, recwarn, part, good, bad, warning):
    parameters = {"properties": {"odd": part, "n": {"type": "integer"}}, "required": ["odd", "n"]}
    grammar = arguments_gbnf({"name": "f", "parameters": parameters})
    assert [warning in str(one.message) for one in recwarn] == [True] * bool(warning)
    for odd, n, allowed in ((good, 1, True), (bad, 1, False), (good, "1", False)):
        assert accepts(model, grammar, json.dumps({"odd": odd, "n": n})) == allowed


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


def doubling(levels):
    links = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{levels}": {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"enum": []}, "enum leaves no value"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, r"#/\$defs/gone.*leads nowhere"),
        ({"$ref": "other.json#/a"}, "does not point into this schema"),
        ({"$ref": "#"}, "schema_depth"),
        ({"properties": {"a": {"type": "text"}}}, "#/properties/a: 'text' is not a type"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no number"),
        ({"type": "string", "maxLength": -1}, "maxLength must be"),
        ({"type": "string", "pattern": "("}, "pattern cannot be used"),
        ({"enum": ["a"], "pattern": "b"}, "enum leaves no value"),
        ({"properties": ["a"]}, "properties cannot be"),
        ("[]", "expected a schema"),
        ('{"minimum": NaN}', "NaN"),
        ('{\n"a": }', "not JSON.*line 2"),
        ({"const": {1}}, "cannot be read"),
        (nested(101), "schema_depth"),
        (nested(100_000), "nested too deeply"),
        (doubling(40), "schema_nodes"),
        ({"pattern": "." * 1_000_000}, "schema_nodes"),
        ({"pattern": "a" * 100_000, "anyOf": [{}] * 50_000}, "schema_nodes"),
    ],
    ids=range(19),
)
def test_a_bad_schema_is_refused_with_the_reason(schema, message):
    with pytest.raises(GrammarError, match=message):
        gbnf(schema)


def test_patterns_for_keys_are_given_up_before_the_schema_is(model, monkeypatch):
    monkeypatch.setattr(limits, "schema_nodes", 200)
    large = {"properties": {f"p{index}": {} for index in range(300)}}
    with pytest.warns(UserWarning, match="patternProperties"):
        grammar = gbnf({"properties": {"a": {"const": 1}}, "patternProperties": {"^x": large}})
    assert accepts(model, grammar, '{"a": 1}')
    assert not accepts(model, grammar, '{"a": 2}')


def test_the_depth_is_adjustable(model, monkeypatch):
    monkeypatch.setattr(limits, "schema_depth", 120)
    assert accepts(model, gbnf(nested(120)), "[" * 120 + "]" * 120)


def test_text_that_is_not_json_raises_what_json_raises():
    with pytest.raises(json.JSONDecodeError):
        gbnf("{")


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"type": "integer", "multipleOf": 1_000_003}, "multipleOf"),
        ({"pattern": r"(a)\1"}, "back-reference"),
        ({"pattern": "(?<!ab)c"}, "look-behind"),
        ({"pattern": "^(?!b)[ab]*a[ab]{30}$"}, "too many states"),
        ({"format": "regex"}, "format regex"),
        ({"items": {"type": "object"}, "uniqueItems": True}, "uniqueItems"),
        ({"contains": {"const": 1}, "maxContains": 2}, "maxContains"),
        ({"oneOf": [{"type": "string"}, {"type": "string", "format": "phone"}]}, "oneOf"),
        ({"type": "object", "dependentRequired": {f"a{i}": [f"b{i}"] for i in range(40)}}, "dependentRequired"),
    ],
)
def test_what_cannot_be_enforced_is_a_warning(schema, name):
    with pytest.warns(UserWarning, match=re.escape(name)):
        gbnf(schema)


def test_a_schema_saved_on_windows():
    text = json.dumps({"properties": {"é": {"type": "string"}}}, indent=2, ensure_ascii=False)
    saved = text.replace("\n", "\r\n")
    for variant in ("\ufeff" + saved, codecs.BOM_UTF8 + saved.encode(), saved.encode("utf-16")):
        assert gbnf(variant) == gbnf(text)
