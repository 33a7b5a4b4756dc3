"""A GPU that tells of a failure only when it is waited for, as Metal does. These tests need no GPU."""

import itertools

import numpy as np
import pytest

import llama_cpp
from llama_cpp import EngineError, OutOfMemoryError
from llama_cpp.llama_speculative import SpecConfig, SpeculativeType
from tests.gpu.pretending import backend, needs_linux, with_gpus
from tests.media import chatting, samples
from tests.support import llamas, models
from tests.support.llamas import letters, say
from tests.support.process import run_function

pytestmark = needs_linux

NO_MEMORY = b"Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
FAULT = b"Caused GPU Address Fault Error (0000000b:kIOGPUCommandBufferCallbackErrorPageFault)"


def load(path=None, **options):
    return llamas.load(path, n_gpu_layers=-1, n_batch=32, **options)


def seeing(pair):
    return load(pair.model, mmproj_path=pair.mmproj)


def drafting():
    return load(models.tiny_mtp(), speculative=SpecConfig(spec_type=SpeculativeType.DRAFT_MTP))


def generate(llm, seed):
    """Of a prompt's three batches, two yield no logits."""
    return say(llm, letters(70, seed), 3)


def look(llm, seed):
    return chatting.answer(llm, samples.user(samples.part(samples.noise(seed)), "?"), max_tokens=3)


def listen(llm, seed):
    sound = samples.data_uri(samples.wav(samples.tone(0.2, 300 + 50 * seed)))
    return chatting.answer(llm, samples.user(samples.part(sound, "audio_url"), "?"), max_tokens=2)


JOBS = {
    "text": (load, generate),
    "recurrent": (lambda: load(models.tiny_hybrid()), generate),
    "heads": (drafting, generate),
    "embedding": (lambda: load(embedding=True), lambda llm, seed: llm.embed(letters(8, seed))),
    "hidden states": (load, lambda llm, seed: llm.hidden_states(letters(40, seed), 1)),
    "picture": (lambda: seeing(models.tiny_vision()), look),
    "sound": (lambda: seeing(models.tiny_audio()), listen),
}


def assert_same(result, expected):
    if isinstance(expected, str):
        assert result == expected, (result, expected)
    else:
        np.testing.assert_allclose(result, expected, atol=1e-4)


def lose_each_graph(name):
    make, work = JOBS[name]
    n_raised = 0
    with make() as llm, make() as unharmed:
        for count in itertools.count(1):
            expected = work(unharmed, count)
            text, kind = (NO_MEMORY, OutOfMemoryError) if count % 2 else (FAULT, EngineError)
            backend().lose_graph(count, text)
            try:
                result, error = work(llm, count), None
            except EngineError as raised:
                error = raised
            if backend().lose_graph(0, None):
                break
            if error:
                assert (type(error), text.decode() in str(error)) == (kind, True), repr(error)
                n_raised += 1
            else:
                assert name == "heads", f"graph {count} was lost, and the call went on"  # a lost draft is no loss
                assert_same(result, expected)
            assert_same(work(llm, count), expected)
    assert n_raised
    assert backend().count_streams() == 0


@pytest.mark.parametrize("name", JOBS)
def test_each_lost_graph_raises_and_the_next_call_is_right(name):
    run_function(lose_each_graph, name, env=with_gpus("card"), timeout=300)


def lose_a_graph_beside_a_stream():
    expected = say(load(), "ABC", 80)
    llm = load(n_parallel=2)
    stream = llm("ABC", max_tokens=80, temperature=0, stream=True)
    first = llamas.text_of(next(stream))
    backend().lose_graph(1, FAULT)
    with pytest.raises(EngineError, match="PageFault"):
        llm.hidden_states("AB", 1)
    say(llm, "DEF", 60)  # meanwhile the stream runs ahead as far as it may, and leaves the batch
    backend().lose_graph(1, FAULT)
    with pytest.raises(EngineError, match="PageFault"):
        say(llm, "GHI")
    assert_same(first + "".join(map(llamas.text_of, stream)), expected)


def test_a_request_outside_the_failed_batch_goes_on():
    run_function(lose_a_graph_beside_a_stream, env=with_gpus("card"))


def lose_a_graph_without_a_log():
    llm = load()
    expected = say(llm, "ABC")
    silence = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(silence, None)
    backend().lose_graph(1, NO_MEMORY)
    with pytest.raises(EngineError, match="Pretend0"):
        say(llm, "DEF", 1)
    assert_same(say(llm, "ABC"), expected)
    llm.close()


def test_the_failure_is_seen_where_a_program_has_taken_the_log():
    run_function(lose_a_graph_without_a_log, env=with_gpus("card"))
