"""Batches, states, abort and sleep with all layers on a GPU. The CPU, or a fresh instance, says what is right."""

import numpy as np
import pytest

from tests.media import chatting, samples
from tests.support import llamas, models
from tests.support.llamas import cached, complete, letters, say, text_of

pytestmark = pytest.mark.usefixtures("has_gpu")
each_memory = pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid, models.tiny_swa])

ON_THE_CPU = {"n_gpu_layers": 0, "op_offload": False, "offload_kqv": False}


def load(path=None, **options):
    llm = llamas.load(path, n_gpu_layers=-1, **options)
    assert llm.memory_usage().devices["CPU"].cache == 0 < llm.memory_usage().cache
    return llm


def logprobs(llm, prompts):
    results = llm.create_completions(prompts, max_tokens=1, temperature=0, logprobs=0, echo=True)
    return np.concatenate([result["choices"][0]["logprobs"]["token_logprobs"][1:-1] for result in results])


def assert_close(values, expected):
    """A GPU multiplies in 16 bits. With a wrong history these differ by about 1."""
    assert np.abs(values - expected).mean() < 0.03


@each_memory
def test_a_batch_gives_what_the_cpu_gives_each_prompt(model):
    prompts = [letters(20 + 15 * seed, seed) for seed in range(6)]
    llm = load(model(), n_parallel=4, n_batch=64)
    batches = llamas.batch_sizes(llm)
    assert_close(logprobs(llm, prompts), logprobs(llamas.load(model(), **ON_THE_CPU), prompts))
    assert max(map(len, batches)) > 1


@pytest.mark.parametrize("pair", [models.tiny_vision, models.tiny_mrope, models.tiny_non_causal])
def test_a_picture_gives_what_the_cpu_gives(pair):
    def logits(**options):
        llm = chatting.load(pair(), logits_all=True, **options)
        chatting.chat(llm, samples.user(samples.part(samples.noise()), "ABC"), max_tokens=1)
        return llm.scores[llm.n_tokens - 8 : llm.n_tokens - 1].copy()

    assert_close(logits(n_gpu_layers=-1), logits(**ON_THE_CPU, chat_handler_kwargs={"use_gpu": False}))


@each_memory
def test_a_state_moves_between_instances_and_to_the_cpu(model):
    prompt, llm = letters(50, 0), load(model())
    llm.eval(llm.tokenize(prompt.encode()))
    state = llm.save_state()
    llm.eval(rest := llm.tokenize(b"ABC", add_bos=False))
    expected = llm._engine.sequence.logits.copy()
    for other in (llm, load(model()), llamas.load(model(), **ON_THE_CPU)):
        say(other, "other text", 2)
        other.load_state(state)
        batches = llamas.batch_sizes(other)
        other.eval(rest)
        assert batches == [[3]]
        assert_close(other._engine.sequence.logits, expected)


@each_memory
def test_sleep_keeps_what_was_evaluated(model):
    def go_on(llm, pause):
        text = say(llm, prompt, 4)
        pause(llm)
        return complete(llm, prompt + text + "ABC", 8)

    prompt = letters(50, 1)
    expected, slept = go_on(load(model()), id), go_on(load(model()), lambda llm: llm.sleep())
    assert text_of(slept) == text_of(expected)
    assert cached(slept) == cached(expected) > 40


@each_memory
def test_abort_stops_a_batch_between_its_micro_batches(model):
    prompt = letters(400, 2)
    with load(model(), n_ubatch=32) as llm:
        context, usual = llm._engine.context, type(llm._engine.context)

        class Aborting(usual):
            def decode(self, spans):
                llm.abort()
                super().decode(spans)

        context.__class__ = Aborting
        assert complete(llm, prompt)["choices"][0]["finish_reason"] == "abort"
        assert len(context.positions(0)) <= 32  # the GPU's own work cannot be stopped
        context.__class__ = usual
        assert say(llm, prompt[:60]) == say(load(model(), n_ubatch=32), prompt[:60])


def test_abort_ends_a_stream_and_the_model_goes_on():
    llm = load()
    expected = say(llm, "ABC")
    stream = llm("DEF", max_tokens=400, temperature=0, stream=True)
    next(stream)
    llm.abort()
    assert [chunk["choices"][0]["finish_reason"] for chunk in stream][-1] == "abort"
    assert say(llm, "ABC") == expected
