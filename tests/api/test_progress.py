"""`on_progress` and `timings`: what a request tells about its own work."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from fastapi.testclient import TestClient

from llama_cpp import ArgumentTypeError, AsyncLlama, Llama
from llama_cpp.llama_chat_format import get_chat_completion_handler
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
from tests.safety.support import about_pictures, chat
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, scripted, text_of
from tests.support.server import QUIET

PROMPT = letters(199, 0)  # and a BOS
MESSAGES = [{"role": "user", "content": PROMPT}]
PHASE_FIELDS = ("n", "ms", "per_token_ms", "per_second")
FIELDS = ["cache_n", *(f"{phase}_{field}" for phase in ("prompt", "predicted") for field in PHASE_FIELDS)]


class Log(list):
    def __call__(self, done, total):
        self.append((done, total))

    def check(self, total):
        counts = [done for done, _ in self]
        assert counts == sorted(set(counts))
        assert {told for _, told in self} == {total} == {counts[-1]}
        return counts


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_each_batch_is_told_and_the_cached_part_is_passed_over(n_parallel):
    with load(n_batch=64, n_parallel=n_parallel) as llm, load(n_batch=64) as other:
        assert say(llm, PROMPT, on_progress=(told := Log())) == say(other, PROMPT)
        assert told.check(200) == [0, 64, 128, 192, 200]
        say(llm, PROMPT + letters(100, 1), on_progress=(told := Log()), stopping_criteria=lambda *_: True)
        assert told.check(300) == [0, 264, 300]
        say(llm, letters(100, 2))
        assert len(told) == 3


def test_each_tile_of_a_picture_is_told():
    with load(models.tiny_vision().model, mmproj_path=models.tiny_vision().mmproj) as llm:
        reply = chat(llm, about_pictures(0, 1), on_progress=(told := Log()))
    counts = told.check(reply["usage"]["prompt_tokens"])
    assert [after - before for before, after in pairwise(counts)].count(16) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_choices_tell_of_their_one_prompt(stream):
    with load(n_batch=64, n_parallel=2) as llm:
        list(complete(llm, PROMPT, n=3, stream=stream, on_progress=(told := Log())))
    assert len(told.check(200)) > 1


def test_each_callback_runs_on_the_thread_of_its_own_call():
    def ask(seed):
        told, threads = Log(), set()
        say(llm, letters(149, seed), on_progress=lambda *news: (told(*news), threads.add(threading.get_ident())))
        told.check(150)
        return threads == {threading.get_ident()}

    with load(n_batch=32, n_parallel=3) as llm, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(ask, range(8)))


def test_a_callback_may_raise_abort_or_use_the_model():
    with load(n_batch=64) as llm:
        expected = say(llm, PROMPT)
        llm.reset()
        with pytest.raises(ZeroDivisionError):
            say(llm, PROMPT, on_progress=lambda done, _: 1 / (done - 128))
        llm.reset()
        aborted = complete(llm, PROMPT, on_progress=lambda done, _: done and llm.abort(), timings=True)
        assert (aborted["choices"][0]["finish_reason"], llm.n_tokens) == ("abort", 64)
        assert aborted["timings"]["prompt_per_second"] == 0
        assert say(llm, PROMPT, on_progress=lambda *_: say(llm, "AB", 2)) == expected


@pytest.mark.parametrize("hook", ["generate", "create_completion", "chat_handler"])
def test_both_pass_through_a_program_s_hooks(hook):
    with load(n_batch=64) as llm:
        if hook == "chat_handler":
            llm.chat_handler = lambda **keywords: get_chat_completion_handler("chatml")(**keywords)
        else:
            setattr(llm, hook, lambda *args, **keywords: getattr(Llama, hook)(llm, *args, **keywords))
        reply = chat(llm, MESSAGES, on_progress=(told := Log()), timings=True)
    assert len(told.check(reply["usage"]["prompt_tokens"])) > 3
    assert reply["timings"]["predicted_n"] == 8
    assert min(reply["timings"]["prompt_ms"], reply["timings"]["predicted_ms"]) > 0


def test_asyncio_takes_a_plain_function():
    async def main():
        async with AsyncLlama(models.tiny(), n_batch=64, verbose=False) as llm:
            await llm(PROMPT, on_progress=told)
            for wrong in ({"on_progress": main}, {"on_progress": True}, {"timings": "no"}):
                with pytest.raises(ArgumentTypeError, match=min(wrong)):
                    await llm(PROMPT, **wrong)

    told = Log()
    asyncio.run(main())
    told.check(200)


def test_timings_have_llama_server_s_fields_and_arithmetic():
    with load() as llm:
        assert "timings" not in complete(llm, PROMPT[:149])
        started = time.perf_counter()
        reply = complete(llm, PROMPT, 9, timings=True)
        elapsed, timings = time.perf_counter() - started, reply["timings"]
        one = complete(llm, PROMPT, 1, timings=True)["timings"]
    assert list(timings) == FIELDS
    assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (cached(reply), 50, 9)
    assert timings["prompt_ms"] + timings["predicted_ms"] < elapsed * 1000
    for phase, n_steps in (("prompt", 50), ("predicted", 8)):
        assert timings[f"{phase}_per_token_ms"] == pytest.approx(timings[f"{phase}_ms"] / n_steps)
        assert timings[f"{phase}_per_second"] == pytest.approx(1000 / timings[f"{phase}_per_token_ms"])
    assert (one["predicted_n"], one["predicted_ms"], one["predicted_per_second"]) == (1, 0, 0)
    assert one["prompt_ms"] > 0


@pytest.mark.parametrize("n_parallel", [1, 2])
@pytest.mark.in_process
def test_timings_count_only_the_steps_of_their_request(n_parallel, monkeypatch):
    """On a clock that moves by a second for each pick, and by an hour whenever the reader pauses."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def tick(_ids, scores):
        now[0] += 1
        return scores

    with load(n_parallel=n_parallel) as llm:
        for chunk in complete(llm, PROMPT, 5, stream=True, timings=True, logits_processor=[tick]):
            now[0] += 3600
            if n_parallel == 1:
                say(llm, "AB", 3, logits_processor=[tick])
            timings = chunk.get("timings")
    assert (timings["prompt_ms"], timings["predicted_ms"]) == (1000, 4000)


