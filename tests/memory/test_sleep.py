"""A sleeping model holds nothing native, and wakes as it was."""

import asyncio
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import psutil
import pytest

from llama_cpp import (
    AdapterLoadError,
    AsyncLlama,
    CancelledError,
    ClosedError,
    EngineError,
    InvalidArgumentError,
    Llama,
    ModelLoadError,
    _internals,
    limits,
    live_handles,
    llama_backend_init,
)
from llama_cpp.llama_chat_format import Llava15ChatHandler
from llama_cpp.llama_speculative import SpecConfig
from tests.media import chatting
from tests.safety.support import about_pictures
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, text_of
from tests.support.process import run_function, run_python
from tests.support.server import until

PROMPT = letters(60, 0)


def n_handles():
    return sum(live_handles().values())


@pytest.mark.parametrize("model", [models.tiny, models.tiny_recurrent, models.tiny_hybrid, models.tiny_swa])
def test_the_prompt_is_as_cached_as_if_it_had_stayed_awake(model):
    with load(model()) as llm, load(model()) as awake:
        for prompt in (PROMPT, PROMPT, PROMPT + letters(30, 1)):
            slept, expected = complete(llm, prompt), complete(awake, prompt)
            assert (text_of(slept), cached(slept)) == (text_of(expected), cached(expected))
            llm.sleep()
            assert llm.is_sleeping
        assert cached(slept) > 50


def test_it_holds_nothing_native_and_some_members_leave_it_asleep():
    with load(lora_path=models.tiny_lora(), draft_model=models.tiny()) as llm:
        first, usage = say(llm, PROMPT), llm.memory_usage()
        llm.sleep()
        llm.sleep()
        llm.abort()
        llm.set_seed(1)
        assert 0 < llm.memory_usage().total == llm.memory_usage().cache < usage.cache
        assert (llm.list_loras(), n_handles()) == (["default"], 0)
        with pickle.loads(pickle.dumps(llm)) as copy:
            assert (llm.is_sleeping, copy.is_sleeping, say(copy, PROMPT)) == (True, False, first)
        llm.wake()
        assert (llm.is_sleeping, llm.memory_usage(), say(llm, PROMPT)) == (False, usage, first)
        llm.sleep()
    assert not llm.is_sleeping
    for method in (llm.wake, llm.sleep, llm.n_ctx, llm.memory_usage):
        with pytest.raises(ClosedError):
            method()


def test_adapters_that_came_and_went_are_as_they_were():
    with load(lora_path=models.tiny_lora()) as llm:
        llm.load_lora("other", models.tiny_lora(1), 0.5)
        llm.unload_lora("default")
        bare, adapted = say(llm, PROMPT, lora=[]), say(llm, PROMPT)
        llm.sleep()
        response = complete(llm, PROMPT)
        assert (llm.list_loras(), text_of(response)) == (["other"], adapted)
        assert cached(response) > 50
        assert say(llm, PROMPT, lora=[]) == bare != adapted


