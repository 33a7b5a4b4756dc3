import json
import random
import re

import openai
import pytest

from llama_cpp.server.types import CreateChatCompletionRequest, CreateCompletionRequest
from tests.server.conftest import KEY, QUESTION, error_of
from tests.support.process import ROOT

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PICTURE = {"type": "image_url", "image_url": {"url": "data:,x"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "code", "said"),
    [
        (TEXT, {"prompt": "x" * 3000}, "context_length_exceeded", "context window of 2048"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 3000}]}, "context_length_exceeded", "length is 2048 "),
        (TEXT, {"grammar": "root ::= ("}, "invalid_grammar", "grammar"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {"$ref": "#/no"}}}, "invalid_grammar", "#/no"),
        (TEXT, {"prompt": [10**6]}, "invalid_token", "1000000"),
        (TEXT, {"logit_bias": {"-3": 1}}, "invalid_token", "-3"),
        (TEXT, {"prompt": ["a"] * 17, "n": 128}, None, "max_inputs"),
        (TEXT, {"prompt": ["a", "b"], "logprobs": 501}, None, "at most 1000"),
        (TEXT, {"prompt": [1, "2"]}, None, "prompt: "),
        (TEXT, {"top_p": 2}, None, "top_p: "),
        (TEXT, {"temperature": float("nan")}, None, "finite"),
        (TEXT, {"model": "x" * 5000}, None, "model: "),
        (TEXT, {"logprobs": 1001}, None, "at most 1000"),
        (CHAT, {"top_logprobs": 20, "n": 51}, None, "at most 1000"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, None, "max_inputs"),
        ("/v1/rerank", {"query": "a", "documents": ["a"] * 2049}, None, "max_inputs"),
        (TEXT, {"n": 0}, None, "n must be"),
        (TEXT, {"prompt": "\ud83d"}, "invalid_json", "half a surrogate pair"),
        (CHAT, {"messages": [{"role": "user", "content": "\ude00!"}]}, "invalid_json", "half a surrogate pair"),
        (CHAT, {"messages": [{"content": "a"}]}, None, 'messages[0] needs a string "role"'),
        (CHAT, {"messages": [{"role": "user", "content": [PICTURE]}]}, None, "mmproj_path"),
        (CHAT, {"tool_choice": "x" * 50_000}, None, "not found in tools"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, None, "cannot bring a chat_template"),
        ("/extras/detokenize", {"tokens": [-1]}, "invalid_token", "-1"),
        ("/extras/detokenize", {"tokens": [2**70]}, "invalid_token", "oken"),
        ("/extras/tokenize", {}, None, "input: Field required"),
        ("/v1/embeddings", {"input": "a"}, "model_not_supported", "embedding set to true"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "model_not_supported", "reranker"),
    ],
)
def test_a_bad_request_is_a_400_before_any_stream(server, path, body, code, said, stream):
    error = error_of(server.post(path, **{"messages": QUESTION, "stream": stream, **body}))
    assert (error["type"], error["code"]) == ("invalid_request_error", code)
    assert said in error["message"]
    assert len(error["message"]) < 1100
    assert server.post(TEXT, max_tokens=1).status_code == 200


def test_the_official_client_raises_its_own_errors(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=QUESTION * 300, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe", b'{"a": 1} x', b'{"n": ' + b"9" * 5000 + b"}"])
def test_a_body_that_is_no_json_object(server, content):
    assert error_of(server.http.post(TEXT, content=content))["code"] == "invalid_json"


def test_nesting_is_bounded(server):
    def post(depth, template):
        return server.http.post(CHAT, content=template.replace('"@"', "[" * depth + "]" * depth))

    tool = {"type": "function", "function": {"name": "f", "parameters": {"default": "@"}}}
    result = {"role": "tool", "content": "@"}
    for body in ({"messages": [*QUESTION, result]}, {"tools": [tool]}, {"chat_template_kwargs": {"a": "@"}}):
        template = json.dumps({"messages": QUESTION, "max_tokens": 1} | body)
        deep = post(190, template)
        assert deep.status_code == 200, deep.text
        assert deep.json()["usage"]["completion_tokens"] == 1
        for depth in (201, 50_000):
            assert error_of(post(depth, template))["message"] == "The request body is nested too deeply."


