"""Lazy grammars, prefill and the reasoning budget, on a model that wants to say a given text."""

import pytest

from llama_cpp._errors import GrammarError
from llama_cpp._native.grammar import Grammar
from tests.sampling.tools import preferring, sampler, vocabulary
from tests.support import models

CALL = 'root ::= "<call>" "1"{3} "</call>"'


def says(model, wanted, **options):
    text = b""
    with sampler(model, temperature=0, **options) as greedy:
        for token in wanted.encode() if isinstance(wanted, str) else wanted:
            token = greedy.sample(preferring(model, token))
            if token in model.end_tokens:
                break
            text += model.piece(token, True)
    return text.decode()


def test_text_is_free_until_the_trigger(model):
    grammar = Grammar(CALL, trigger_patterns=("<call>",))
    assert says(model, "no <cal> here", grammar=grammar) == "no <cal> here"
    assert says(model, "so <call>xxxxxxxxxxxxxx", grammar=grammar) == "so <call>111</call>"
    assert says(model, "." * 9000 + "<call>xx", grammar=grammar).endswith(".<call>11")


def test_the_grammar_starts_at_the_first_group_even_inside_a_token():
    with vocabulary(models.vocab("gpt-2")) as model:
        wanted = model.tokenize(b"go to the the the", False, False)
        grammar = Grammar('root ::= "o" "!"', trigger_patterns=("go t(o)",))
        assert says(model, wanted, grammar=grammar) == "go to!"


def test_a_trigger_token(model):
    (start,) = model.tokenize(b"<|im_start|>", False, True)
    grammar = Grammar('root ::= "<|im_start|>" "1"', trigger_tokens=(start,))
    assert says(model, [65, start, 65, 65], grammar=grammar) == "A<|im_start|>1"


def test_an_anchored_trigger_stands_for_the_whole_text(model):
    grammar = Grammar('root ::= " to" "1"', trigger_patterns=(r"^\s+to$",))
    assert says(model, " toxx", grammar=grammar) == " to1"
    assert says(model, "x toxx", grammar=grammar) == "x toxx"


def test_a_trigger_that_the_grammar_refuses_is_passed_over(model):
    grammar = Grammar('root ::= "<a>" "1"', trigger_patterns=("<.>",))
    assert says(model, "<b>x<a>xx", grammar=grammar) == "<b>x<a>1"


def test_thoughts_fire_no_trigger(model):
    grammar = Grammar(CALL, trigger_patterns=("<call>",))
    assert says(model, "<think><call>x</think><call>x", grammar=grammar) == "<think><call>x</think><call>1"
    opened = Grammar(CALL, trigger_patterns=("<call>",), prefill="<think>")
    assert says(model, "<call>x</think><call>x", grammar=opened) == "<call>x</think><call>1"


def test_a_closing_tag_may_be_the_trigger(model):
    options = {"grammar": Grammar(CALL, trigger_patterns=("<call>",)), "reasoning_end": ("</think>", "<call>")}
    assert says(model, "<think>a<call>x", **options) == "<think>a<call>1"


def test_prefill(model):
    assert says(model, "xxxxxxxxxxxxxxxx", grammar=Grammar(CALL, prefill="<call>1")) == "11</call>"
    with pytest.raises(GrammarError, match="end of the prompt"):
        sampler(model, grammar=Grammar(CALL, prefill="<other>"))
    with pytest.raises(GrammarError, match="not a valid pattern"):
        sampler(model, grammar=Grammar(CALL, trigger_patterns=("(",)))


def test_prefill_without_the_space_that_sentencepiece_adds():
    with vocabulary(models.vocab("llama-spm")) as model:
        x = model.tokenize(b"x", False, False)
        assert says(model, x * 4, grammar=Grammar('root ::= "Hello<s>you" "!"', prefill="Hello<s>you")) == "!"


@pytest.mark.parametrize(
    ("wanted", "options", "expected"),
    [
        ("<think>" + "a" * 14, {"reasoning_budget": 3}, "<think>aaa</think>aaa"),
        ("<think>" + "a" * 9, {"reasoning_budget": 0}, "<think></think>a"),
        ("a" * 13, {"reasoning_budget": 2, "reasoning_start_in_prompt": True}, "aa</think>aaa"),
        ("[aaaaaa", {"reasoning_budget": 1, "reasoning_start": "[", "reasoning_end": "]",
                     "reasoning_budget_message": "ok"}, "[aok]aa"),
        ("<think>a</think>" + "b" * 30, {"reasoning_budget": 20}, "<think>a</think>" + "b" * 30),
        ("<think>😀" + "a" * 9, {"reasoning_budget": 2}, "<think>😀</think>a"),
        ("a" * 20, {"reasoning_budget": 0}, "a" * 20),
        ("<think>" + "a" * 9, {"reasoning_budget": 1, "grammar": Grammar('root ::= "<think>" "a"*')},
         "<think>" + "a" * 9),
    ],
)  # fmt: skip
def test_reasoning_budget(model, wanted, options, expected):
    assert says(model, wanted, **options).startswith(expected)
