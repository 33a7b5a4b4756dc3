"""What is particular to a model in a worker. `scripts/test --isolated` runs other tests through one."""

import asyncio
import enum
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from llama_cpp import (
    AsyncLlama,
    ClosedError,
    EngineError,
    InvalidArgumentError,
    MediaError,
    ModelLoadError,
    estimate_memory,
)
from tests.isolation.support import n_open_files, workers
from tests.media import chatting
from tests.media.samples import part, user
from tests.memory.test_many_pictures import photo
from tests.safety.support import about_pictures
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, text_of
from tests.support.process import run_function
from tests.support.server import until

PROMPT = letters(60, 0)


def test_the_answers_and_states_are_those_of_this_process():
    options = {"lora_path": models.tiny_lora(), "logits_all": True, "embedding": True}
    with load(isolated=True, **options) as apart, load(**options) as here:
        for call in (
            lambda llm: complete(llm, PROMPT, logprobs=2, echo=True, temperature=1, seed=3)["choices"],
            lambda llm: [chunk["choices"] for chunk in complete(llm, PROMPT + "a", stream=True, lora=[])],
            lambda llm: (llm.eval([70, 71]), llm.sample(temp=0), llm.eval_tokens, llm.eval_logits),
            lambda llm: (llm.embed("Hi"), llm.hidden_states("Hi").tolist()),
            lambda llm: (llm.metadata, llm.n_params(), llm.n_layer(), llm.n_head_kv(), llm.memory_usage()),
        ):
            assert call(apart) == call(here)
        for source, target, prompt in ((apart, here, letters(60, 1)), (here, apart, letters(60, 2))):
            text = say(source, prompt)
            target.load_state(source.save_state())
            again = complete(target, prompt)
            assert (text_of(again), cached(again) > 50) == (text, True)
        with pickle.loads(pickle.dumps(apart)) as copy:
            assert here.worker_pid is None
            assert copy.worker_pid not in (None, apart.worker_pid)


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid])
def test_the_context_ends_where_the_completion_does(model):
    with load(model(), isolated=True) as apart, load(model()) as here:
        text = say(here, PROMPT, 40)
        say(apart, PROMPT, 40)
        for options in ({"max_tokens": 11}, *({"stop": text[at : at + 3], "max_tokens": 40} for at in (5, 12, 20))):
            assert complete(apart, PROMPT, **options)["choices"] == complete(here, PROMPT, **options)["choices"]
            assert apart.eval_tokens == here.eval_tokens


@pytest.mark.parametrize("pair", [models.tiny_vision, models.tiny_mrope])
@pytest.mark.parametrize("n_threads", [1, 6])
def test_pictures_give_the_same_logits_whether_they_are_sent_early_or_together(pair, n_threads):
    messages = user(*[part(photo(seed % 3, (90 + 40 * (seed % 3), 120))) for seed in range(4)], "What?")
    with chatting.load(pair(), isolated=True, n_threads_batch=n_threads) as apart, chatting.load(pair()) as here:
        with pytest.raises(MediaError, match="Image 3 of 3"):
            chatting.chat(apart, user(*[part(photo(0, (64, 64)))] * 2, part(b"broken")))
        assert chatting.chat(apart, messages)["choices"] == chatting.chat(here, messages)["choices"]
        np.testing.assert_allclose(apart.eval_logits[-1], here.eval_logits[-1], atol=1e-3)


def test_the_workers_memory_does_not_grow_with_pictures_that_fail_or_are_abandoned():
    pictures = [part(photo(seed, (1024, 1024))) for seed in range(3)]
    with chatting.load(isolated=True, n_threads_batch=1) as llm:
        worker, sizes = psutil.Process(llm.worker_pid), []
        for _ in range(12):
            with pytest.raises(MediaError):
                chatting.chat(llm, user(*pictures, part(b"broken")))
            chatting.chat(llm, user(*pictures), stream=True).close()
            sizes.append((worker.memory_info().rss, n_open_files()))
        until(lambda: worker.num_threads() <= 1 + os.cpu_count())
    assert sizes[-1][1] == sizes[1][1]
    assert sizes[-1][0] - sizes[1][0] < 15e6  # each round sends 19 MB


def test_callbacks_run_on_the_calling_thread_and_their_errors_arrive_unchanged():
    class Local(Exception):
        """The worker could not unpickle it."""

    threads, error = set(), Local()

    def note(result):
        return lambda *arguments: threads.add(threading.get_ident()) or result(*arguments)

    def fail(*_):
        raise error

    with load(isolated=True, n_parallel=2, progress_callback=note(lambda _: True)) as llm:
        only_a = note(lambda ids, scores: np.where(np.arange(len(scores)) == llm.tokenize(b"a")[-1], 0, -np.inf))
        options = {"stopping_criteria": note(lambda ids, _: len(ids) >= 5), "on_progress": note(lambda *_: None)}
        assert say(llm, [70, 71], logits_processor=only_a, **options) == "aaa"
        assert threads == {threading.get_ident()}
        usual = say(llm, PROMPT)
        for name in ("logits_processor", "stopping_criteria", "on_progress"):
            with pytest.raises(Local) as caught:
                say(llm, PROMPT, **{name: fail})
            assert caught.value is error
        with pytest.raises(EngineError, match="callback cannot"):
            say(llm, PROMPT, logits_processor=lambda *_: say(llm, "a"))
        assert say(llm, PROMPT) == usual


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_abort_ends_running_and_waiting_calls_and_spares_the_worker(n_parallel):
    with load(isolated=True, n_parallel=n_parallel, n_ctx=8192) as llm, ThreadPoolExecutor(3) as pool:
        pid, usual = llm.worker_pid, say(llm, PROMPT)
        calls = [pool.submit(complete, llm, prompt, None, n=128) for prompt in "abc"]
        until(lambda: llm.abort() or all(call.done() for call in calls))
        assert [call.result()["choices"][-1]["finish_reason"] for call in calls] == ["abort"] * 3
        assert (say(llm, PROMPT), llm.worker_pid) == (usual, pid)


