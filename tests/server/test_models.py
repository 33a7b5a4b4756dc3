"""One process with many models from a config file: swapping, embeddings, reranking and media."""

import base64
import io
import json
import os
import wave
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from openai.types import CreateEmbeddingResponse
from PIL import Image

from llama_cpp import Llama
from tests.media.loopback import serving as web_server
from tests.server.conftest import ENDLESS, QUESTION, client_of, error_of
from tests.support import models
from tests.support.server import QUIET, as_flags, serving

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (folder / "root").mkdir()
    (folder / "root" / "red.png").write_bytes(png("red"))
    (folder / "secret.png").write_bytes(png("blue"))
    (folder / "broken.gguf").write_bytes(b"GGUF and no more")
    return folder


@pytest.fixture(scope="module")
def many(folder):
    vision, audio = models.tiny_vision(), models.tiny_audio()
    shown = "{{ messages[0].mood }}{{ messages[0].content }}{{ fixed }}{{ reasoning_effort }}"
    entries = {
        "tiny": {"model": models.tiny()},
        "other": {"model": models.tiny_moe()},
        "copilot-codex": {"model": models.tiny(), "n_ctx": 256},
        "template": {"model": models.tiny(), "chat_template": shown, "chat_template_kwargs": {"fixed": "12"}},
        "thinker": {"model": models.tiny(), "chat_template": "<think>", "reasoning_format": "auto"},
        "unpooled": {"model": models.tiny(), "embedding": True},
        "minilm": {"model": models.minilm(), "embedding": True},
        "reranker": {"model": models.reranker(), "embedding": True, "pooling_type": 4},
        "eyes": {"model": vision.model, "mmproj_path": vision.mmproj},
        "llava": {"model": vision.model, "clip_model_path": vision.mmproj, "chat_format": "llava-1-5"},
        "ears": {"model": audio.model, "mmproj_path": audio.mmproj},
        "missing": {"model": str(folder / "missing.gguf")},
        "broken": {"model": str(folder / "broken.gguf")},
    }
    config = {"api_key": "from-file", "port": 1, "media_root": str(folder / "root"), "media_hosts": ["localhost"]}
    config["models"] = [{"model_alias": alias, **entry} for alias, entry in entries.items()]
    (folder / "config.json").write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    with serving(*as_flags(QUIET), config_file=folder / "config.json", key="from-file") as server:
        yield server


def look(server, url, model="eyes", **options):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}]
    return server.post(CHAT, model=model, messages=messages, max_tokens=8, temperature=0, **options)


def seen(server, url, model="eyes"):
    response = look(server, url, model)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def data_uri(colour):
    return f"data:image/png;base64,{base64.b64encode(png(colour)).decode()}"


def test_a_name_chooses_the_model_and_an_unknown_one_the_first(many):
    def answer(name):
        return many.post(TEXT, model=name, prompt="a", temperature=0).json()["choices"][0]["text"]

    assert answer("other") != answer("tiny") == answer("gpt-4o") == answer(None)
    too_long = many.post("/v1/engines/copilot-codex/completions", model="tiny", prompt="x" * 300)
    assert "context window of 256" in error_of(too_long)["message"]
    assert [entry["id"] for entry in many.http.get("/v1/models").json()["data"]][:2] == ["tiny", "other"]


def test_a_swap_waits_for_running_requests_and_is_not_overtaken(many):
    with many.send(TEXT, model="tiny", **ENDLESS):
        many.wait_for(running=1)
        loads = many.metric("model_loads_total")
        swapping = many.send(TEXT, model="other")
        many.wait_for(running=1, queued=1)
        later = many.send(TEXT, model="tiny")
        many.wait_for(running=1, queued=2)
        assert many.metric("model_loads_total") == loads
    with swapping, later:
        assert swapping.recv(12) == later.recv(12) == b"HTTP/1.1 200"
    assert many.metric("model_loads_total") == loads + 2


