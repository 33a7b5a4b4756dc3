import openai
import pytest

from tests.support import models
from tests.support.server import QUIET, VARIABLES, serving

KEY = "sesame"
QUESTION = [{"role": "user", "content": "Hello"}]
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


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def client_of(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key or "-", max_retries=0, http_client=transport)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    openai.types.ErrorObject.model_validate(error, strict=True)
    assert error.keys() == {"message", "type", "param", "code"}
    return error
