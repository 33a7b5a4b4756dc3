"""What agents send, through the official client."""

import json

from tests.chat.histories import history
from tests.chat.support import source
from tests.chat.test_template_schemas import tool
from tests.server.conftest import QUESTION, client_of
from tests.support import models
from tests.support.server import QUIET, serving


def test_allowed_tools_after_a_history_that_the_template_refuses():
    tools = [tool({"type": "object", "properties": []}, name) for name in ("ring", "knock")]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "knock"}}]}
    settings = {"model": models.tiny(), "chat_template": source("Qwen3.5-4B"), **QUIET, "n_ctx": 4096}
    with serving(**settings) as server, client_of(server) as client:
        reply = client.chat.completions.create(
            model="any",
            messages=[*history("ssukua")[0], {"role": "assistant", "content": "Well."}],
            tools=tools,
            tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
            parallel_tool_calls=False,
            temperature=0,
            extra_body={"assistant_prefill": True},
        )
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("knock", {})


def test_a_json_schema_format_without_a_schema(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "anything"}}
    reply = client.chat.completions.create(
        model="tiny", messages=QUESTION, response_format=response_format, max_tokens=2
    )
    assert reply.choices[0].message.content.startswith("{")
