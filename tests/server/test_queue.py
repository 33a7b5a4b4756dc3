"""Taking turns, hanging up and shutting down."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from llama_cpp.server._metrics import Metrics
from llama_cpp.server._queue import ModelQueue
from llama_cpp.server.settings import ModelSettings, ServerSettings
from tests.media.loopback import serving as web_server
from tests.server.conftest import ENDLESS, QUESTION, error_of
from tests.support import models
from tests.support.server import QUIET, events, serving, until

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def narrow():
    with serving(model=models.tiny(), n_parallel=1, max_queue=1, client_timeout=2, **QUIET) as server:
        yield server


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def test_four_streams_run_at_once_and_none_is_cut(server):
    with ExitStack() as stack:
        streams = [
            stack.enter_context(server.http.stream("POST", TEXT, json=ENDLESS | {"stream": True})) for _ in "abcd"
        ]
        stack.enter_context(server.send(TEXT, **ENDLESS))
        server.wait_for(running=4, queued=1)
        readers = [stream.iter_lines() for stream in streams]
        assert not any("[DONE]" in next(lines) for lines in readers for _ in range(200))
    server.wait_for(running=0)


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels_running_and_queued_work(narrow, stream):
    narrow.post(TEXT, max_tokens=1)
    narrow.wait_for(running=0)
    cancelled, generated = narrow.metric("requests_cancelled_total"), narrow.metric("generated_tokens_total")
    idle = narrow.metric("live_handles")
    with narrow.send(TEXT, stream=stream, **ENDLESS) as running:
        until(lambda: narrow.metric("live_handles", kind="sampler"))
        if stream:
            assert running.recv(12) == b"HTTP/1.1 200"
        with narrow.send(TEXT, stream=stream, **ENDLESS):
            narrow.wait_for(running=1, queued=1)
        narrow.wait_for(running=1, queued=0)
    narrow.wait_for(running=0)
    assert narrow.metric("requests_cancelled_total") == cancelled + 2
    assert narrow.metric("live_handles") == idle
    assert narrow.metric("generated_tokens_total") > generated or not stream
    assert "Traceback" not in narrow.log


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_ends_every_prompt_of_a_list(server, stream):
    before = server.metric("prompt_tokens_total")
    with server.send(TEXT, prompt=["a"] * 2000, max_tokens=None, stream=stream):
        until(lambda: server.metric("live_handles", kind="sampler"))
    server.wait_for(running=0)
    assert server.metric("live_handles", kind="sampler") == 0
    assert server.metric("prompt_tokens_total") < before + 2000


def test_a_full_queue_says_when_to_come_back(narrow):
    with narrow.send(TEXT, **ENDLESS):
        narrow.wait_for(running=1)
        queued = narrow.send(TEXT, max_tokens=1)
        narrow.wait_for(running=1, queued=1)
        refused = narrow.post(TEXT, stream=True)
        assert (error_of(refused, 429)["type"], refused.headers["retry-after"]) == ("rate_limit_error", "1")
        assert narrow.http.get("/v1/models").status_code == 200
    assert read_to_end(queued).startswith(b"HTTP/1.1 200")
    assert narrow.metric("requests_total", route=TEXT, status="429") == 1


def test_a_stream_has_pings(narrow):
    with narrow.http.stream("POST", TEXT, json=ENDLESS | {"stream": True}) as stream:
        assert ": ping" in stream.iter_lines()
    narrow.wait_for(running=0)


def test_a_client_that_stalls_loses_its_turn(narrow):
    with narrow.send(TEXT, stream=True, model="x" * 4000, **ENDLESS) as deaf:
        assert deaf.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        assert narrow.post(TEXT, max_tokens=1).status_code == 200
        assert b"[DONE]" not in read_to_end(deaf)
    assert read_to_end(narrow.send_bytes(narrow.raw_request(TEXT, b"{", length=9))).startswith(b"HTTP/1.1 408")


def test_a_hang_up_is_noticed_before_the_first_chunk():
    model, mmproj = models.tiny_vision()
    with web_server() as web, serving(model=model, mmproj_path=mmproj, media_hosts="127.0.0.1", **QUIET) as server:
        picture = {"type": "image_url", "image_url": {"url": f"{web.url}/silent"}}
        with server.send("/v1/chat/completions", messages=[{"role": "user", "content": [picture]}], stream=True):
            assert web.reached.wait(60)
        until(lambda: server.metric("requests_total", status="499"), seconds=30)  # a download may take 60
        server.wait_for(running=0)


def test_metrics_count_tokens_and_cache_hits(server):
    names = ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total")
    before = [server.metric(name, model="tiny") for name in names]
    timed = [server.metric(name) for name in ("first_token_seconds_count", "queue_seconds_count")]
    prompt = [server.post("/extras/tokenize", input="").json()["tokens"][0], *b"7" * 49]
    usage = server.post(TEXT, prompt=prompt, max_tokens=3).json()["usage"]
    assert all(
        "usage" not in chunk for chunk in events(server.post(TEXT, prompt=prompt, max_tokens=4, stream=True).text)
    )
    grown = [server.metric(name, model="tiny") - old for name, old in zip(names, before, strict=True)]
    assert grown == [100, usage["prompt_tokens_details"]["cached_tokens"] + 49, 7]
    assert server.metric("first_token_seconds_count") == timed[0] + 1
    assert server.metric("queue_seconds_count") == timed[1] + 3
    assert server.metric("request_seconds_sum", route=TEXT) > 0


def test_interrupt_requests_ends_the_running_stream():
    flags = {"interrupt_requests": "true", "disable_ping_events": "yes", "client_timeout": 2}
    with serving(model=models.tiny(), **flags, **QUIET) as server, ThreadPoolExecutor() as pool:
        cut = pool.submit(server.post, TEXT, stream=True, **ENDLESS)
        until(lambda: server.metric("first_token_seconds_count"))
        time.sleep(0.6)  # a ping would be due after a quarter of client_timeout
        assert server.post("/v1/chat/completions", messages=QUESTION, max_tokens=2).status_code == 200
        assert events(cut.result().text)[-1]["choices"][0]["finish_reason"] == "length"
        assert ": ping" not in cut.result().text


def test_sigterm_drains_and_then_closes():
    with serving(model=models.tiny(), n_parallel=1, drain_timeout=600, **QUIET) as server:
        with server.send(TEXT, **ENDLESS):
            server.wait_for(running=1)
            queued = server.send(TEXT, stream=True, max_tokens=5)
            server.wait_for(running=1, queued=1)
            status = server.ask_to_stop()
            until(lambda: "Waiting for connections to close" in server.log)
            with pytest.raises(ConnectionRefusedError):
                server.send(TEXT)
        assert b"data: [DONE]" in read_to_end(queued)
        assert server.process.wait(60) == status
        assert "Application shutdown complete" in server.log
        assert "Traceback" not in server.log


def test_the_drain_has_an_end():
    with serving(model=models.tiny(), n_parallel=2, drain_timeout=0, **QUIET) as server, ThreadPoolExecutor() as pool:
        stream, plain = (pool.submit(server.post, TEXT, stream=stream, **ENDLESS) for stream in (True, False))
        until(lambda: server.metric("first_token_seconds_count"))
        server.wait_for(running=2)
        queued = pool.submit(server.post, TEXT)
        server.wait_for(running=2, queued=1)
        status = server.ask_to_stop()
        assert [error_of(request.result(), 503)["code"] for request in (plain, queued)] == ["shutting_down"] * 2
        assert stream.result().text.endswith(f"data: {plain.result().text}\n\n")
        assert server.process.wait(60) == status
        assert "Application shutdown complete" in server.log
        assert "Traceback" not in server.log


def test_a_hang_up_as_a_swap_begins_lets_nobody_onto_the_model_that_is_closing():
    """Both happen in one round of the event loop, which clients on sockets cannot arrange."""

    async def scenario():
        two = dict.fromkeys("ab", ModelSettings(model=models.tiny(), **QUIET))
        queue = ModelQueue(two, ServerSettings(), Metrics())

        async def ask(name):
            async with queue.turn(name) as loaded:
                await asyncio.sleep(0.05)
                return loaded.llama("a", max_tokens=1)

        try:
            async with queue.turn("a"):
                swapping, later = asyncio.create_task(ask("b")), asyncio.create_task(ask("a"))
                await asyncio.sleep(0)
                swapping.cancel()
            return await later
        finally:
            await queue.close()

    assert asyncio.run(scenario())["usage"]["completion_tokens"] == 1
