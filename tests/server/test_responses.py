"""/v1/responses, with every answer checked against the types of OpenAI's client."""

import json
from itertools import groupby
from typing import Literal

import openai
import pytest
from fastapi.testclient import TestClient
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
from tests.server import adder
from tests.server.conftest import GREEDY, answered, client_of, error_of, greedy_chat, strictly
from tests.support import models
from tests.support.server import QUIET, named_events, until

PATH = "/v1/responses"
ADD = {"type": "function", "name": "add", "description": "The sum", "parameters": adder.SCHEMA}
CHAT_ADD = {"type": "function", "function": {key: ADD[key] for key in ("name", "description", "parameters")}}
SHORT = {"max_output_tokens": 16, **GREEDY}


def respond(server, **body):
    return strictly(Response, answered(server.post(PATH, **body)))


def stream(server, **body):
    chunks = [strictly(ResponseStreamEvent, chunk) for chunk in named_events(server.post(PATH, stream=True, **body))]
    assert [chunk.sequence_number for chunk in chunks] == list(range(len(chunks)))
    return chunks


def said(server, **body):
    response = respond(server, **SHORT | body)
    return response.output_text, response.usage.input_tokens


def gist(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.status


def call(call_id, a):
    return {"type": "function_call", "call_id": call_id, "name": "add", "arguments": json.dumps({"a": a, "b": 1})}


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def test_items_make_the_prompt_that_a_chat_would(server):
    assert said(server, input="Hello") == greedy_chat(server, [{"role": "user", "content": "Hello"}])
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Use tools."}]},
        {"type": "message", "role": "user", "content": "Add them."},
        {"role": "assistant", "content": [{"type": "output_text", "text": "At once."}]},
        call("x", 1),
        call("y", 2),
        result("y", [{"type": "input_text", "text": "three"}]),
        result("x", "two"),
    ]
    calls = [{"id": c["call_id"], "function": {"name": "add", "arguments": c["arguments"]}} for c in items[3:5]]
    messages = [
        {"role": "system", "content": "Be brief.\nUse tools."},
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": "At once.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "x", "content": "two"},
        {"role": "tool", "tool_call_id": "y", "content": "three"},
    ]
    expected = greedy_chat(server, messages, tools=[CHAT_ADD])
    assert said(server, instructions="Be brief.", input=items, tools=[ADD]) == expected


def test_thoughts_words_and_a_call_come_in_the_documented_order(agent):
    plain, chunks = respond(agent, input="Add.", tools=[ADD]), stream(agent, input="Add.", tools=[ADD])
    thoughts, message, made = plain.output
    assert (thoughts.content[0].text, message.content[0].text) == (adder.THOUGHT, adder.REMARK)
    assert (made.name, json.loads(made.arguments), plain.status) == ("add", adder.ARGUMENTS, "completed")
    assert 0 < plain.usage.output_tokens_details.reasoning_tokens <= plain.usage.output_tokens == 10
    assert gist(chunks[-1].response) == gist(plain)

    def part(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    items = part("reasoning_text"), part("output_text"), [f"function_call_arguments.{s}" for s in ("delta", "done")]
    order = [kind for item in items for kind in ("output_item.added", *item, "output_item.done")]
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(chunk.type for chunk in chunks)]
    assert kinds == ["created", "in_progress", *order, "completed"]
    assert (chunks[0].response.status, chunks[0].response.output) == ("in_progress", [])
    final = chunks[-1].response
    assert [chunk.item for chunk in chunks if chunk.type == "response.output_item.done"] == final.output
    for index, text in enumerate([adder.THOUGHT, adder.REMARK, made.arguments]):
        deltas = [chunk for chunk in chunks if chunk.type.endswith(".delta") and chunk.output_index == index]
        assert "".join(chunk.delta for chunk in deltas) == text
        assert {chunk.item_id for chunk in deltas} == {final.output[index].id}
    assert final.usage.input_tokens_details.cached_tokens == final.usage.input_tokens - 1


@pytest.mark.parametrize(("most", "kind"), [(2, "reasoning"), (8, "function_call")])
def test_a_response_that_is_cut_is_incomplete(agent, most, kind):
    body = {"input": "Add.", "tools": [ADD], "max_output_tokens": most}
    last = stream(agent, **body)[-1]
    assert last.type == "response.incomplete"
    for response in (respond(agent, **body), last.response):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert (response.output[-1].type, response.output[-1].status) == (kind, "incomplete")
        assert {item.status for item in response.output[:-1]} <= {"completed"}


def test_effort_none_turns_thinking_off(agent):
    assert [item.type for item in respond(agent, input=adder.SUM).output] == ["reasoning", "message"]
    response = respond(agent, input=adder.SUM, reasoning={"effort": "none"})
    assert (len(response.output), response.output_text) == (1, adder.ANSWER)


def test_each_way_to_go_on_gives_one_prompt(agent):
    question = {"role": "user", "content": "Add."}
    first = respond(agent, input=[question], tools=[ADD], instructions="These are not taken over.")
    output, answer = [item.model_dump() for item in first.output], result(first.output[-1].call_id, adder.SUM)
    references = [{"type": "item_reference", "id": output[0]["id"]}, *({"id": item["id"]} for item in output[1:])]
    expected = said(agent, input=[question, *output, answer], tools=[ADD])
    assert expected[0] == adder.ANSWER
    assert said(agent, input=[answer], tools=[ADD], previous_response_id=first.id) == expected
    assert said(agent, input=[question, *references, answer], tools=[ADD]) == expected
    assert said(agent, input=[question, *output[1:], answer], tools=[ADD])[1] < expected[1]  # less the thoughts
    assert "twice" in error_of(agent.post(PATH, input=references * 2))["message"]


