import pytest

from llama_cpp import ClosedError, InvalidArgumentError, live_handles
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
