import asyncio
import contextvars
import threading

import pytest

from llama_cpp import AsyncLlama, ClosedError, ContextLengthError, Llama, ModelLoadError, live_handles
from tests.support import models
from tests.support.llamas import batch_sizes, letters, load, say, text_of

OPTIONS = {"verbose": False, "n_threads": 1, "type_k": "f32", "type_v": "f32", "flash_attn": False}


def run(scenario, model=None, **options):
    async def main():
        async with await AsyncLlama.load(model or models.tiny(), **OPTIONS, **options) as llm:
            await scenario(llm)

    asyncio.run(main())


async def until(condition):
    for _ in range(60_000):
        if condition():
            return
        await asyncio.sleep(0.001)
    pytest.fail("The condition never held.")


def test_methods_are_awaited_and_attributes_pass_through():
    async def scenario(llm):
        assert text_of(await llm("abc", temperature=0)) == say(load(), "abc")
        stream = await llm.create_completion("abc", temperature=0, max_tokens=50, stream=True)
        assert "".join([text_of(chunk) async for chunk in stream]) == say(load(), "abc", 50)
        assert await llm.detokenize(await llm.tokenize(b"hi")) == b"hi"
        llm.chat_format = "alpaca"
        assert llm.llama.chat_format == llm.chat_format == "alpaca"

    run(scenario)


def test_many_tasks_batch_on_few_threads():
    prompts, threads = [letters(20, seed) for seed in range(40)], []
    count_threads = [lambda _ids, scores: threads.append(threading.active_count()) or scores]

    async def scenario(llm):
        batches = batch_sizes(llm.llama)
        results = await asyncio.gather(*(llm(p, temperature=0, logits_processor=count_threads) for p in prompts))
        oracle = load()
        assert list(map(text_of, results)) == [say(oracle, prompt) for prompt in prompts]
        assert max(map(len, batches)) > 1
        assert max(threads) < 25

    run(scenario, n_parallel=4)


def test_a_timeout_stops_the_native_work_and_the_model_goes_on():
    async def scenario(llm):
        task = asyncio.ensure_future(llm([500] * 2000))
        await until(lambda: llm.llama._engine.runner.in_flight)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(task, 0.01)
        assert (llm.n_tokens, live_handles()["sampler"]) == (0, 0)
        assert text_of(await llm("The capital of France is", max_tokens=1, temperature=0)) == " Paris"

    run(scenario, models.smollm(), n_ctx=2048, n_batch=2048)


@pytest.mark.parametrize("ending", ["drop", "aclose"])
@pytest.mark.in_process
def test_a_stream_left_half_read_is_freed(ending):
    async def scenario(llm):
        stream = await llm("abc", max_tokens=400, stream=True)
        await anext(stream)
        assert live_handles()["sampler"] == 1
        if ending == "aclose":
            await stream.aclose()
        else:
            del stream
        await until(lambda: not live_handles()["sampler"])
        assert llm.n_tokens < 100

    run(scenario)


def test_abort_reaches_tasks_that_are_still_queued():
    async def scenario(llm):
        tasks = [asyncio.ensure_future(llm("abc", max_tokens=None)) for _ in range(12)]
        await until(lambda: llm.n_tokens > 5)
        await llm.abort()
        assert {result["choices"][0]["finish_reason"] for result in await asyncio.gather(*tasks)} == {"abort"}

    run(scenario, n_ctx=8192)


def test_errors_reach_the_awaiting_task():
    async def scenario(llm):
        with pytest.raises(ContextLengthError):
            await anext(await llm("a" * 999, stream=True))
        with pytest.raises(ModelLoadError):
            await AsyncLlama.load("missing.gguf")
        await llm.close()
        with pytest.raises(ClosedError):
            await llm("abc")

    run(scenario)


@pytest.mark.parametrize("n_parallel", [1, 4])
def test_hundreds_of_streams_share_a_few_threads(n_parallel):
    threads, before = [], threading.active_count()
    count_threads = [lambda _ids, scores: threads.append(threading.active_count()) or scores]

    async def scenario(llm):
        async def read(stream):
            return "".join([text_of(chunk) async for chunk in stream])

        options = {"max_tokens": 24, "temperature": 0, "stream": True, "logits_processor": count_threads}
        streams = await asyncio.gather(*(llm("abc", **options) for _ in range(200)))
        assert set(await asyncio.gather(*map(read, streams))) == {say(load(), "abc", 24)}
        # A thread that has given up its place may not have ended yet.
        assert max(threads) - before <= 2 * (n_parallel + 4)

    run(scenario, n_parallel=n_parallel)


def test_one_task_reads_more_streams_in_turn_than_there_are_threads():
    prompts = [letters(9, seed) for seed in range(9)]

    async def scenario(llm):
        streams = [await llm(prompt, max_tokens=40, temperature=0, stream=True) for prompt in prompts]
        rows = [[text_of(await anext(stream)) for stream in streams] for _ in range(30)]
        for prompt, pieces in zip(prompts, zip(*rows, strict=True), strict=True):
            assert say(load(), prompt, 40).startswith("".join(pieces))
        await streams[0].aclose()
        streams.clear()
        await until(lambda: not live_handles()["sampler"])

    run(scenario, n_parallel=2)


def test_a_hook_may_hold_a_lock_and_a_context_variable_across_its_stream():
    lock, span = threading.RLock(), contextvars.ContextVar("span")

    async def scenario(llm):
        def hook(**keywords):
            token = span.set("open")
            with lock:
                yield from Llama.create_completion(llm.llama, **keywords)
            span.reset(token)

        async def read():
            stream = await llm("abc", max_tokens=40, temperature=0, stream=True)
            return "".join([await asyncio.sleep(0.002, text_of(chunk)) async for chunk in stream])

        llm.llama.create_completion = hook
        texts = await asyncio.wait_for(asyncio.gather(*(read() for _ in range(8))), 60)
        del llm.llama.create_completion
        assert set(texts) == {say(load(), "abc", 40)}

    run(scenario)


def test_a_stream_that_has_begun_does_not_wait_for_every_queued_call():
    async def scenario(llm):
        stream = await llm("abc", max_tokens=40, temperature=0, stream=True)
        await anext(stream)
        tasks = [asyncio.create_task(llm(f"p{number}", max_tokens=30)) for number in range(200)]
        await asyncio.wait(tasks[:12])  # the stream has lost its place by now
        assert len([chunk async for chunk in stream]) > 20
        assert sum(task.done() for task in tasks) < 150
        await asyncio.gather(*tasks)

    run(scenario, n_parallel=2)
