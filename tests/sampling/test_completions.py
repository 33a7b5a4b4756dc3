"""Sampling and grammars as a user reaches them."""

import contextlib
import json
import re

import jsonschema
import pytest

import llama_cpp
from llama_cpp import LlamaGrammar, llama_grammar
from tests.sampling.tools import accepts, ramble
from tests.support import models
from tests.support.process import STOCK_KERNELS, run_python
from tests.support.reference import run_reference

PERSON = {
    "type": "object",
    "properties": {
        "nickname": {"type": "string", "maxLength": 8},
        "age": {"type": "integer"},
        "role": {"enum": ["admin", "guest"]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["age", "role"],
}
SAMPLED = [
    {},
    {"temperature": -1},
    {"temperature": 0, "repeat_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.1},
    {"temperature": 1.4, "top_k": 0, "typical_p": 0.8, "tfs_z": 0.5},
    {"mirostat_mode": 1},
    {"mirostat_mode": 2, "mirostat_tau": 3},
    {"mirostat_mode": 9},
]

JOB = """
import json, sys, llama_cpp
llm = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, flash_attn=False, verbose=False)
texts = []
for prompt, schema, options in json.loads(sys.argv[2]):
    # The order that the reference forces on keys.
    text = schema and llama_cpp.llama_grammar.json_schema_to_gbnf(json.dumps(schema), schema.get("required"))
    grammar = schema and llama_cpp.LlamaGrammar.from_string(text)
    llm.reset()
    texts.append(llm(prompt, grammar=grammar, seed=3, **options)["choices"][0]["text"])
print(json.dumps(texts))
"""


def from_both(path, jobs):
    return [
        json.loads(run(JOB, path, json.dumps(jobs), env=STOCK_KERNELS).stdout) for run in (run_python, run_reference)
    ]


def test_seeded_output_equals_the_references():
    jobs = [("Hello", None, {"max_tokens": 40, **options}) for options in SAMPLED]
    ours, theirs = from_both(models.tiny(), jobs)
    assert ours == theirs
    assert len(set(ours)) == len(SAMPLED) - 1  # an unknown mirostat mode is mode 0


def test_output_under_a_schema_equals_the_references():
    ours, theirs = from_both(
        models.smollm(),
        [
            ("A guest of 30, as JSON: ", PERSON, {"temperature": 0, "max_tokens": 50}),
            ("A guest of 30, as JSON: ", PERSON, {"temperature": 0.8, "max_tokens": 50}),
            ("Primes, as JSON: ", {"items": {"type": "number"}, "maxItems": 3}, {"temperature": 0, "max_tokens": 30}),
        ],
    )
    assert ours == theirs
    jsonschema.validate(json.loads(ours[0]), PERSON)


def test_the_grammars_describe_the_references_languages(model):
    names = [name for name in vars(llama_grammar) if name.endswith("_GBNF")]
    code = """
import json, sys
from llama_cpp import llama_grammar
texts = [getattr(llama_grammar, name) for name in sys.argv[2:]]
print(json.dumps([*texts, llama_grammar.json_schema_to_gbnf(sys.argv[1])]))
"""
    schema = json.dumps({**PERSON, "properties": {**PERSON["properties"], "nickname": {"type": ["number", "null"]}}})
    theirs = json.loads(run_reference(code, schema, *names).stdout)
    ours = [*(getattr(llama_grammar, name) for name in names), llama_grammar.json_schema_to_gbnf(schema)]
    assert len(ours) == 8
    for pair in zip(ours, theirs, strict=True):
        # Our JSON has longer numbers and keys in any order, and no halves of a surrogate pair.
        is_json = pair[0] in (llama_grammar.JSON_GBNF, ours[-1])
        for first, second in (pair[::-1], pair)[: 2 - is_json]:
            for seed in range(30):
                text, ended = ramble(model, first, seed, limit=300)
                if not (is_json and re.search(rb"(?i)\\ud[89a-f]", text)):
                    assert accepts(model, second, text, end=ended), text


@pytest.mark.parametrize(
    "options",
    [
        {"dry_multiplier": 5, "dry_allowed_length": 0},
        {"xtc_probability": 1, "xtc_threshold": 0.02},
        {"top_n_sigma": 0.1},
        {"dynatemp_range": 5},
        {"reasoning_budget": 2, "reasoning_start_in_prompt": True},
    ],
    ids=str,
)
def test_newer_options_reach_the_sampler(llm, options):
    plain, changed = (llm("Hello", max_tokens=80, seed=1, **given)["choices"][0]["text"] for given in ({}, options))
    assert plain != changed


def test_ignore_eos(llm):
    options = {"max_tokens": 5, "logit_bias": {llm.token_eos(): 100}}
    assert llm("a", **options)["choices"][0]["finish_reason"] == "stop"
    assert llm("a", ignore_eos=True, **options)["usage"]["completion_tokens"] == 5


def test_a_real_model_keeps_to_the_bounds():
    with contextlib.closing(llama_cpp.Llama(models.smollm(), n_threads=1, verbose=False)) as llm:
        grammar = LlamaGrammar.from_json_schema('{"type": "integer", "minimum": 731, "maximum": 9999}')
        assert int(llm("2 + 2 =", grammar=grammar, temperature=0)["choices"][0]["text"]) >= 731


def test_no_grammar_or_row_kills_or_hangs_the_process():
    result = run_python(
        r"""
import sys
import numpy as np
from llama_cpp import Llama, LlamaError, LlamaGrammar

llm = Llama(sys.argv[1], n_threads=1, verbose=False)

def say(text=None, **options):
    grammar = None if text is None else LlamaGrammar.from_string(text)
    return llm("a", max_tokens=40, temperature=0, grammar=grammar, **options)["choices"][0]["text"]

usual = say()
assert set(say('root ::= "a"{2000000000}')) == {"a"}
forks = "".join(f'r{i} ::= r{i + 1} "a" | r{i + 1} "b"\n' for i in range(60))
for text, options, message in [
    ('root ::= ("a"', {}, "line 1, column 10"),
    ("", {}, "blank"),
    ('root ::= root "a"', {}, "left-recursive"),
    ('root ::= "a"\0', {}, "NUL"),
    ("root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000, {}, "grammar_depth"),
    ('root ::= "a"{5,2}', {}, "upper bound"),
    (r"root ::= [^\x00-\U0010FFFF]", {}, "allows no token"),
    ('root ::= "%"', {"logit_bias": {37: -np.inf}}, "banned"),
    ('root ::= "%" root "b" | "%" root "c"', {}, "grammar_steps"),
    ('root ::= ("a"?){2000000000}', {}, "grammar_steps"),
    (f'root ::= r0\n{forks}r60 ::= "a"', {}, "grammar_steps"),
    (None, {"logits_processor": [lambda ids, row: row * np.nan]}, "NaN"),
    (None, {"logits_processor": [lambda ids, row: row - np.inf]}, "-inf"),
]:
    try:
        say(text, **options)
    except LlamaError as error:
        assert message in str(error), error
    else:
        sys.exit(f"no error for {message}")
    assert say() == usual
""",
        models.tiny(),
    )
    assert result.stderr == ""
