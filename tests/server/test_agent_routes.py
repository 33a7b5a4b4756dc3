"""What /v1/responses and /v1/messages share with the older routes: media, turns, metrics, handlers and failures."""

import base64
import copy
import io
import json
import random
from contextlib import contextmanager

import anthropic
import openai
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from llama_cpp import llama_chat_format
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
from tests.media.loopback import serving as web_server
from tests.server import test_anthropic as messages
from tests.server import test_responses as responses
from tests.server.conftest import QUESTION, answered, error_of, greedy_chat, strictly
from tests.support import models
from tests.support.server import QUIET, named_events, serving, until

BODIES = {responses.PATH: {"input": "Hello"}, messages.PATH: {"messages": QUESTION}}
LIMITS = {responses.PATH: "max_output_tokens", messages.PATH: "max_tokens"}
each_route = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def seeing():
    """Its model never ends an answer, and takes minutes to fill this context."""
    model, mmproj = models.tiny_vision()
    with serving(model=model, mmproj_path=mmproj, n_parallel=1, max_queue=0, n_ctx=100_000, **QUIET) as server:
        yield server


def picture(colour):
    Image.new("RGB", (40, 30), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_pictures_reach_the_model_from_users_and_from_tools(seeing):
    seen = []
    for data in map(picture, ("red", "blue")):
        url = f"data:image/png;base64,{data}"
        part, item = {"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        seen.append(greedy_chat(seeing, [messages.user(part, messages.text("What?"))]))
        assert responses.said(seeing, input=[messages.user(item, {"type": "input_text", "text": "What?"})]) == seen[-1]
        assert messages.said(seeing, [messages.user(block, messages.text("What?"))]) == seen[-1]

        made = responses.call("x", 1)
        seen.append(
            responses.said(seeing, input=[*QUESTION, made, responses.result("x", [item])], tools=[responses.ADD])
        )
        use = {"type": "tool_use", "id": "x", "name": "add", "input": json.loads(made["arguments"])}
        result = {"type": "tool_result", "tool_use_id": "x", "content": [block]}
        history = [*QUESTION, {"role": "assistant", "content": [use]}, messages.user(result)]
        assert messages.said(seeing, history, tools=[messages.ADD]) == seen[-1]
    assert len(set(seen)) == 4
    idle = seeing.metric("live_handles")
    messages.count(seeing, history, tools=[messages.ADD])
    assert seeing.metric("live_handles") == idle


def test_the_media_policy_holds(seeing, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(base64.b64decode(picture("red")))
    with web_server() as web:
        web.files["photo"] = file.read_bytes()
        for url in (str(file), file.as_uri(), f"{web.url}/file/photo"):
            item, block = (
                {"type": "input_image", "image_url": url},
                {"type": "image", "source": {"type": "url", "url": url}},
            )
            refused = seeing.post(responses.PATH, input=[messages.user(item)], max_output_tokens=1)
            assert error_of(refused)["code"] == "invalid_media"
            for path in (messages.PATH, messages.COUNT):
                refused = seeing.post(path, messages=[messages.user(block)], max_tokens=1)
                assert messages.refusal(refused).details == {"error_code": "invalid_media"}
        assert web.requests == []


@each_route
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_holds_its_turn_until_its_client_hangs_up(seeing, path, stream):
    answered(seeing.post(path, **BODIES[path], **{LIMITS[path]: 1}))
    seeing.wait_for(running=0)
    names = ("requests_cancelled_total", "generated_tokens_total", "live_handles")
    cancelled, generated, idle = map(seeing.metric, names)
    with seeing.send(path, stream=stream, **BODIES[path]) as running:
        until(lambda: seeing.metric("live_handles", kind="sampler"))
        if stream:
            assert running.recv(12) == b"HTTP/1.1 200"
        refused = seeing.post(path, **BODIES[path])
        assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
    seeing.wait_for(running=0)
    assert (seeing.metric(names[0]), seeing.metric(names[2])) == (cancelled + 1, idle)
    assert seeing.metric(names[1]) > generated or not stream
    assert "Traceback" not in seeing.log


@each_route
def test_metrics_count_each_token_once(server, path):
    names = ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total", "first_token_seconds_count")
    _, n_prompt = greedy_chat(server, QUESTION)
    before = list(map(server.metric, names))
    for stream in (False, True):
        assert server.post(path, stream=stream, **BODIES[path], **{LIMITS[path]: 3}).status_code == 200
    grown = [server.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert grown == [2 * n_prompt, 2 * (n_prompt - 1), 6, 1]
    assert server.metric("requests_total", route=path, status="200") >= 2


@contextmanager
def served_by(handler):
    registry = llama_chat_format.LlamaChatCompletionHandlerRegistry()
    registry.register_chat_completion_handler("of-a-program", handler)
    try:
        with TestClient(create_app(Settings(model=models.tiny(), chat_format="of-a-program", **QUIET))) as http:
            yield http
    finally:
        registry.unregister_chat_handler("of-a-program")


def chunk(finish_reason=None, **delta):
    return {"model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def test_a_programs_handler_may_interleave_its_calls():
    def piece(index, arguments, **name):
        return chunk(tool_calls=[{"index": index, "function": {"arguments": arguments, **name}}])

    def handler(**_):
        yield from (piece(0, '{"a":', name="f"), piece(1, '{"b":', name="g"), chunk(content="Done."))
        yield from (piece(0, "1}"), piece(1, '"\\ud83d"}'), chunk("tool_calls"))

    with served_by(handler) as http:
        message = answered(http.post(messages.PATH, json=BODIES[messages.PATH]))
        last = named_events(http.post(responses.PATH, json={"input": "a", "stream": True}))[-1]
        assert (
            "cannot be seen or counted"
            in messages.refusal(http.post(messages.COUNT, json={"messages": QUESTION})).message
        )
    assert [block.get("input", block.get("text")) for block in message["content"]] == [
        {"a": 1},
        {"b": "\ufffd"},
        "Done.",
    ]
    assert [item.get("arguments") for item in last["response"]["output"]] == ['{"a":1}', '{"b":"\\ud83d"}', None]


def test_a_failure_in_a_stream_raises_in_each_client():
    def handler(**_):
        yield chunk(content="So far")
        raise RuntimeError("a secret")

    with served_by(handler) as http:
        texts = {path: http.post(path, json=body | {"stream": True}) for path, body in BODIES.items()}
        *earlier, error, failed = [
            strictly(responses.ResponseStreamEvent, event) for event in named_events(texts[responses.PATH])
        ]
        assert [error.sequence_number, failed.sequence_number] == [len(earlier), len(earlier) + 1]
        assert (failed.response.id, failed.response.error.code) == (earlier[0].response.id, "server_error")
        assert strictly(messages.ErrorResponse, named_events(texts[messages.PATH])[-1]).error.type == "api_error"
        assert not any("secret" in response.text for response in texts.values())

        clients = {"api_key": "-", "http_client": http, "max_retries": 0}
        with pytest.raises(openai.APIError, match="server failed"):
            list(openai.OpenAI(base_url="http://testserver/v1", **clients).responses.create(input="a", stream=True))
        client = anthropic.Anthropic(base_url="http://testserver", **clients)
        with pytest.raises(anthropic.APIStatusError, match="server failed"):
            list(client.messages.create(model="m", max_tokens=9, messages=QUESTION, stream=True))


def test_an_odd_value_anywhere_in_a_body_never_fails_the_server(server):
    thought, use = {"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "x", "name": "add", "input": {}}
    document = {"type": "document", "title": "a", "source": {"type": "content", "content": [messages.text("a")]}}
    result = {"type": "tool_result", "tool_use_id": "x", "content": [document], "is_error": False}
    shape = {"type": "json_schema", "schema": {"type": "object"}}
    for_messages = {
        "system": [messages.text("a")],
        "messages": [*QUESTION, {"role": "assistant", "content": [thought, use]}, messages.user(result)],
        "tools": [{"name": "add", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "add"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": shape},
        "stop_sequences": ["a"],
    }
    reasoning = {"type": "reasoning", "summary": [{"text": "a"}], "content": None}
    asked = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    for_responses = {
        "input": [asked, reasoning, responses.call("x", 1), responses.result("x", "a")],
        "tools": [{"type": "function", "name": "add", "description": "a", "parameters": {}}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "add"}]},
        "text": {"format": shape},
        "reasoning": {"effort": "low"},
    }
    odd = [None, True, -1, 2**70, float("inf"), "", "\0", [], [[]], [{}], {}, {"id": []}, {"type": {}}]
    chance = random.Random(0)

    def places(value, path=()):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield path, key
            yield from places(value[key], (*path, key))

    for route, good in ((messages.PATH, for_messages), (responses.PATH, for_responses)):
        answered(server.post(route, **good, **{LIMITS[route]: 1}))
        for path, key in places(good):
            for value in chance.sample(odd, 5):
                body = owner = copy.deepcopy(good)
                for step in path:
                    owner = owner[step]
                owner[key] = value
                response = server.post(route, stream=chance.random() < 0.3, **body, **{LIMITS[route]: 1})
                assert response.status_code in (200, 400, 404), (response.request.content, server.log[-3000:])
    assert "Traceback" not in server.log
