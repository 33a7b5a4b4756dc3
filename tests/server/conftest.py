import functools

import openai
import pytest
from pydantic import TypeAdapter

from tests.server import adder
from tests.support import models
from tests.support.server import QUIET, VARIABLES, serving

KEY = "sesame"
QUESTION = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "repeat_penalty": 1}
# The tiny models never end an answer, so this runs for many minutes.
ENDLESS = {"prompt": "a", "max_tokens": None, "n": 128}


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="package")
def server():
    with serving(model=models.tiny(), model_alias="tiny", key=KEY, max_body_bytes=200_000, **QUIET) as server:
        yield server


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """Serves the model of adder.py, under Qwen 3's template."""
    model = adder.write(tmp_path_factory.mktemp("adder") / "adder.gguf")
    with serving(model=model, model_alias="adder", key=KEY, n_ctx=4096, **QUIET) as server:
        yield server


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def client_of(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key or "-", max_retries=0, http_client=transport)


adapter_of = functools.cache(TypeAdapter)


def strictly(kind, value):
    return adapter_of(kind).validate_python(value, strict=True)


def answered(response):
    assert response.status_code == 200, response.text
    return response.json()


def greedy_chat(server, messages, **body):
    """The text and the prompt's length from /v1/chat/completions. A tiny model's text changes with any prompt."""
    reply = answered(server.post("/v1/chat/completions", messages=messages, max_tokens=16, **GREEDY, **body))
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    openai.types.ErrorObject.model_validate(error, strict=True)
    assert error.keys() == {"message", "type", "param", "code"}
    return error