def test_a_response_is_fetched_continued_and_deleted(server, client):
    first = stream(server, input="One", metadata={"job": "7"}, **SHORT)[-1].response
    second = respond(server, input="Two", previous_response_id=first.id, **SHORT)
    assert strictly(Response, answered(server.http.get(f"{PATH}/{first.id}"))) == first
    assert (first.metadata, second.previous_response_id) == ({"job": "7"}, first.id)
    assert error_of(server.http.get(f"{PATH}/{first.id}?stream=true"))["param"] == "stream"

    client.responses.delete(first.id)
    texts = ["One", first.output_text, "Two", second.output_text, "Three"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    assert said(server, input="Three", previous_response_id=second.id) == greedy_chat(server, messages)

    unstored = respond(server, input="One", store=False, **SHORT)
    for gone in (first, unstored):
        for ask in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(gone.id)
        refused = server.post(PATH, input="a", previous_response_id=gone.id, stream=True)
        assert error_of(refused, 404)["code"] == "previous_response_not_found"
        assert error_of(server.post(PATH, input=[{"id": gone.output[0].id}]), 404)["code"] == "item_not_found"


def stored_bytes(http):
    (line,) = [line for line in http.get("/metrics").text.splitlines() if line.startswith("llama_cpp_response_store")]
    return float(line.split()[1])


def test_the_store_is_bounded_in_bytes():
    with TestClient(create_app(Settings(model=models.tiny(), response_store_bytes=50_000, **QUIET))) as http:

        def ask(size, **body):
            items = [{"role": "user", "content": "a", "padding": "x" * size}]
            return answered(http.post(PATH, json={"input": items, "max_output_tokens": 1, **body}))

        def kept(*responses):
            return [http.get(f"{PATH}/{response['id']}").status_code == 200 for response in responses]

        chain = [ask(20_000)]
        for _ in range(5):
            chain.append(ask(0, previous_response_id=chain[-1]["id"]))
        assert all(kept(*chain))  # they share the first turn
        assert 20_000 < stored_bytes(http) < 40_000

        too_large = ask(50_000)
        assert (too_large["store"], kept(too_large, chain[0])) == (False, [False, True])
        newest = ask(30_000)
        assert (newest["store"], kept(newest, chain[0], chain[-1])) == (True, [True, False, False])
        http.delete(f"{PATH}/{newest['id']}")
        assert stored_bytes(http) == 0


def test_the_store_is_bounded_in_age():
    with TestClient(create_app(Settings(model=models.tiny(), response_store_seconds=0.1, **QUIET))) as http:
        response = answered(http.post(PATH, json={"input": "a", "max_output_tokens": 1}))
        assert response["store"]
        until(lambda: http.get(f"{PATH}/{response['id']}").status_code == 404)
        assert stored_bytes(http) == 0


class Paint(BaseModel):
    colour: Literal["red", "green"]


def test_text_format_and_tool_choice(server):
    with client_of(server) as client:
        assert isinstance(client.responses.parse(input="a", text_format=Paint, temperature=0).output_parsed, Paint)
    assert said(server, input="a", text={"format": {"type": "json_object"}})[0].startswith("{")

    tools = [{"type": "function", "name": name, "parameters": Paint.model_json_schema()} for name in ("one", "two")]
    for name in ("one", "two"):
        named = {"type": "function", "name": name}
        for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
            body = {"input": "a", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False, **GREEDY}
            (made,) = (response := respond(server, **body)).output
            assert (made.name, made.status) == (name, "completed")
            Paint.model_validate_json(made.arguments)
            assert gist(stream(server, **body)[-1].response) == gist(response)


def test_allowed_tools_leave_the_prompt_and_its_cache(server):
    body = {"input": "a", "tools": [ADD, ADD | {"name": "other"}], "max_output_tokens": 1}
    length = respond(server, **body).usage.input_tokens
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "other"}]}
    usage = respond(server, tool_choice=choice, **body).usage
    assert usage.input_tokens == length <= usage.input_tokens_details.cached_tokens + 1


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [ADD, {"type": "web_search"}]}, "tools[1] has the type 'web_search'"),
        ({"tools": [CHAT_ADD]}, 'tools[0] needs a string "name"'),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"tool_choice": "required"}, "at least one entry in tools"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]}}, "allows 'f'"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp"}]}}, "type 'mcp'"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "any", "tools": []}}, "mode must be"),
        ({"input": []}, "input is empty"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call'"),
        ({"input": [{"role": "critic", "content": "a"}]}, "'critic'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0] has the type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, '"image_url"'),
        ({"input": [result("nobody", "a")]}, "'nobody'"),
        ({"input": "x" * 3000}, "maximum context length is 2048"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "previous_response_id"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"max_output_tokens": 0}, "max_output_tokens: "),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "cannot bring a chat_template"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_fault(server, body, words):
    for streams in (False, True):
        assert words in error_of(server.post(PATH, **{"input": "a", "stream": streams, **body}))["message"]
