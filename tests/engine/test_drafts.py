import itertools

import numpy as np
import pytest

import llama_cpp
from llama_cpp import InvalidArgumentError, LlamaGrammar
from llama_cpp._native.context import Span
from llama_cpp.llama_speculative import LlamaDraftModel, LlamaPromptLookupDecoding
from tests.engine.devices import on_a_gpu, rounding
from tests.support import models
from tests.support.llamas import batch_sizes, complete, letters, load, say, text_of
from tests.support.tiny_text import write_lora


class Knows(LlamaDraftModel):
    """Drafts from a fixed text, by position."""

    def __init__(self, tokens):
        self.tokens = np.array(tokens, np.intc)

    def __call__(self, input_ids, /, **kwargs):
        return self.tokens[len(input_ids) :][:40]


def whole_text(prompt, count, model=None, **options):
    llm = load(model)
    complete(llm, prompt, count + 1, **options)
    return llm._input_ids.tolist()


def test_right_drafts_grow_and_need_no_logits_all():
    llm = load(draft_model=Knows(whole_text("abc", 200)))
    batches = batch_sizes(llm)
    assert say(llm, "abc", 200) == say(load(), "abc", 200)
    sizes = [size for (size,) in batches[1:-1]]
    assert sizes == sorted(sizes)
    assert sizes[0] <= (16 if on_a_gpu() else 8)  # where a further token costs less
    assert sizes[-1] == 32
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
    assert scores[0] == pytest.approx(scores[1], abs=rounding(1e-3))


def with_mistakes(tokens, period):
    return [token if index % period else 1 for index, token in enumerate(tokens)]


def test_a_drafter_that_is_often_wrong_gets_short_drafts():
    llm = load(draft_model=Knows(with_mistakes(whole_text("abc", 200), 3)))
    batches = batch_sizes(llm)
    assert say(llm, "abc", 200) == say(load(), "abc", 200)
    assert len(batches) < 85
    assert max(size for (size,) in batches[5:]) <= 8


def test_the_statistics_count_what_the_batches_held():
    llm = load(draft_model=Knows(with_mistakes(whole_text("abc", 60), 5)))
    batches = batch_sizes(llm)
    say(llm, "abc", 60)
    stats = llm.last_speculative_stats
    assert stats["drafted"] == sum(size - 1 for (size,) in batches[1:])
    assert stats["generated_drafts"] == sum(size > 1 for (size,) in batches[1:])
    assert stats["accepted_draft_tokens"] == 60 - len(batches) > 0


UNCUTTABLE = pytest.mark.parametrize(
    ("model", "options"),
    [
        (models.tiny_recurrent, {}),
        (models.tiny_hybrid, {}),
        (models.tiny_mtp, {}),
        (models.tiny_mtp, {"n_rs_seq": 5}),
        (models.tiny_mtp, {"n_rs_seq": 5, "n_ubatch": 4}),
        (models.tiny_swa, {"swa_full": False, "n_ubatch": 4}),
    ],
)


@UNCUTTABLE
def test_memory_that_cannot_be_cut_takes_back_wrong_drafts(model, options):
    prompt = letters(100, 1)
    llm = load(model(), draft_model=Knows(with_mistakes(whole_text(prompt, 120, model()), 7)), **options)
    batches = batch_sizes(llm)
    speculative, plain = (complete(one, prompt, 120, logprobs=0) for one in (llm, load(model())))
    assert text_of(speculative) == text_of(plain)
    scores = [response["choices"][0]["logprobs"]["token_logprobs"] for response in (speculative, plain)]
    assert scores[0] == pytest.approx(scores[1], abs=rounding(2e-3))
    assert len(batches) - len(prompt) // llm._engine.context.longest_batch < 60
    assert max(size for (size,) in batches[2:]) < 40, "the prompt was evaluated again"


def test_snapshots_take_back_a_draft_without_evaluating_anything_twice(monkeypatch):
    monkeypatch.setattr("llama_cpp.limits.checkpoint_bytes", 0)
    drafts = Knows(with_mistakes(whole_text("abc", 60, models.tiny_mtp()), 3))
    llm = load(models.tiny_mtp(), draft_model=drafts, n_rs_seq=3)
    batches = batch_sizes(llm)
    assert say(llm, "abc", 60) == say(load(models.tiny_mtp()), "abc", 60)
    stats = llm.last_speculative_stats
    assert 0 < stats["accepted_draft_tokens"] < stats["drafted"] == sum(size - 1 for (size,) in batches[1:])