def test_the_body_is_bounded_with_and_without_a_length(server):
    content = json.dumps({"input": "x" * 200_000}).encode()
    for sent in (content, iter([content[:100_000], content[100_000:]])):
        assert error_of(server.http.post("/extras/tokenize", content=sent), 413)["code"] == "request_too_large"
    assert server.post("/extras/tokenize/count", input="x" * 199_000).json() == {"count": 199_001}


def test_odd_values_in_any_field_never_fail_the_server(server):
    scalars = [None, True, -1, 0, 3, 2**31, 2**70, -1e300, 1e-320, float("inf"), "", "\0", "auto", "{", "é" * 99]
    keys = ["type", "function", "name", "role", "content", "schema", "text", "llama", "tool_calls", "bos_token", "1"]
    chance = random.Random(0)

    def value(depth=0):
        shape = chance.randrange(4 if depth < 3 else 1)
        size = range(chance.randrange(4))
        if shape < 2:
            return chance.choice([*scalars, "function", "user", "json_schema"])
        return [value(depth + 1) for _ in size] if shape == 2 else {chance.choice(keys): value(depth + 1) for _ in size}

    statuses = set()
    for path, kind in ((TEXT, CreateCompletionRequest), (CHAT, CreateChatCompletionRequest)):
        for field in sorted(kind.model_fields.keys() - {"max_completion_tokens"}):
            for _ in range(8):
                body = {"messages": QUESTION, "max_completion_tokens": 2, "stream": chance.random() < 0.3}
                response = server.post(path, **body | {field: value()})
                assert response.status_code in (200, 400), (response.request.content, server.log[-3000:])
                assert '"internal_server_error"' not in response.text
                assert str(ROOT) not in response.text
                statuses.add((path, response.status_code))
    assert statuses == {(TEXT, 200), (TEXT, 400), (CHAT, 200), (CHAT, 400)}
    assert "Traceback" not in server.log


def test_the_key_covers_every_route_but_health(server):
    listed = set(server.http.get("/openapi.json").json()["paths"]) - {"/health"}
    assert {"/metrics", "/v1/rerank", "/extras/detokenize"} < listed
    unlisted = {"/docs", "/redoc", "/openapi.json", "/v1/engines/copilot-codex/completions", "/health/x", "/x/health"}
    for path in listed - {"/v1/messages", "/v1/messages/count_tokens"} | unlisted:  # theirs is another shape
        for wrong in ("", "Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY, b"Bearer \xff"):
            response = server.http.post(path, headers={"authorization": wrong}, json={})
            assert error_of(response, 401)["code"] == "invalid_api_key"
            assert response.json()["detail"] == "Invalid API key"
    assert server.http.get("/docs", headers={"authorization": f"bearer {KEY}"}).status_code == 200
    assert server.http.get("/health", headers={"authorization": ""}).json() == {"status": "ok"}
    assert server.http.head("/health", headers={"authorization": ""}).status_code == 200


def test_a_browser_may_ask_first_without_the_key(server):
    asking = {"origin": "http://page.test", "authorization": ""}
    preflight = server.http.options(CHAT, headers=asking | {"access-control-request-method": "POST"})
    assert preflight.status_code == 200
    assert "access-control-allow-origin" in server.http.post(CHAT, headers=asking).headers


def test_a_clients_text_stays_out_of_headers_labels_and_logs(server):
    forged = 'x"} 1\nforged_metric{a="\x1b[2J'
    error_of(server.http.get("/forged%0A%1B"), 404)
    error_of(server.http.get(TEXT), 405)
    response = server.post(TEXT, model=forged, max_tokens=1)
    assert response.json()["model"] == forged
    assert response.headers["openai-processing-ms"].isdecimal()
    assert "forged" not in server.http.get("/metrics").text
    assert "\x1b" not in server.log
    assert "\nforged" not in server.log

    def echoed(request_id):
        return server.http.get("/health", headers={"x-request-id": request_id}).headers["x-request-id"]

    assert echoed("job-7") == "job-7"
    assert re.fullmatch("[0-9a-f]{32}", echoed("<b> c"))
