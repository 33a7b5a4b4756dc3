"""Completions, above all where llama-cpp-python gives a wrong result."""

import inspect
import json
import pickle

import numpy as np
import pytest

import llama_cpp
from llama_cpp import Llama, LogitsProcessorList, StoppingCriteriaList
from llama_cpp.llama_tokenizer import LlamaHFTokenizer, LlamaTokenizer
from tests.support import models
from tests.support.llamas import complete, letters, load, say, scripted, text_of
from tests.support.process import run_python


def joined(llm, prompt, max_tokens, **options):
    return "".join(map(text_of, complete(llm, prompt, max_tokens, stream=True, **options)))


def test_long_tokens_come_back_whole():
    tokenizer, text = LlamaTokenizer.from_ggml_file(models.vocab("qwen2")), b" " * 64 + b"a"
    assert tokenizer.detokenize(tokenizer.tokenize(text)) == text


def test_only_explicit_seeds_repeat_across_processes():
    program = """
import json, sys
from llama_cpp import Llama
def text(made, called):
    llm = Llama(sys.argv[1], verbose=False, n_threads=1, **made)
    return llm("a", max_tokens=30, temperature=5, **called)["choices"][0]["text"]
seeds = [{}, {"seed": -1}, {"seed": 0}, {"seed": 5}, {"seed": 2**63 + 5}]
print(json.dumps([text(seed, {}) for seed in seeds] + [text({}, seed) for seed in seeds]))
"""
    first, second = (json.loads(run_python(program, models.tiny()).stdout) for _ in range(2))
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True, True, True] * 2


@pytest.mark.parametrize("model", [models.smollm, models.tiny], ids=["no BOS", "BOS"])
def test_echo_scores_each_token_from_the_row_before_it(model):
    llm, oracle, prompt = load(model()), load(model(), logits_all=True), "The capital of France is"
    complete(llm, prompt, 1)
    choice = json.loads(json.dumps(complete(llm, prompt, 1, echo=True, logprobs=2)))["choices"][0]
    tokens = oracle.tokenize(prompt.encode())
    oracle.eval(tokens)
    rows = Llama.logits_to_logprobs(oracle._scores)
    expected = [rows[i - 1, tokens[i]] for i in range(1 + (tokens[0] == llm.token_bos()), len(tokens))]
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx([*expected, rows[-1].max()], abs=1e-3)
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert all(
        choice["text"].startswith(t, at) for t, at in zip(logprobs["tokens"], logprobs["text_offset"], strict=True)
    )


def test_top_logprobs_are_the_best_of_the_row():
    llm = load(models.smollm())
    top = complete(llm, "Once upon a", 1, logprobs=5)["choices"][0]["logprobs"]["top_logprobs"][0]
    row = Llama.logits_to_logprobs(llm.eval_logits[-1])
    assert top == {llm.detokenize([i]).decode(): row[i] for i in np.argsort(-row)[:5]}


@pytest.mark.parametrize("options", [{}, {"logprobs": 1}, {"echo": True, "logprobs": 1}, {"stop": ["🙂!"]}])
@pytest.mark.parametrize("max_tokens", range(1, 11))
def test_the_joined_stream_is_the_plain_result_and_max_tokens_is_exact(options, max_tokens):
    llm, script = load(), "a🙂b🙂".encode()
    plain = complete(llm, "x", max_tokens, logits_processor=scripted(script), **options)
    assert text_of(plain).removeprefix("x") == script[:max_tokens].decode(errors="ignore")
    assert plain["usage"]["completion_tokens"] == max_tokens
    assert joined(llm, "x", max_tokens, logits_processor=scripted(script), **options) == text_of(plain)


def test_of_two_stops_inside_one_token_the_earlier_wins():
    llm = load(models.smollm())
    (word,) = llm.tokenize(b" international")
    for run in (say, joined):
        assert run(llm, "An", 3, stop=["nation", "ter"], logits_processor=scripted([word])) == " in"


def test_bias_and_processors_both_apply_and_nothing_of_the_callers_changes():
    def ban_a(_ids, scores):
        scores[ord("a")] = -np.inf
        return scores

    processors, bias, stop = LogitsProcessorList([ban_a]), {ord("a"): 900.0, str(ord("b")): 500.0}, ["z"]
    assert say(load(), "x", 3, logits_processor=processors, logit_bias=bias, stop=stop) == "bbb"
    assert (processors, len(bias), stop) == ([ban_a], 2, ["z"])


def test_criteria_see_the_row_just_sampled_from():
    seen = []
    criteria = StoppingCriteriaList([lambda ids, row: seen.append((len(ids), row.argmax())) or len(seen) == 6])
    response = complete(load(), "abc", stopping_criteria=criteria)
    assert response["choices"][0]["finish_reason"] == "stop"
    assert seen[:5] == list(enumerate(text_of(response).encode(), 4))


