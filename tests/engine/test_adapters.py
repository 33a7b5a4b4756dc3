import pytest

from llama_cpp import ClosedError, InvalidArgumentError, LlamaState, live_handles
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, text_of

PROMPT = letters(40, 0)


def with_two(**options):
    llm = load(**options)
    llm.load_lora("a", models.tiny_lora(0))
    llm.load_lora("b", models.tiny_lora(1))
    return llm


def alone(seed, scale=1.0, max_tokens=16):
    return say(load(lora_path=models.tiny_lora(seed), lora_scale=scale), PROMPT, max_tokens)


def test_each_request_chooses_and_no_prefix_crosses_adapters():
    llm = with_two()
    responses = [complete(llm, PROMPT, lora=choice) for choice in (None, "a", ["b"], {"a": 0.5}, ["a", "b"])]
    assert list(map(text_of, responses[:4])) == [say(load(), PROMPT), alone(0), alone(1), alone(0, 0.5)]
    assert len(set(map(text_of, responses))) == 5
    assert list(map(cached, responses)) == [0] * 5
    assert cached(complete(llm, PROMPT, active_loras=[{"name": "b"}, {"name": "a", "scale": 1.0}])) == 40


def test_requests_under_different_adapters_run_side_by_side():
    llm = with_two(n_parallel=2)
    pairs = list(zip(*(complete(llm, PROMPT, 80, lora=name, stream=True) for name in "ab"), strict=True))
    assert ["".join(text_of(pair[i]) for pair in pairs) for i in (0, 1)] == [alone(0, 1, 80), alone(1, 1, 80)]


def test_the_constructors_adapter_can_be_turned_off():
    assert say(load(lora_path=models.tiny_lora()), PROMPT, lora=[]) == say(load(), PROMPT)


def test_unloading_frees_the_adapter_and_ends_only_its_requests():
    llm = with_two()
    stream = complete(llm, PROMPT, lora="a", stream=True)
    next(stream)
    llm.unload_lora("a")
    assert (llm.list_loras(), live_handles()["lora"]) == (["b"], 1)
    with pytest.raises(ClosedError):
        next(stream)
    with pytest.raises(InvalidArgumentError, match="No LoRA adapter named 'a'"):
        say(llm, PROMPT, lora="a")
    assert say(llm, PROMPT, lora="b") == alone(1)


def test_a_state_remembers_its_adapters():
    llm = with_two()
    complete(llm, PROMPT, lora="a")
    state = llm.save_state()
    llm.load_state(state)
    assert cached(complete(llm, PROMPT)) == 0
    llm.load_state(state)
    assert cached(complete(llm, PROMPT, lora="a")) == 40


def switched_on_at(text, start):
    """The answer of a model that reads `text[:start]` without the adapter, and the rest with it."""
    llm, adapted = load(), load(lora_path=models.tiny_lora())
    llm.eval(llm.tokenize(text[:start].encode()))
    saved = llm.save_state()
    # An unsealed state counts as made by the adapters in use.
    adapted.load_state(
        LlamaState(saved.input_ids, saved.scores, saved.n_tokens, saved.llama_state, saved.llama_state_size, 0)
    )
    return say(adapted, text)


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_an_activated_adapter_acts_from_its_last_invocation(n_parallel):
    llm = load(lora_path=models.tiny_activated_lora("XXY"), n_parallel=n_parallel)
    prompts = [f"{PROMPT}XXXYAB", PROMPT, f"XXY{PROMPT}XXY"]
    expected = [switched_on_at(prompts[0], 41), say(load(), PROMPT), switched_on_at(prompts[2], 43)]
    assert list(map(text_of, llm.create_completions(prompts, temperature=0))) == expected


def test_eval_finds_an_invocation_that_arrives_token_by_token():
    llm, prompt = load(lora_path=models.tiny_activated_lora("XXY")), f"{PROMPT}XXYAB"
    for token in llm.tokenize(prompt.encode()):
        llm.eval([token])
    response = complete(llm, prompt)
    assert (text_of(response), cached(response)) == (switched_on_at(prompt, 40), 46)


def test_an_activated_adapter_shares_what_precedes_it_with_the_base_model():
    llm, prompt = load(), f"{PROMPT}XYAB"
    for name in ("XY", "AB"):
        llm.load_lora(name, models.tiny_activated_lora(name))
    responses = [complete(llm, prompt, lora=choice) for choice in (None, "XY", "XY", "AB", None)]
    assert list(map(cached, responses)) == [0, 41, 44, 41, 43]
    assert [text_of(responses[i]) for i in (1, 3, 4)] == [
        switched_on_at(prompt, 40),
        switched_on_at(prompt, 42),
        say(load(), prompt),
    ]
    with pytest.raises(InvalidArgumentError, match="one activated"):
        say(llm, prompt, lora=["XY", "AB"])
