import asyncio
import gc
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from PIL import Image

from llama_cpp import AsyncLlama, CancelledError
from llama_cpp._engine.request import Request
from tests.support import models
from tests.support.llamas import complete, letters, load, say, text_of


def finish(response):
    return response["choices"][0]["finish_reason"]


def at_length(length, action):
    return [lambda ids, scores: (len(ids) == length and action(), scores)[1]]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(("n_parallel", "n_said"), [(1, 6), pytest.param(2, 7, marks=pytest.mark.in_process)])
def test_abort_returns_the_text_so_far_and_spares_later_calls(n_parallel, n_said):
    llm = load(n_parallel=n_parallel)
    response = complete(llm, "abc", 100, logits_processor=at_length(10, llm.abort))
    assert (text_of(response), finish(response)) == (say(load(), "abc", n_said), "abort")
    llm.abort()
    assert say(llm, "abc") == say(load(), "abc")


def test_abort_ends_a_paused_stream():
    llm = load()
    stream = llm.create_chat_completion([{"role": "user", "content": "hi"}], stream=True)
    next(stream)
    llm.abort()
    assert [finish(chunk) for chunk in stream][-1] == "abort"


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_abort_ends_running_and_waiting_requests(n_parallel):
    llm = load(n_parallel=n_parallel, n_ctx=8192)
    slowly = [lambda _ids, scores: time.sleep(0.01) or scores]
    scheduler = llm._engine.scheduler
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(complete, llm, prompt, None, logits_processor=slowly) for prompt in "abcd"]
        wait_until(lambda: len(scheduler.requests()) == 4)
        llm.abort()
        assert [finish(future.result()) for future in futures] == ["abort"] * 4


def test_abort_stops_a_prompt_in_the_middle_of_a_batch():
    llm = load(models.smollm(), n_ctx=2048, n_batch=2048)
    runner = llm._engine.runner
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(complete, llm, [500] * 2000)
        wait_until(lambda: runner.in_flight)
        llm.abort()
        response = future.result()
    assert (text_of(response), finish(response), llm.n_tokens) == ("", "abort", 0)
    assert say(llm, "The capital of France is", 1) == " Paris"


@pytest.mark.parametrize("model", [models.tiny, models.tiny_recurrent, models.tiny_hybrid])
def test_an_aborted_eval_raises_and_leaves_a_sound_history(model):
    llm, text = load(model(), n_ctx=8192, n_batch=256, n_ubatch=8), letters(8000, 0)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(llm.eval, llm.tokenize(text.encode()))
        wait_until(lambda: llm.n_tokens)
        llm.abort()
        assert isinstance(future.exception(), CancelledError)
    prompt = text[: llm.n_tokens + 5]
    assert say(llm, prompt) == say(load(model(), n_ctx=8192), prompt)


@pytest.mark.parametrize("stream", [False, True])
def test_abort_while_pictures_are_read_gives_an_empty_answer(stream):
    llm = load(models.tiny_vision().model, mmproj_path=models.tiny_vision().mmproj)
    llm.chat_handler.load_image = lambda _url: llm.abort() or Image.new("RGB", (8, 8))
    content = [{"type": "image_url", "image_url": {"url": "slow"}}] * 3
    response = llm.create_chat_completion([{"role": "user", "content": content}], stream=stream)
    assert finish(list(response)[-1] if stream else response) == "abort"
    del llm.chat_handler.load_image


def bytes_kept_each(run, count=200):
    run(50)
    tracemalloc.start()
    try:
        run(50)
        # A leak shows in every round, and one of the interpreter's tables growing in one.
        marks = [tracemalloc.get_traced_memory()[0]]
        for _ in range(3):
            run(count)
            marks.append(tracemalloc.get_traced_memory()[0])
        return min(after - before for before, after in pairwise(marks)) / count
    finally:
        tracemalloc.stop()


def requests_alive():
    return sum(type(thing) is Request for thing in gc.get_objects())


@pytest.mark.parametrize("n_parallel", [1, 2])
@pytest.mark.in_process
def test_aborted_requests_leave_nothing(n_parallel):
    llm, before = load(n_parallel=n_parallel), requests_alive()

    def run(count):
        for _ in range(count):
            assert finish(complete(llm, "abc", logit_bias={5: 1}, logits_processor=at_length(6, llm.abort))) == "abort"

    assert bytes_kept_each(run) <= 16
    assert requests_alive() == before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.in_process
def test_cancelled_tasks_leave_nothing(stream):
    llm, loop = AsyncLlama(models.tiny(), verbose=False, n_threads=1, n_ctx=8192), asyncio.new_event_loop()
    before, threads = requests_alive(), threading.active_count()

    async def ask(started):
        signal = at_length(6, lambda: loop.call_soon_threadsafe(started.set))
        result = await llm("abc", max_tokens=None, stream=stream, logits_processor=signal)
        async for _ in result:
            pass

    async def cancel_each(count):
        for _ in range(count):
            started = asyncio.Event()
            task = loop.create_task(ask(started))
            await started.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
        wait_until(lambda: threading.active_count() == threads)

    assert bytes_kept_each(lambda count: loop.run_until_complete(cancel_each(count))) <= 16
    assert requests_alive() == before
    loop.close()


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_abort_ends_a_batch_whose_input_is_endless(n_parallel):
    llm = load(n_parallel=n_parallel)

    def prompts():
        for index in range(1000):
            yield "abc"
            if index == 10:
                llm.abort()
        pytest.fail("The input was read on.")

    results = llm.create_completions(prompts(), max_tokens=4)
    assert (len(results), finish(results[0]), finish(results[-1])) == (12, "length", "abort")


def test_an_aborted_list_still_gets_a_result_for_each_item():
    llm = load(n_parallel=2)
    results = llm.create_completions(["abc"] * 9, logits_processor=at_length(6, llm.abort))
    assert list(map(finish, results)) == ["abort"] * 9