def test_what_needs_a_pointer_says_why_and_clean_up_code_passes_over_it():
    with chatting.load(isolated=True) as llm:
        for owner, name in [
            (llm, "ctx"),
            (llm, "model"),
            (llm, "_ctx"),
            (llm, "_model"),
            (llm.chat_handler, "mtmd_ctx"),
        ]:
            with pytest.raises(EngineError, match="isolated=True"):
                getattr(owner, name)
            assert not hasattr(owner, name)
        with pytest.raises(ValueError, match="read-only"):
            llm.input_ids[0] = 1
        with load() as draft, pytest.raises(InvalidArgumentError, match="as a path"):
            load(isolated=True, draft_model=draft)


def test_a_programs_own_enums_and_lists_cross_as_plain_values():
    word, number = enum.Enum("Word", {"F32": "f32", "Z": "Z"}, type=str), enum.IntEnum("Number", {"CELLS": 512})

    class Names(list):
        pass

    def answer(**options):
        with load(type_k=word.F32, n_ctx=number.CELLS, **options) as llm:
            llm.load_lora(word.Z, models.tiny_lora())
            llm.sleep()
            return say(llm, PROMPT, lora=Names([word.Z]), stop=[word.Z], dry_seq_breakers=Names([word.Z]))

    assert answer(isolated=True) == answer()


def test_no_worker_is_left_by_a_close_a_drop_a_failed_load_or_an_estimate(tmp_path):
    llm = load(isolated=True)
    pid, stream = llm.worker_pid, complete(llm, PROMPT, stream=True)
    next(stream)
    assert [worker.pid for worker in workers()] == [pid]
    llm.close()
    assert (psutil.pid_exists(pid), llm.worker_pid) == (False, None)
    with pytest.raises(ClosedError):
        next(stream)
    pid = load(isolated=True).worker_pid
    assert not psutil.pid_exists(pid)
    with pytest.raises(ModelLoadError, match="does not exist") as caught:
        load(tmp_path / "absent.gguf", isolated=True)
    assert caught.value.missing_path == str(tmp_path / "absent.gguf")
    with pytest.raises(ModelLoadError, match="cancelled"):
        load(isolated=True, progress_callback=lambda _: False)
    assert estimate_memory(models.tiny(), isolated=True) == estimate_memory(models.tiny())
    assert not workers()


def test_sleep_ends_the_worker_and_the_next_has_the_prompt_and_its_picture():
    with chatting.load(isolated=True) as llm:
        first, pid = chatting.chat(llm, about_pictures(0)), llm.worker_pid
        llm.sleep()
        assert (psutil.pid_exists(pid), llm.worker_pid) == (False, None)
        again = chatting.chat(llm, about_pictures(0))
        assert again["choices"] == first["choices"]
        assert cached(again) == again["usage"]["prompt_tokens"] - 1


def test_threads_and_tasks_share_one_worker():
    prompts = [letters(40, seed) for seed in range(6)]

    async def ask_all():
        async with AsyncLlama(models.tiny(), isolated=True, n_parallel=3, **exact) as llm:
            replies = [llm.create_completion(prompt, max_tokens=16, temperature=0) for prompt in prompts]
            return list(map(text_of, await asyncio.gather(*replies)))

    exact = {"verbose": False, "n_threads": 1, "n_threads_batch": 1, "type_k": 0, "type_v": 0, "flash_attn": False}
    with load() as here, load(isolated=True, n_parallel=3) as apart, ThreadPoolExecutor(6) as pool:
        expected = [say(here, prompt) for prompt in prompts]
        assert list(pool.map(lambda prompt: say(apart, prompt), prompts)) == expected
    assert asyncio.run(ask_all()) == expected


def print_what_each_process_holds(path):
    with load(path, isolated=True) as llm:
        print(say(llm, "The capital of France is", 1).strip())
        for process in (psutil.Process(), psutil.Process(llm.worker_pid)):
            listens = any(each.laddr or each.status == psutil.CONN_LISTEN for each in process.net_connections("all"))
            maps = [each.path for each in process.memory_maps()]
            print(os.path.realpath(path) in maps, process.memory_info().rss > 150e6, listens)


@pytest.mark.skipif(not psutil.LINUX, reason="reads memory maps")
def test_only_the_worker_has_the_weights_and_neither_has_an_address():
    lines = run_function(print_what_each_process_holds, models.smollm()).splitlines()
    assert lines == ["Paris", "False False False", "True True False"]
