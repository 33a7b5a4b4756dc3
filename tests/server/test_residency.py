"""Several models in memory: which stay, which make room, and what clients see of that."""

import asyncio
import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
from fastapi.testclient import TestClient

from llama_cpp import live_handles
from llama_cpp.server._failures import Failure
from llama_cpp.server._metrics import Metrics
from llama_cpp.server._queue import ModelQueue
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import ModelSettings, ServerSettings, Settings
from tests.server.conftest import ENDLESS, KEY, QUESTION, answered, error_of
from tests.support import models
from tests.support.server import QUIET, as_flags, serving, until

TEXT, LOAD, UNLOAD = "/v1/completions", "/models/load", "/models/unload"
OK = b"HTTP/1.1 200"


@contextmanager
def serving_all(folder, entries, **settings):
    config = {"api_key": KEY, "models": [{"model_alias": alias, **entry} for alias, entry in entries.items()]}
    (folder / "config.json").write_text(json.dumps(config))
    with serving(*as_flags(QUIET), config_file=folder / "config.json", key=KEY, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("residency")


@pytest.fixture(scope="module")
def process(folder):
    entries = {name: {"model": models.tiny()} for name in "abc"}
    entries["narrow"] = {"model": models.tiny(), "n_parallel": 1}
    entries["smollm"] = {"model": models.smollm()}
    entries["minilm"] = {"model": models.minilm(), "embedding": True}
    # It fails only after its weights and context exist.
    entries["faulty"] = {"model": models.tiny(), "chat_format": "no-such-format"}
    pipe = {"chat_format": "hf-tokenizer-config", "hf_tokenizer_config_path": str(folder / "pipe")}
    entries["slow"] = {"model": models.tiny(), **pipe}
    with serving_all(folder, entries, max_loaded_models=2, max_queue=2) as server:
        yield server


@pytest.fixture
def two(process):
    """Has room for two models, and none loaded."""
    process.wait_for(running=0)  # until the last test's hang-ups are noticed, the queue may be full
    for name in loaded(process):
        answered(process.post(UNLOAD, model=name))
    return process


def loaded(server):
    return {entry["id"] for entry in answered(server.http.get("/v1/models"))["data"] if is_loaded(entry)}


def is_loaded(entry):
    return entry["status"] == {"value": "loaded"}


def status(server, name):
    return answered(server.http.get(f"/v1/models/{name}"))["status"]


def use(server, *names):
    for name in names:
        answered(server.post(TEXT, model=name, max_tokens=1))


def test_a_chat_model_and_an_embedder_alternate_with_one_load_each_and_give_their_memory_back(two):
    loads, question = two.metric("model_loads_total"), "The capital of France is"
    for _ in range(3):
        assert len(answered(two.post("/v1/embeddings", model="minilm", input=question))["data"][0]["embedding"]) == 384
        reply = answered(two.post(TEXT, model="smollm", prompt=question, max_tokens=3, temperature=0))
        assert "Paris" in reply["choices"][0]["text"]
    assert two.metric("model_loads_total") == loads + 2
    assert loaded(two) == {"smollm", "minilm"}
    assert (two.metric("model_loaded", model="minilm"), two.metric("model_loaded")) == (1, 2)
    for name in ("smollm", "minilm"):
        assert answered(two.post(UNLOAD, model=name)) == {"success": True}
    assert two.metric("live_handles") == two.metric("model_loaded") == 0
    if not psutil.MACOS:
        assert not any(".gguf" in region.path for region in two.interpreter.memory_maps())


def test_the_metrics_show_nothing_of_a_freed_model_that_had_served_a_chat(two):
    answered(two.post("/v1/responses", input="a", tools=[{"type": "function", "name": "f"}], max_output_tokens=1))
    assert two.metric("live_handles", kind="chat template")
    answered(two.post(UNLOAD, model="a"))
    assert two.metric("live_handles") == 0


def test_the_least_recently_used_makes_room(two):
    use(two, "a", "b", "a")
    handles = two.metric("live_handles")
    use(two, "c")
    assert loaded(two) == {"a", "c"}
    assert two.metric("live_handles") == handles


def test_a_busy_model_stays_and_counts_as_used_until_it_is_done(two):
    with two.send(TEXT, model="a", **ENDLESS):
        two.wait_for(running=1)
        use(two, "b", "c")
        assert loaded(two) == {"a", "c"}
    two.wait_for(running=0)
    use(two, "b")
    assert loaded(two) == {"a", "b"}


def test_where_all_are_busy_one_drains_and_the_other_goes_on(two):
    first = two.send(TEXT, model="a", **ENDLESS)
    two.wait_for(running=1)
    with two.send(TEXT, model="b", **ENDLESS):
        with first:
            two.wait_for(running=2)
            third = two.send(TEXT, model="c", max_tokens=1)
            two.wait_for(running=2, queued=1)
            later = two.send(TEXT, model="a", max_tokens=1)
            two.wait_for(running=2, queued=2)
            use(two, "b")
            assert loaded(two) == {"a", "b"}
        with third, later:
            assert third.recv(12) == later.recv(12) == OK


def test_a_queue_that_is_full_for_one_model_refuses_only_what_must_wait(two):
    with two.send(TEXT, model="narrow", **ENDLESS):
        two.wait_for(running=1)
        with two.send(TEXT, model="narrow"), two.send(TEXT, model="narrow"):
            two.wait_for(running=1, queued=2)
            for path in (TEXT, UNLOAD):
                assert error_of(two.post(path, model="narrow"), 429)["code"] == "queue_full"
            use(two, "a", "a")


@pytest.mark.skipif(os.name == "nt", reason="A named pipe holds the load up")
def test_a_load_stalls_no_other_model(two, folder):
    os.mkfifo(folder / "pipe")
    with ThreadPoolExecutor() as pool, two.http.stream("POST", TEXT, json=ENDLESS | {"stream": True}) as stream:
        loading = pool.submit(two.post, LOAD, model="slow")
        with (folder / "pipe").open("w") as pipe:
            assert status(two, "slow") == {"value": "loading"}
            use(two, "a")
            lines = stream.iter_lines()
            assert not any("error" in next(lines) for _ in range(200))
            assert not loading.done()
            json.dump({"chat_template": "x", "bos_token": "", "eos_token": ""}, pipe)
        assert answered(loading.result()) == {"success": True}
    assert loaded(two) == {"a", "slow"}


def test_unloading_waits_for_earlier_requests_and_is_not_overtaken(two):
    with two.send(TEXT, model="a", **ENDLESS):
        two.wait_for(running=1)
        with two.send(UNLOAD, model="a"):
            two.wait_for(running=1, queued=1)
        two.wait_for(running=1, queued=0)
        use(two, "a")  # the hang-up took the wish back
        unloading, loads = two.send(UNLOAD, model="a"), two.metric("model_loads_total")
        two.wait_for(running=1, queued=1)
        later = two.send(TEXT, model="a", max_tokens=1)
        two.wait_for(running=1, queued=2)
    with unloading, later:
        assert unloading.recv(12) == later.recv(12) == OK
    assert two.metric("model_loads_total") == loads + 1


def test_what_the_routes_refuse(two):
    assert error_of(two.post(UNLOAD, model="b"))["code"] == "model_not_loaded"
    assert answered(two.post(LOAD, model="b")) == {"success": True}
    assert error_of(two.post(LOAD, model="b"))["code"] == "model_already_loaded"
    for path in (LOAD, UNLOAD):
        assert error_of(two.post(path, model=models.tiny()), 404)["code"] == "model_not_found"
        assert error_of(two.post(path))["param"] == "model"
        error_of(two.http.post(path, json={"model": "b"}, headers={"authorization": ""}), 401)
        assert two.metric("requests_total", route=path, status="404") == 1
        with two.send_bytes(two.raw_request(path, b"{", length=2**30)) as huge:
            assert huge.recv(12) == b"HTTP/1.1 413"
    assert loaded(two) == {"b"}
    assert two.http.get("/models").json() == two.http.get("/v1/models").json()


def test_a_failed_load_keeps_nothing_and_takes_no_place(two):
    use(two, "a")
    handles = two.metric("live_handles")
    assert error_of(two.post(LOAD, model="faulty"), 503)["code"] == "load_failed"
    assert status(two, "faulty") == {"value": "unloaded", "failed": True}
    assert two.metric("live_handles") == handles
    use(two, "b")
    assert loaded(two) == {"a", "b"}


def test_an_unknown_name_is_logged_once_as_text_and_the_warnings_have_an_end(two):
    use(two, "a", None, "")
    assert "No model is called" not in two.log
    use(two, *["x\nINFO: \x1b[2J%s\u2028" + "y" * 4000] * 2)
    (line,) = [line for line in two.log.splitlines() if "No model is called" in line]
    assert r"'x\nINFO: \x1b[2J%s\u2028y" in line
    assert "'a' answers" in line
    assert len(line) < 400
    for number in range(110):
        answered(two.post("/tokenize", model=str(number), content=""))
    assert two.log.count("No model is called") == 100


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    entries = {name: {"model": models.tiny()} for name in "ab"}
    settings = {"max_loaded_models": 2, "idle_timeout": 0.2, "strict_model_names": True, "interrupt_requests": True}
    with serving_all(tmp_path_factory.mktemp("strict"), entries, **settings) as server:
        yield server


def test_an_idle_model_sleeps_and_comes_back_with_its_prompt_and_a_busy_one_stays(strict):
    until(lambda: not strict.metric("model_loaded"))  # though it has had no request
    with strict.send(TEXT, model="a", **ENDLESS):
        strict.wait_for(running=1)
        use(strict, "b")
        until(lambda: not strict.metric("model_loaded", model="b"))
        assert loaded(strict) == {"a"}
    until(lambda: not strict.metric("model_loaded"))
    assert (strict.metric("live_handles"), status(strict, "b")) == (0, {"value": "sleeping"})
    for at_least in (0, 10):
        reply = answered(strict.post(TEXT, model="b", prompt="a prompt that is kept", max_tokens=1))
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= at_least
        until(lambda: status(strict, "b") == {"value": "sleeping"})
    answered(strict.post(LOAD, model="b"))


def test_a_failed_wake_is_a_503_and_is_tried_again(tmp_path):
    path = shutil.copy(models.tiny(), str(tmp_path / "model.gguf"))
    with TestClient(create_app(Settings(model=path, idle_timeout=0.01, **QUIET))) as http:
        until(lambda: answered(http.get("/v1/models"))["data"][0]["status"]["value"] == "sleeping")
        os.remove(path)
        assert error_of(http.post(TEXT, json={"max_tokens": 1}), 503)["code"] == "load_failed"
        shutil.copy(models.tiny(), path)
        answered(http.post(TEXT, json={"max_tokens": 1}))


def test_strict_names_hold_on_every_route_and_a_refusal_interrupts_nobody(strict):
    body = {"model": "gpt-4o", "messages": QUESTION, "input": "a", "content": "a", "stream": True}
    with strict.send(TEXT, stream=True, **ENDLESS) as nameless:
        assert nameless.recv(12) == OK
        for path in (TEXT, "/v1/chat/completions", "/v1/responses", "/v1/embeddings", "/tokenize"):
            assert error_of(strict.post(path, **body), 404)["code"] == "model_not_found"
        error_of(strict.http.get("/props?model=gpt-4o"), 404)
        assert strict.post("/v1/messages", **body).json()["error"]["type"] == "not_found_error"
        assert strict.metric("requests_running") == 1


def test_shutdown_frees_every_model():
    before = live_handles()
    both = [ModelSettings(model=models.tiny(), model_alias=name, **QUIET) for name in "ab"]
    app = create_app(server_settings=ServerSettings(max_loaded_models=2, idle_timeout=600), model_settings=both)
    with TestClient(app) as http:
        answered(http.post(LOAD, json={"model": "b"}))
        assert live_handles()["model"] == before.get("model", 0) + 2
    assert live_handles()["model"] == before.get("model", 0)


@pytest.mark.skipif(os.name == "nt", reason="A named pipe holds the load up")
@pytest.mark.parametrize("hangs_up", [True, False])
def test_shutdown_does_not_wait_for_a_load_beyond_its_requests(tmp_path, hangs_up):
    os.mkfifo(tmp_path / "pipe")
    pipe = {"chat_format": "hf-tokenizer-config", "hf_tokenizer_config_path": str(tmp_path / "pipe")}
    entries = {"a": {"model": models.tiny()}, "slow": {"model": models.tiny(), **pipe}}
    with (
        serving_all(tmp_path, entries, drain_timeout=600 if hangs_up else 0) as server,
        server.send(TEXT, model="slow") as waiting,
        (tmp_path / "pipe").open("w"),
    ):
        if hangs_up:
            waiting.close()
        server.process.send_signal(signal.SIGINT if hangs_up else signal.SIGTERM)
        assert hangs_up or waiting.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log


def test_a_verbose_model_does_not_make_a_quiet_one_log(caplog):
    quiet = ModelSettings(model=models.tiny(), model_alias="quiet", **QUIET)
    both = [quiet, quiet.model_copy(update={"model_alias": "loud", "verbose": True})]
    with TestClient(create_app(server_settings=ServerSettings(max_loaded_models=2), model_settings=both)) as http:
        answered(http.post(LOAD, json={"model": "loud"}))
        assert not caplog.records
        for name in ("quiet", "loud"):
            answered(http.post(UNLOAD, json={"model": name}))
        answered(http.post(LOAD, json={"model": "loud"}))
        assert caplog.records
        answered(http.post(LOAD, json={"model": "quiet"}))


@pytest.mark.skipif(not psutil.LINUX, reason="Elsewhere file names are Unicode")
def test_a_model_whose_path_is_not_utf_8_has_a_name_that_can_be_sent(tmp_path):
    path = shutil.copy(models.tiny(), str(tmp_path / os.fsdecode(b"caf\xe9.gguf")))
    with TestClient(create_app(Settings(model=path, strict_model_names=True, **QUIET))) as http:
        (entry,) = answered(http.get("/v1/models"))["data"]
        for name in (entry["id"], None):
            assert answered(http.post(TEXT, json={"model": name, "max_tokens": 1}))["model"] == entry["id"]
        assert "caf\ufffd.gguf" in http.get("/metrics").text


@pytest.mark.parametrize("room", [1, 2, 3])
def test_any_mix_of_requests_unloads_and_hang_ups_ends_within_the_limit(room):
    chance, before = random.Random(room), live_handles().get("model", 0)
    entries = dict.fromkeys("abcd", ModelSettings(model=models.tiny(), n_parallel=2, n_ctx=256, **QUIET))
    entries["missing"] = ModelSettings(model="missing.gguf", **QUIET)

    async def ask(queue, name, unloads, pause):
        if unloads:
            return await queue.unload(name)
        async with queue.turn(name) as given:
            await asyncio.sleep(pause)
            assert given.name == name
            assert queue.status(name)["value"] in ("loaded", "sleeping")
            assert given.llama.tokenize(b"a")
            assert live_handles()["model"] - before <= room

    async def scenario():
        settings = ServerSettings(max_loaded_models=room, idle_timeout=0.005, max_queue=100)
        queue, tasks = ModelQueue(entries, settings, Metrics()), []
        for _ in range(80):
            wish = chance.choice(list(entries)), chance.random() < 0.2, chance.random() / 100
            tasks.append(asyncio.create_task(ask(queue, *wish)))
            await asyncio.sleep(chance.choice([0, 0, 0.01]))
            if chance.random() < 0.2:
                chance.choice(tasks[-4:]).cancel()
        _, stuck = await asyncio.wait(tasks, timeout=60)
        await queue.close()
        assert not stuck
        for task in tasks:
            if not task.cancelled() and (error := task.exception()):
                assert isinstance(error, Failure), error
                assert error.code == "model_not_found"

    asyncio.run(scenario())
    assert live_handles()["model"] == before