@UNCUTTABLE
@pytest.mark.parametrize("between", ["save_state", "eval", "n_tokens"])
def test_a_draft_that_is_left_in_memory_costs_no_token(model, options, between):
    tokens = whole_text("abc", 60, model())
    llm = load(model(), draft_model=Knows(tokens), **options)
    stream = llm.generate(tokens[:4], temp=0)
    assert [next(stream) for _ in range(3)] == tokens[4:7]
    assert llm._engine.sequence.ahead
    if between == "save_state":
        state, llm = llm.save_state(), load(model(), **options)
        llm.load_state(state)
    elif between == "eval":
        llm.eval([])
    else:
        llm.n_tokens = 6
    assert llm.n_tokens == 6
    llm.eval(tokens[6:20])
    assert llm.sample(temp=0) == tokens[20]
    assert [next(stream) for _ in range(9)] == tokens[7:16]


def test_a_state_saved_over_a_draft_keeps_the_requests_adapter(tmp_path):
    write_lora(tmp_path / "style.gguf", 1, "gemma3")
    states = []
    for draft_model in (None, lambda ids: [1, 1]):
        llm = load(models.tiny_swa(), swa_full=False, draft_model=draft_model)
        llm.load_lora("style", tmp_path / "style.gguf")
        list(itertools.islice(complete(llm, "abc", lora="style", stream=True), 2))
        assert llm._engine.sequence.holds_draft == bool(draft_model)
        states.append(llm.save_state())
    assert (states[0].fingerprint, states[0].n_tokens) == (states[1].fingerprint, states[1].n_tokens)


@pytest.mark.parametrize("n_requests", [2, 3, 4])
@pytest.mark.parametrize("n_rs_seq", [0, 7])
def test_hybrid_requests_with_drafts_of_different_lengths_share_batches(n_requests, n_rs_seq):
    prompts = [letters(5 + index, index) for index in range(n_requests)]
    texts = [whole_text(prompt, 100, models.tiny_mtp()) for prompt in prompts]
    by_start = {tuple(text[:5]): with_mistakes(text, 3 + index) for index, text in enumerate(texts)}

    def draft(ids):
        return by_start[tuple(ids[:5])][len(ids) :][: 2 + (len(ids) + ids[1]) % 5]

    llm = load(models.tiny_mtp(), draft_model=draft, n_parallel=4, n_rs_seq=n_rs_seq)
    batches = batch_sizes(llm)
    results = llm.create_completions(prompts, max_tokens=100, temperature=0, logprobs=0)
    for prompt, result in zip(prompts, results, strict=True):
        plain = complete(load(models.tiny_mtp()), prompt, 100, logprobs=0)
        scores = [response["choices"][0]["logprobs"]["token_logprobs"] for response in (result, plain)]
        assert scores[0] == pytest.approx(scores[1], abs=rounding(2e-3))
    # A checkpoint for each of more than two requests costs a CPU more than such short drafts save.
    together = [batch for batch in batches if len(batch) == n_requests][4:]  # the first ones hold the last prompt
    assert any(max(batch) > 1 for batch in together) == (n_requests <= 2 or on_a_gpu())


def test_snapshots_are_not_trusted_once_their_state_may_have_moved():
    """To evaluate sequences 0 and 2 together, llama.cpp moves the state of sequence 1 from between them."""
    llm = load(models.tiny_mtp(), n_parallel=3, n_rs_seq=4)
    engine = llm._engine
    memory, sequences = engine.runner.memory, engine.scheduler.sequences

    def evaluate(texts):
        batch = [(sequences[index], np.array(list(text), np.intc)) for index, text in texts.items()]
        memory.before_batch([sequence for sequence, _ in batch])
        engine.context.decode([Span(sequence.index, sequence.n, ids, 1) for sequence, ids in batch])
        for sequence, ids in batch:
            sequence.append(ids)

    evaluate({0: b"ABCD", 1: b"EFGH", 2: b"IJKL"})
    evaluate({1: b"MNO", 0: b"PQRS", 2: b"TUVW"})
    memory.rewind(sequences[1], 5)
    evaluate({1: b"EFGHMX"[sequences[1].n :]})
    plain = load(models.tiny_mtp())
    plain.eval(list(b"EFGHMX"))
    assert engine.context.logits(-1, 1)[0] == pytest.approx(plain.eval_logits[-1], abs=rounding(2e-3))


def test_an_ended_request_leaves_no_draft_for_the_raw_api():
    llm = load(draft_model=Knows(whole_text("abc", 60)))
    for _ in zip(range(3), llm.generate(llm.tokenize(b"abc"), temp=0), strict=False):
        pass
    assert llm.last_speculative_stats["drafted"] > 2
    assert llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(llm.ctx), 0) + 1 == llm.n_tokens == 6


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