@pytest.mark.parametrize("logits_all", [False, True])
@pytest.mark.parametrize("room", [0, 2**30])
@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid])
def test_the_token_level_methods_go_on_whether_or_not_the_state_fits(monkeypatch, model, room, logits_all):
    monkeypatch.setattr(limits, "sleep_bytes", room)
    with load(model(), logits_all=logits_all) as llm, load(model(), logits_all=logits_all) as awake:
        tokens = awake.tokenize(PROMPT.encode())
        for step in (
            lambda each: each.eval(tokens),
            lambda each: each.eval([70, 71]),
            lambda each: each.sample(temp=0),
            lambda each: each.save_state().n_tokens,
            lambda each: list(islice(each.generate([72], temp=0, reset=False), 4)),
        ):
            assert step(llm) == step(awake)
            llm.sleep()
            assert (llm.memory_usage().total < 1000) == (not room)
            assert llm.eval_tokens == awake.eval_tokens
            np.testing.assert_allclose(llm.eval_logits, awake.eval_logits, atol=1e-3)
            llm.sleep()


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid, models.tiny_swa])
def test_each_sequence_keeps_its_prompt_and_the_stalest_goes_first(monkeypatch, model):
    prompts = [letters(60, seed) for seed in range(3)]
    with load(model(), n_parallel=3) as llm:
        first = [say(llm, prompt) for prompt in prompts]
        llm.sleep()
        again = [complete(llm, prompt) for prompt in prompts]
        assert [text_of(response) for response in again] == first
        assert min(map(cached, again)) > 50
        llm.reset()
        llm.eval(llm.tokenize(prompts[0].encode()))
        size_of_one = llm.save_state().llama_state_size
        say(llm, prompts[1], 1)
        say(llm, prompts[2], 1)
        monkeypatch.setattr(limits, "sleep_bytes", size_of_one * 5 // 2)
        llm.sleep()
        again = [complete(llm, [*llm.tokenize(prompts[index].encode()), 70]) for index in (0, 2, 1)]
        assert [cached(response) > 50 for response in again] == [True, True, False]


def test_prediction_heads_and_embeddings_come_back():
    with load(models.tiny_mtp(), speculative=SpecConfig("draft-mtp")) as llm, load(embedding=True) as encoder:
        first, vectors = say(llm, PROMPT), encoder.embed("Hi")
        llm.sleep()
        encoder.sleep()
        assert not n_handles()
        assert (say(llm, PROMPT), encoder.embed("Hi")) == (first, vectors)
        assert llm.last_speculative_stats


@pytest.mark.parametrize("has_handler", [False, True])
def test_a_picture_stays_cached_and_relative_paths_outlast_the_working_directory(tmp_path, monkeypatch, has_handler):
    pair = models.tiny_mrope()
    for source, name in ((pair.model, "model.gguf"), (pair.mmproj, "mmproj.gguf")):
        shutil.copy(source, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    options = {"chat_handler": Llava15ChatHandler("mmproj.gguf")} if has_handler else {}
    with chatting.load(pair._replace(model="model.gguf", mmproj="mmproj.gguf"), **options) as llm:
        first = chatting.chat(llm, about_pictures(0))
        llm.sleep()
        assert (n_handles(), llm.chat_handler.mtmd_ctx) == (0, None)
        monkeypatch.chdir(tmp_path.parent)
        llm.wake()
        assert llm.memory_usage().projector
        again = chatting.chat(llm, about_pictures(0))
        assert (again["choices"], again["model"]) == (first["choices"], "model.gguf")
        assert cached(again) == again["usage"]["prompt_tokens"] - 1


def test_a_failed_wake_leaves_it_asleep_with_all_that_it_kept(tmp_path):
    model, lora = (
        shutil.copy(source, tmp_path / f"{i}.gguf") for i, source in enumerate((models.tiny(), models.tiny_lora()))
    )
    with load(model) as llm:
        llm.load_lora("style", lora, 0)
        first = say(llm, PROMPT)
        llm.sleep()
        for path, other, error, words in (
            (model, None, ModelLoadError, "does not exist"),
            (model, models.tiny_hybrid(), ModelLoadError, "has changed"),
            (lora, None, AdapterLoadError, "does not exist"),
            (lora, models.tiny_lora(1), AdapterLoadError, "has changed.*unload_lora"),
        ):
            os.rename(path, tmp_path / "away")
            if other:
                shutil.copy(other, path)
            with pytest.raises(error, match=words):
                llm.tokenize(b"a")
            assert (llm.is_sleeping, n_handles()) == (True, 0)
            os.replace(tmp_path / "away", path)
        again = complete(llm, PROMPT)
        assert text_of(again) == first
        assert cached(again) > 50
        llm.sleep()
        os.remove(lora)
        llm.unload_lora("style")
        assert (llm.is_sleeping, llm.list_loras(), say(llm, PROMPT)) == (True, [], first)


def test_sleep_waits_for_another_threads_stream_and_refuses_to_wait_for_its_own():
    with load() as llm, ThreadPoolExecutor(1) as pool:
        whole, stream = say(llm, PROMPT), complete(llm, PROMPT, stream=True)
        with pytest.raises(EngineError, match="its own thread"):
            llm.sleep()
        sleeping = pool.submit(llm.sleep)
        text = text_of(next(stream))
        assert not sleeping.done()
        assert text + "".join(map(text_of, stream)) == whole
        sleeping.result(60)
        assert llm.is_sleeping
        with pytest.raises(EngineError, match="its own thread"):
            say(llm, PROMPT, logits_processor=lambda *_: llm.sleep())
        complete(llm, PROMPT, stream=True).close()
        complete(llm, PROMPT, stream=True)
        llm.sleep()


@pytest.mark.parametrize(("method", "error"), [("abort", CancelledError), ("close", ClosedError)])
def test_a_waiting_sleep_can_be_ended(method, error):
    with load() as llm, ThreadPoolExecutor(1) as pool:
        stream, sleeping = complete(llm, PROMPT, stream=True), pool.submit(llm.sleep)
        until(lambda: getattr(llm, method)() or sleeping.done())
        assert isinstance(sleeping.exception(), error)
        stream.close()


@pytest.mark.in_process
def test_calls_on_many_threads_never_notice_sleep():
    with load(n_parallel=2, idle_timeout=1e-4) as llm, load(idle_timeout=1e-4) as draft, ThreadPoolExecutor(3) as pool:
        llm.draft_model, tokenizer = draft, llm.tokenizer()

        def work(_):
            result = say(llm, PROMPT, 4), tokenizer.encode("Hi"), llm.n_vocab()
            llm.sleep()
            return result

        assert list(pool.map(work, range(20))) == [work(0)] * 20


def test_an_idle_model_sleeps_unasked_and_its_timer_does_not_keep_it_alive():
    llm = load(idle_timeout=0.02)
    until(lambda: not n_handles())
    stream = complete(llm, PROMPT, stream=True)
    next(stream)
    with load(idle_timeout=0.1) as later:
        until(lambda: later.is_sleeping)
    assert not llm.is_sleeping
    stream.close()
    until(lambda: not n_handles())
    assert cached(complete(llm, PROMPT)) > 50
    llm = load(idle_timeout=1e30)
    del llm, stream
    until(lambda: not any(thread.name == "llama-idle" for thread in threading.enumerate()))


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "1"])
def test_a_bad_idle_timeout_is_refused(seconds):
    with pytest.raises(InvalidArgumentError, match="idle_timeout"):
        load(idle_timeout=seconds)


