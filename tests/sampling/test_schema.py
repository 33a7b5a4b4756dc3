import codecs
import json
import random
import re

import jsonschema
import pytest

from llama_cpp._errors import GrammarError
from llama_cpp._limits import limits
from llama_cpp.llama_grammar import json_schema_to_gbnf as gbnf
from tests.sampling.tools import accepts, ramble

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
    {"type": "string", "pattern": r"^\d{3}-[A-F\d]+(x|yy)?\.\w\W\s\S\D$"},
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
        ({"properties": {"a": {}, "b": {}}, "required": ["b"]}, {"b": 1, "a": "x"}, {"a": 1, "b": 2}),
        ({"properties": {f"p{i}": {"const": i} for i in range(3000)}}, {"p7": 7, "p2999": 2999}, {"p7": 8}),
        ({"enum": [f"city {i}" for i in range(20000)]}, "city 19999", "city 20000"),
    ],
    ids=range(14),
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
    assert not accepts(model, gbnf(schema), '{"c": 0, "b": 0, "a": 0}')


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
        ({"type": "string", "pattern": r"(a)\1"}, "back-references"),
        ({"properties": []}, "properties cannot be"),
        ("[]", "expected a schema"),
        ('{"minimum": NaN}', "NaN"),
        ('{\n"a": }', "not JSON.*line 2"),
        ({"const": {1}}, "cannot be read"),
        (nested(101), "schema_depth"),
        (nested(100_000), "nested too deeply"),
        (doubling(40), "schema_nodes"),
        ({"pattern": "." * 1_000_000}, "schema_nodes"),
        ({"const": "a" * 1_000_000, "anyOf": [{}] * 50_000}, "schema_nodes"),
    ],
    ids=range(19),
)
def test_a_bad_schema_is_refused_with_the_reason(schema, message):
    with pytest.raises(GrammarError, match=message):
        gbnf(schema)


def test_the_depth_is_adjustable(model, monkeypatch):
    monkeypatch.setattr(limits, "schema_depth", 120)
    assert accepts(model, gbnf(nested(120)), "[" * 120 + "]" * 120)


def test_text_that_is_not_json_raises_what_json_raises():
    with pytest.raises(json.JSONDecodeError):
        gbnf("{")


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"type": "integer", "multipleOf": 3}, "multipleOf"),
        ({"enum": ["a"], "pattern": "b"}, "pattern beside an enum"),
        ({"pattern": "^(?!a).$"}, "look-around"),
        ({"pattern": "^a*b*$", "maxLength": 3}, "maxLength beside a pattern"),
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