def test_a_swap_frees_the_model_and_its_projector(many):
    def mapped():
        return {region.path for region in many.interpreter.memory_maps() if ".gguf" in region.path}

    many.post(TEXT, model="other")
    alone = many.metric("live_handles")
    seen(many, data_uri("red"))
    assert many.metric("live_handles", kind="projector") == many.metric("live_handles", kind="model") == 1
    assert many.post(TEXT, model="other").status_code == 200
    assert many.metric("live_handles") == alone
    if not psutil.MACOS:
        assert mapped() == {os.path.realpath(models.tiny_moe())}


def test_a_model_that_cannot_load_shows_no_path_and_harms_no_other(many, folder):
    for name, status, code in (("missing", 400, "model_not_found"), ("broken", 503, "load_failed")):
        response = many.post(TEXT, model=name, stream=True)
        assert error_of(response, status)["code"] == code
        assert folder.name not in response.text
        assert f"{name}.gguf" in many.log
    assert many.post(TEXT, model="tiny").status_code == 200


def test_the_template_gets_every_key_of_a_message(many):
    def length(message, **options):
        body = {"model": "template", "messages": [{"role": "user", "content": "1", **message}], "max_tokens": 1}
        return many.post(CHAT, **body, **options).json()["usage"]["prompt_tokens"]

    base = length({})
    assert length({"mood": "123"}) == base + 3
    assert length({}, chat_template_kwargs={"fixed": ""}) == base - 2
    assert length({}, reasoning_effort="1234") == base + 4


def test_reasoning_format_is_a_setting_that_a_request_overrules(many):
    def fields(**options):
        reply = many.post(CHAT, model="thinker", messages=QUESTION, max_tokens=4, temperature=0, **options).json()
        return reply["choices"][0]["message"].keys()

    assert fields() - fields(reasoning_format="none") == {"reasoning_content"}


def test_embeddings_of_texts_and_tokens_as_floats_and_base64(many):
    texts = ["A cat sleeps.", "Interest rates rose again."]
    with Llama(models.minilm(), embedding=True, **QUIET) as llm:
        expected, tokens = llm.embed(texts, as_numpy=True), [llm.tokenize(text.encode()) for text in texts]
    with client_of(many) as client:
        for given, rows in ((texts, 2), (tokens, 2), (texts[0], 1), (tokens[0], 1)):
            # Left to itself the client asks for base64.
            for options in ({}, {"encoding_format": "float"}):
                reply = client.embeddings.create(model="minilm", input=given, **options)
                np.testing.assert_allclose([entry.embedding for entry in reply.data], expected[:rows], atol=0.01)
                assert reply.usage.prompt_tokens == sum(map(len, tokens[:rows]))
    packed = many.post("/v1/embeddings", model="minilm", input="a", encoding_format="base64").json()
    assert len(base64.b64decode(packed["data"][0]["embedding"])) == 384 * 4
    short = many.post("/v1/embeddings", model="minilm", input=texts[0], dimensions=8)
    vector = CreateEmbeddingResponse.model_validate_json(short.content, strict=True).data[0].embedding
    np.testing.assert_allclose(vector, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=0.01)
    assert many.post("/v1/embeddings", model="minilm", input=[]).json()["data"] == []
    for bad in ({"input": [[10**6]]}, {"input": [[]]}, {"input": "a", "dimensions": 385}):
        error_of(many.post("/v1/embeddings", model="minilm", **bad))
    assert error_of(many.post(CHAT, model="minilm", messages=QUESTION))["code"] == "model_not_supported"


@pytest.mark.parametrize(("path", "model"), [("/v1/embeddings", "minilm"), ("/v1/rerank", "reranker")])
def test_hanging_up_stops_embedding_and_reranking(many, path, model):
    many.post("/extras/tokenize", model=model, input="")
    read, texts = many.metric("prompt_tokens_total"), ["word " * 500] * 200
    with many.send(path, model=model, input=texts, query="a", documents=texts):
        many.wait_for(running=1)
    many.wait_for(running=0)
    assert many.metric("prompt_tokens_total") == read  # work that ends is counted


def test_a_model_without_pooling_gives_the_mean(many):
    texts = [str(7**power) for power in range(20)]
    with Llama(models.tiny(), embedding=True, **QUIET) as llm:
        expected = [np.mean(rows, axis=0) for rows in llm.embed(texts)]
    data = many.post("/v1/embeddings", model="unpooled", input=texts).json()["data"]
    np.testing.assert_allclose([entry["embedding"] for entry in data], expected, atol=0.01)


