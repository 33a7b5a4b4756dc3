"""A chat that outgrows the context, in each format."""

import pytest
from fastapi.testclient import TestClient

from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
from tests.support import models
from tests.support.server import QUIET

TALK = [{"role": ("user", "assistant")[number % 2], "content": f"Line {number}."} for number in range(81)]
BODIES = {
    "/v1/chat/completions": ({"messages": TALK, "max_tokens": 2}, {"overflow": "drop_oldest"}),
    "/v1/messages": ({"messages": TALK, "max_tokens": 2}, {"overflow": "drop_oldest"}),
    "/v1/responses": ({"input": TALK, "max_output_tokens": 2}, {"truncation": "auto"}),
}


@pytest.mark.parametrize("setting", ["error", "drop_oldest"])
def test_the_setting_or_the_request_drops_old_turns(setting):
    with TestClient(create_app(Settings(model=models.tiny(), n_ctx=512, overflow=setting, **QUIET))) as http:
        for path, (body, dropping) in BODIES.items():
            assert http.post(path, json=body).status_code == (400 if setting == "error" else 200)
            assert http.post(path, json=body | {"overflow": "error"}).status_code == 400
            assert http.post(path, json=body | dropping).json()["dropped_messages"] > 50
            assert '"dropped_messages":' in http.post(path, json=body | dropping | {"stream": True}).text