def test_sample_uses_its_own_arguments_and_fresh_logits():
    llm = load()
    llm.eval(llm.tokenize(b"some text"))
    state, best = llm.save_state(), llm.sample(temp=0)
    complete(llm, "other words", logit_bias={1: 999.0})
    assert llm.sample(temp=0) == np.argmax(llm.eval_logits[-1]) != 1
    llm.load_state(state)
    assert llm.sample(temp=0) == best


@pytest.mark.parametrize("spm_infill", [False, True])
def test_suffix_uses_the_models_infill_tokens(spm_infill):
    ids = {f"tokenizer.ggml.fim_{name}_token_id": token for name, token in [("pre", 1), ("suf", 2), ("mid", 3)]}
    llm = load(kv_overrides=ids, spm_infill=spm_infill)
    complete(llm, "a", 1, suffix="b")
    assert llm._input_ids.tolist()[1:] == ([2, 98, 1, 97, 3] if spm_infill else [1, 97, 2, 98, 3])


def test_suffix_is_refused_by_a_model_without_infill_tokens():
    with pytest.raises(ValueError, match="infill"):
        complete(load(), "a", suffix="b")


def test_tokens_sent_to_generate_join_the_sequence():
    llm, oracle = load(), load()
    tokens = llm.generate([70, 71], temp=0)
    first = next(tokens)
    assert tokens.send([80, 81]) == next(oracle.generate([70, 71, first, 80, 81], temp=0))
    assert llm._input_ids.tolist() == [70, 71, first, 80, 81]


def test_generate_without_reset_goes_on_from_eval():
    llm = load()
    llm.eval([70, 71])
    assert next(llm.generate([72], temp=0, reset=False)) == next(load().generate([70, 71, 72], temp=0))


def test_completions_pass_through_a_patched_generate(monkeypatch):
    original, prompts = Llama.generate, []

    def shouting(self, *args, **kwargs):
        prompts.append(list(args[0]))
        for token in original(self, *args, **kwargs):
            yield self.tokenize(self.detokenize([token]).upper())[-1]

    bias = dict.fromkeys(b"pqrs", 50.0)
    expected = say(load(), "abc", logit_bias=bias)
    monkeypatch.setattr(Llama, "generate", shouting)
    assert say(load(), "abc", logit_bias=bias, logprobs=1) == expected.upper() != expected
    assert [prompt[1:] for prompt in prompts] == [[97, 98, 99]]


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_n_choices_plain_and_streamed(n_parallel):
    llm, options = load(n_parallel=n_parallel), {"temperature": 2, "seed": 4, "n": 3}
    plain = complete(llm, "abc", **options)
    assert [choice["index"] for choice in plain["choices"]] == [0, 1, 2]
    assert len({choice["text"] for choice in plain["choices"]}) == 3
    *chunks, last = complete(llm, "abc", stream=True, stream_options={"include_usage": True}, **options)
    for choice in plain["choices"]:
        assert "".join(text_of(c) for c in chunks if c["choices"][0]["index"] == choice["index"]) == choice["text"]
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == plain["usage"]["total_tokens"] == 4 + 3 * 16
    assert len({chunk["id"] for chunk in chunks}) == 1


def test_chat_takes_n_and_max_completion_tokens():
    response = load().create_chat_completion([{"role": "user", "content": "hi"}], n=2, max_completion_tokens=5)
    assert (len(response["choices"]), response["usage"]["completion_tokens"]) == (2, 10)


def test_a_hugging_face_tokenizer_streams_whole_characters():
    tokenizer = LlamaHFTokenizer.from_pretrained(models.SMOLLM)
    llm, text = load(models.smollm(), tokenizer=tokenizer), " Hi 🦜 there"
    script = llm.tokenize(text.encode(), add_bos=False)
    assert joined(llm, "A", len(script), logits_processor=scripted(script)) == text
    llm.close()  # importing transformers keeps a traceback, and with it this frame


def test_forwarding_methods_show_real_parameters():
    assert inspect.signature(Llama.__call__) == inspect.signature(Llama.create_completion)
    assert text_of(next(load()._create_completion("abc", None, 4, 0.0))) == text_of(load()("abc", None, 4, 0.0))


def test_pickling_loads_the_same_model_again():
    llm = load(n_ctx=300, seed=9, lora_path=models.tiny_lora(), n_parallel=2)
    twin = pickle.loads(pickle.dumps(llm))
    assert (twin.n_ctx(), twin.n_parallel) == (llm.n_ctx(), 2)
    assert say(twin, letters(9, 1), temperature=2) == say(llm, letters(9, 1), temperature=2)


def test_the_sampler_of_a_completion_can_be_closed_by_the_program():
    llm = load()
    expected = say(llm, "abc")
    llm._sampler.close()
    assert llama_cpp.live_handles()["sampler"] == 0
    assert say(llm, "abc") == expected


def test_a_huge_text_is_refused_before_it_is_tokenized():
    llm, text = load(), "!" * 100_000
    for call in (lambda: llm(text), lambda: llm.create_chat_completion([{"role": "user", "content": text}])):
        with pytest.raises(llama_cpp.ContextLengthError, match=r"100\d\d\d characters\) exceed context window of 512"):
            call()