def test_timings_count_drafts():
    with load(draft_model=LlamaPromptLookupDecoding()) as llm:
        tokens = llm.tokenize(PROMPT.encode(), add_bos=False)
        reply = complete(
            llm, PROMPT + PROMPT[:20], 30, timings=True, logits_processor=scripted(tokens[20:39] + tokens[:11])
        )
        stats, timings = llm.last_speculative_stats, reply["timings"]
    assert text_of(reply).startswith(PROMPT[20:39])
    assert (timings["draft_n"], timings["draft_n_accepted"]) == (stats["drafted"], stats["accepted_draft_tokens"])
    assert timings["draft_n"] > timings["draft_n_accepted"] > 0


@pytest.mark.parametrize("n", [1, 2])
def test_a_stream_has_them_where_a_choice_ends_and_with_its_usage(n):
    options = {"stream": True, "timings": True, "n": n, "stream_options": {"include_usage": True}}
    with load() as llm:
        for chunks in (list(complete(llm, PROMPT, 4, **options)), list(chat(llm, MESSAGES, max_tokens=4, **options))):
            ends = [chunk for chunk in chunks if not chunk["choices"] or chunk["choices"][0]["finish_reason"]]
            assert [chunk for chunk in chunks if "timings" in chunk] == ends
            assert [chunk["timings"]["predicted_n"] for chunk in ends] == [4] * (n + 1)


def test_the_server_gives_them_to_a_request_that_asks():
    bodies = {"/v1/completions": {"prompt": [PROMPT, "AB"]}, "/v1/chat/completions": {"messages": MESSAGES}}
    with TestClient(create_app(Settings(model=models.tiny(), n_ctx=512, **QUIET))) as http:
        for path, body in bodies.items():
            body["max_tokens"] = 3
            assert "timings" not in http.post(path, json=body).json()
            assert list(http.post(path, json=body | {"timings": True}).json()["timings"]) == FIELDS
            for usage in (False, True):
                streaming = {"timings": True, "stream": True, "stream_options": {"include_usage": usage}}
                assert '"predicted_n":3' in http.post(path, json=body | streaming).text.split("data:")[-2]
