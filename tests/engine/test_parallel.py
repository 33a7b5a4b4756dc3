import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from llama_cpp import LlamaGrammar
from tests.engine.devices import assert_greedy, on_a_gpu, rounding
from tests.support import models
from tests.support.llamas import batch_sizes, cached, complete, letters, load, say, text_of
from tests.support.process import run_python


def together(calls):
    start = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (start.wait(), call())[1], calls))


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid, models.tiny_recurrent, models.tiny_swa])
def test_threads_batch_by_themselves_and_keep_their_own_options(model):
    # A GPU's rounding moves the borders between many candidates, and one draw in a hundred then falls otherwise.
    hot = {"temperature": 1.5, "top_k": 1 if on_a_gpu() else 40}
    jobs = [
        {"prompt": letters(30, 1)},
        {"prompt": letters(70, 2), "seed": 7, **hot},
        {"prompt": letters(70, 2), "seed": 8, **hot},
        {"prompt": letters(10, 3), "grammar": LlamaGrammar.from_string("root ::= [0-9]+")},
        {"prompt": letters(20, 4), "stop": list("eE")},
        {"prompt": letters(50, 5), "logprobs": 1},
    ]
    solo = [say(load(model()), max_tokens=120, **job) for job in jobs]
    llm = load(model(), n_parallel=4, n_ctx=2048)
    batches = batch_sizes(llm)
    assert together([lambda job=job: say(llm, max_tokens=120, **job) for job in jobs]) == solo
    assert max(map(len, batches)) > 1


@pytest.mark.parametrize("swap_bytes", [0, 2**30])
@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid])
def test_requests_that_outgrow_the_cells_are_preempted_and_finish_right(model, swap_bytes, monkeypatch):
    monkeypatch.setattr("llama_cpp.limits.swap_bytes", swap_bytes)
    prompts = [letters(20, seed) for seed in range(6)]
    results = load(model(), n_parallel=4, n_ctx=256).create_completions(prompts, max_tokens=200, temperature=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(text_of(result), load(model()), prompt, 200)


def test_a_common_prefix_is_evaluated_and_stored_once():
    llm, prefix = load(n_parallel=4, n_ctx=512), letters(400, 0)
    batches = batch_sizes(llm)
    results = llm.create_completions([prefix + end for end in "wxyz"], max_tokens=16, temperature=0)
    assert sorted(map(cached, results)) == [0, 401, 401, 401]
    assert sum(map(sum, batches)) == 401 + 4 * 16
    assert list(map(text_of, results)) == [say(load(), prefix + end) for end in "wxyz"]


def test_a_running_stream_flows_during_another_long_prompt():
    llm = load(n_parallel=2, n_ctx=4096, n_batch=2048)
    stream = complete(llm, "abc", 100, stream=True)
    next(stream)
    batches = batch_sizes(llm)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(complete, llm, letters(1023, 1), 1).result()
    assert batches == [[1, 256]] * 4


@pytest.mark.parametrize("pair", [models.tiny_vision, models.tiny_mrope])
def test_vision_requests_batch_too(pair):
    def ask(colour):
        picture = {"type": "image_url", "image_url": {"url": Image.new("RGB", (64, 64), colour)}}
        return [{"role": "user", "content": [picture, {"type": "text", "text": "What is it?"}]}]

    def answers(llm, conversations):
        results = llm.create_chat_completions(conversations, max_tokens=60, temperature=0)
        return [result["choices"][0]["message"]["content"] for result in results]

    conversations = [ask(colour) for colour in ("red", "blue", "red", "green", "white")]
    llm = load(pair().model, mmproj_path=pair().mmproj, n_parallel=3, n_ctx=1024)
    batches = batch_sizes(llm)
    solo = [answers(load(pair().model, mmproj_path=pair().mmproj), [messages])[0] for messages in conversations]
    assert answers(llm, conversations) == solo
    assert len(set(solo)) == 4
    assert max(map(len, batches)) > 1


def test_one_failing_request_leaves_its_neighbours_alone():
    def fail_late(ids, scores):
        if len(ids) > 20:
            raise KeyError("mine")
        return scores

    def failing():
        with pytest.raises(KeyError, match="mine"):
            say(llm, "abc", 100, logits_processor=[fail_late])

    llm = load(n_parallel=2)
    assert together([failing, lambda: say(llm, "xyz", 200)])[1] == say(load(), "xyz", 200)


def test_a_state_of_sequence_zero_survives_other_sequences():
    llm = load(n_parallel=3)
    llm.eval(llm.tokenize(b"first things"))
    expected, state = llm.eval_logits[-1], llm.save_state()
    llm.create_completions([letters(40, seed) for seed in range(3)])
    llm.load_state(state)
    assert llm.eval_logits[-1] == pytest.approx(expected, abs=rounding(1e-3))


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_thread_keeps_no_compute_threads_after_its_request():
    program = """
import os, sys, time
from llama_cpp import Llama
def settled(count):
    return any(len(os.listdir("/proc/self/task")) == count or time.sleep(0.01) for _ in range(1000))
before = len(os.listdir("/proc/self/task"))
llm = Llama(sys.argv[1], verbose=False, n_threads=2, n_threads_batch=2, embedding=True)
print(llm("a") and settled(before), llm.embed("a") and settled(before))
"""
    no_gpu = {"GGML_DISABLE_VULKAN": "1", "CUDA_VISIBLE_DEVICES": ""}  # a driver has threads of its own
    assert run_python(program, models.tiny(), env=no_gpu).stdout.split() == ["True", "True"]