def test_rerank(many):
    documents = ["Oslo is a city.", {"text": "Pandas eat bamboo."}, "Pandas are bears."]
    ask = {"model": "reranker", "query": "What do pandas eat?", "documents": documents}
    reply = many.post("/v1/rerank", **ask).json()
    assert [result["index"] for result in reply["results"]] == [1, 2, 0]
    assert reply["usage"]["total_tokens"] > 30
    (best,) = many.post("/v1/rerank", top_n=1, return_documents=True, **ask).json()["results"]
    assert best == reply["results"][0] | {"document": documents[1]}
    assert "reranker" in error_of(many.post("/v1/embeddings", model="reranker", input="a"))["message"]


@pytest.mark.parametrize("model", ["llava", "eyes"])
def test_a_picture_reaches_the_model(many, model):
    assert seen(many, data_uri("red"), model) != seen(many, data_uri("blue"), model)
    assert error_of(look(many, "data:image/png;base64,AAAA", model, stream=True))["code"] == "invalid_media"


def test_files_only_from_under_the_media_root(many, folder):
    red = seen(many, data_uri("red"))
    assert seen(many, "red.png") == seen(many, (folder / "root" / "red.png").as_uri()) == red
    refusals = set()
    for url in ("../secret.png", str(folder / "secret.png"), (folder / "secret.png").as_uri(), "../absent.png"):
        # The choices of a stream read their media later than a plain request does.
        for options in ({}, {"stream": True}, {"n": 2}, {"n": 2, "stream": True}):
            refusals.add(error_of(look(many, url, **options))["message"])
    (refusal,) = refusals
    assert "outside the media root" in refusal
    assert folder.name not in refusal


def test_only_listed_private_hosts_are_reached_also_after_a_redirect(many):
    with web_server() as listed, web_server() as unlisted:
        listed.files["red"] = unlisted.files["red"] = png("red")
        by_name = listed.url.replace("127.0.0.1", "localhost")
        assert seen(many, f"{by_name}/file/red") == seen(many, data_uri("red"))
        target = f"{unlisted.url}/file/red"
        for url in (target, f"{by_name}/redirect/{quote(target, safe='')}"):
            assert "no public address" in error_of(look(many, url))["message"]
        assert unlisted.requests == []


def test_by_default_no_file_and_no_private_host(folder):
    model, mmproj = models.tiny_vision()
    with serving(model=model, clip_model_path=mmproj, env={"MEDIA_ROOT": ""}, **QUIET) as server, web_server() as web:
        assert "local files are not allowed" in error_of(look(server, (folder / "secret.png").as_uri()))["message"]
        for url in (web.url, web.url.replace("127.0.0.1", "localhost")):
            assert "no public address" in error_of(look(server, f"{url}/file/a"))["message"]
        assert web.requests == []


def test_a_prompt_in_the_verbose_log_cannot_pose_as_a_line_of_the_server():
    model, mmproj = models.tiny_vision()
    with serving(model=model, mmproj_path=mmproj, **QUIET | {"verbose": True}) as server:
        content = [{"type": "image_url", "image_url": data_uri("red")}, {"type": "text", "text": "a\nINFO: forged"}]
        assert server.post(CHAT, messages=[{"role": "user", "content": content}], max_tokens=1).status_code == 200
        assert "1 generated" in server.log
        assert not any(line.startswith("INFO: forged") for line in server.log.splitlines())


def test_a_sound_reaches_the_model(many):
    def heard(pitch):
        file = io.BytesIO()
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes((np.sin(np.arange(8000) * pitch) * 20_000).astype("<i2").tobytes())
        part = {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"},
        }
        messages = [{"role": "user", "content": [part]}]
        reply = many.post(CHAT, model="ears", messages=messages, max_tokens=1, temperature=0, logprobs=True).json()
        return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

    assert heard(0.1) != pytest.approx(heard(1.0), abs=1e-3)
