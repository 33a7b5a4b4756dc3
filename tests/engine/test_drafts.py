import numpy as np
import pytest

from llama_cpp import InvalidArgumentError, LlamaGrammar
from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding
from tests.support import models
from tests.support.llamas import batch_sizes, complete, letters, load, say, text_of


class Knows(LlamaDraftModel):
    """Drafts from a fixed text, by position."""

    def __init__(self, tokens):
        self.tokens = np.array(tokens, np.intc)

    def __call__(self, input_ids, /, **kwargs):
        return self.tokens[len(input_ids) :][:40]


def whole_text(prompt, count, **options):
    llm = load()
    complete(llm, prompt, count + 1, **options)
    return llm._input_ids.tolist()


def test_right_drafts_grow_and_need_no_logits_all():
    llm = load(draft_model=Knows(whole_text("abc", 200)))
    batches = batch_sizes(llm)
    assert say(llm, "abc", 200) == say(load(), "abc", 200)
    assert batches[:4] == [[4], [16], [32], [32]]
    assert not llm._logits_all


def test_wrong_drafts_back_off():
    llm = load(draft_model=Knows([1] * 500))
    batches = batch_sizes(llm)
    assert say(llm, "abc", 300) == say(load(), "abc", 300)
    assert sum(size > 1 for (size,) in batches[1:]) < 16


@pytest.mark.parametrize("n_parallel", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.0, "seed": 3},
        {"stop": ["e", "E"]},
        {"grammar": LlamaGrammar.from_string("root ::= [a-z]+")},
    ],
)
def test_partly_right_drafts_change_nothing(options, n_parallel):
    drafts = [token if index % 11 else 65 for index, token in enumerate(whole_text("abc", 90, **options))]
    speculative = complete(load(draft_model=Knows(drafts), n_parallel=n_parallel), "abc", 90, logprobs=1, **options)
    plain = complete(load(), "abc", 90, logprobs=1, **options)
    assert (text_of(speculative), speculative["usage"]) == (text_of(plain), plain["usage"])
    scores = [response["choices"][0]["logprobs"]["token_logprobs"] for response in (speculative, plain)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_drafts_stop_at_the_end_of_the_context():
    llm = load(n_ctx=256, draft_model=Knows(whole_text("abc", 400)))
    assert say(llm, "abc", None) == say(load(n_ctx=256), "abc", None)


@pytest.mark.parametrize("model", [models.tiny, models.tiny_recurrent, models.tiny_swa])
def test_prompt_lookup_with_a_600_token_prompt(model):
    prompt, options = letters(100, 1) * 6, {"n_ctx": 1024, "swa_full": False}
    llm = load(model(), draft_model=LlamaPromptLookupDecoding(), **options)
    assert say(llm, prompt, 200) == say(load(model(), **options), prompt, 200)


def test_prompt_lookup_saves_steps_when_a_real_model_copies():
    prompt = "def add(first, second):\n    total = first + second\n    return total\n\n" * 3 + "def add("
    llm = load(models.smollm(), draft_model=LlamaPromptLookupDecoding())
    batches = batch_sizes(llm)
    assert say(llm, prompt, 14) == "first, second):\n    total = first + second\n    return total\n"
    assert len(batches) <= 3


@pytest.mark.parametrize(
    ("ids", "expected"), [([1, 2, 3, 9, 2, 4, 1, 2], [3, 9]), ([5, 2, 4, 1, 2], [4, 1]), ([1, 2, 3], []), ([1], [])]
)
def test_candidates_follow_the_first_of_the_longest_matches(ids, expected):
    assert LlamaPromptLookupDecoding(2, 2)(np.array(ids, np.intc)).tolist() == expected


@pytest.mark.parametrize("as_instance", [False, True])
def test_a_gguf_as_the_draft_model(as_instance):
    llm = load(draft_model=load() if as_instance else models.tiny())
    batches = batch_sizes(llm)
    assert say(llm, "abc", 90) == say(load(), "abc", 90)
    assert len(batches) < 20


def test_a_draft_model_of_another_vocabulary_is_refused():
    with pytest.raises(InvalidArgumentError, match="another vocabulary"):
        load(draft_model=models.smollm())