def test_private_names_follow_and_a_programs_own_context_forbids_sleep():
    with load() as llm:
        model, old = llm._model, llm._ctx
        llm.sleep()
        assert (model.model, old.ctx) == (None, None)
        assert (llm._ctx.ctx, llm._model.model) == (llm.ctx, llm.model)
        llm._ctx = _internals.LlamaContext(model=llm._model, params=llm.context_params)
        with pytest.raises(EngineError, match="another context"):
            llm.sleep()
        assert say(llm, PROMPT)


@pytest.mark.parametrize("isolated", [False, True])
def test_clean_up_code_does_not_load_a_sleeping_model(tmp_path, isolated):
    with load(path := shutil.copy(models.tiny(), tmp_path), isolated=isolated) as llm:
        say(llm, PROMPT, 1)
        llm.sleep()
        os.remove(path)
        for name in ("_sampler", "_batch", "_ctx", "_model", *(("ctx", "model") if isolated else ())):
            if getattr(llm, name, None) is not None:
                getattr(llm, name).close()
                setattr(llm, name, None)
                assert getattr(llm, name) is None


@pytest.mark.in_process
def test_what_was_asked_of_a_sleeping_model_is_its_own_context_after_a_switch():
    with load() as llm:
        usual = say(llm, PROMPT)
        llm.sleep()
        own, model = llm._ctx, llm._model
        llm._ctx = other = _internals.LlamaContext(model=model, params=llm.context_params)
        assert own.ctx != other.ctx == llm.ctx
        llm._ctx = own
        llm.sleep()
        assert say(llm, PROMPT) == usual


@pytest.mark.in_process
def test_embeddings_that_a_program_has_turned_on_stay_on():
    with load() as llm:
        llm.context_params.embeddings = True
        vectors = llm.embed("Hi")
        llm.sleep()
        assert llm.embed("Hi") == vectors


def test_async_sleep_waits_for_a_stream():
    async def scenario():
        async with AsyncLlama(models.tiny(), verbose=False, n_threads=1) as llm:
            stream = await llm.create_completion(PROMPT, max_tokens=100, ignore_eos=True, stream=True)
            sleeping = asyncio.create_task(llm.sleep())
            assert [chunk async for chunk in stream][-1]["choices"][0]["finish_reason"] == "length"
            await sleeping
            assert llm.is_sleeping
            await llm.wake()
            assert not llm.is_sleeping

    asyncio.run(scenario())


def print_resident_bytes(path):
    process = psutil.Process()
    llama_backend_init()  # A GPU backend's own library stays.
    before = process.memory_info().rss
    with Llama(path, verbose=False, n_threads=1, n_threads_batch=1) as llm:
        for _ in range(2):
            say(llm, "Once upon a time", 2)
            awake = process.memory_info().rss - before
            llm.sleep()
        print(awake, process.memory_info().rss - before)


@pytest.mark.skipif(psutil.MACOS, reason="Its allocator keeps freed memory")
def test_the_memory_goes_back_to_the_system():
    awake, asleep = map(int, run_function(print_resident_bytes, models.smollm()).split())
    assert awake > 150e6
    assert asleep < 25e6


def test_a_program_can_end_while_its_model_falls_asleep():
    code = """
        import threading, time
        from tests.support.llamas import load

        llm, is_falling_asleep = load(idle_timeout=0.01), threading.Event()
        stream = llm("a", stream=True)  # keeps it awake
        llm._stack.callback(time.sleep, 0.3)
        llm._stack.callback(is_falling_asleep.set)
        del stream
        is_falling_asleep.wait()
    """
    assert not run_python(code, timeout=30).stderr


def test_a_model_that_a_private_name_has_woken_sleeps_again():
    with load(idle_timeout=0.01) as llm:
        until(lambda: llm.is_sleeping)
        assert not llm._logits_all
        until(lambda: llm.is_sleeping, 20)
