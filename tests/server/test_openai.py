"""The official client, and every answer checked against the types that it publishes."""

import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal
from urllib.parse import quote

import openai
import pytest
from fastapi.testclient import TestClient
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from llama_cpp import Llama
from llama_cpp.server.app import create_app
from llama_cpp.server.settings import Settings
from llama_cpp.server.types import CreateChatCompletionRequest, CreateCompletionRequest
from tests.server.conftest import ENDLESS, KEY, QUESTION
from tests.support import models
from tests.support.server import QUIET, events

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

GREEDY = {"temperature": 0, "max_tokens": 12}


class Paint(BaseModel):
    """Paint the fence."""

    colour: Literal["red", "green"]
    twice: bool


def checked(kind, response):
    assert response.status_code == 200, response.text
    return kind.model_validate_json(response.content, strict=True)


def checked_chunks(response):
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    return [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in events(response.text)]


def test_answers_are_those_of_the_library(server):
    with Llama(models.tiny(), n_ctx=2048, n_parallel=4, **QUIET) as llm:
        text = llm("Once", repeat_penalty=1.1, **GREEDY)
        said = llm.create_chat_completion(QUESTION, repeat_penalty=1.1, **GREEDY)
        tokens = llm.tokenize(b"Once")
    for path in ("/v1/completions", "/v1/engines/copilot-codex/completions"):
        for prompt in ("Once", ["Once"], tokens, [tokens]):
            completion = checked(Completion, server.post(path, prompt=prompt, **GREEDY))
            assert (completion.choices[0].text, completion.model) == (text["choices"][0]["text"], "tiny")
    chat = checked(ChatCompletion, server.post("/v1/chat/completions", model="gpt-4o", messages=QUESTION, **GREEDY))
    assert (chat.choices[0].message.content, chat.model) == (said["choices"][0]["message"]["content"], "gpt-4o")
    assert chat.usage.total_tokens == said["usage"]["total_tokens"]


def test_a_stream_joins_to_the_plain_answer(server, client):
    plain = client.chat.completions.create(model="tiny", messages=QUESTION, **GREEDY)
    chunks = checked_chunks(server.post("/v1/chat/completions", messages=QUESTION, stream=True, **GREEDY))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")

    whole = client.completions.create(model="tiny", prompt="a", **GREEDY)
    *pieces, last = client.completions.create(
        model="tiny", prompt="a", stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert "".join(piece.choices[0].text for piece in pieces) == whole.choices[0].text
    assert (last.choices, last.usage.completion_tokens) == ([], 12)


def test_n_and_max_completion_tokens(server):
    body = {"messages": QUESTION, "n": 3, "max_completion_tokens": 8, "max_tokens": 2, "seed": 1, "temperature": 2}
    plain = checked(ChatCompletion, server.post("/v1/chat/completions", **body))
    assert len({choice.message.content for choice in plain.choices}) == 3
    streamed = server.post("/v1/chat/completions", stream=True, stream_options={"include_usage": True}, **body)
    *chunks, last = checked_chunks(streamed)
    assert {chunk.choices[0].index for chunk in chunks} == {0, 1, 2}
    assert last.usage.completion_tokens == plain.usage.completion_tokens == 24


def test_logprobs_need_no_logits_all(server):
    text = checked(Completion, server.post("/v1/completions", prompt="a", logprobs=3, **GREEDY)).choices[0]
    assert "".join(text.logprobs.tokens) == text.text
    assert all(-20 < logprob < 0 for logprob in text.logprobs.token_logprobs)
    echoed = server.post("/v1/completions", prompt="xyz", logprobs=1, echo=True, max_tokens=1).json()["choices"][0]
    assert [logprob is None for logprob in echoed["logprobs"]["token_logprobs"]] == [True, False, False, False]
    for top in ({}, {"top_logprobs": 2}):
        response = server.post("/v1/chat/completions", messages=QUESTION, logprobs=True, **top, **GREEDY)
        assert len(checked(ChatCompletion, response).choices[0].logprobs.content) == 12


def test_the_bytes_of_logprobs_add_up_to_the_text(client):
    options = {"model": "any", "messages": QUESTION, "logprobs": True, "extra_body": {"grammar": 'root ::= "a🙂é"'}}
    plain = client.chat.completions.create(**options).choices[0].logprobs.content
    chunks = client.chat.completions.create(**options, stream=True)
    streamed = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    for entries in (plain, streamed):
        assert [entry.bytes for entry in entries] == [[byte] for byte in "a🙂é".encode()]


def test_each_prompt_of_a_list_has_its_choices(server):
    body = {"n": 2, "seed": 1, "temperature": 0.05, "top_k": 1, "max_tokens": 6, "min_tokens": 4}
    body["logit_bias"], body["logit_bias_type"] = {"<|im_end|>": 100}, "tokens"
    for prompts in (["Once", "a", "Once upon a time"], [[65, 66, 67, 68, 69, 70], [67]]):
        alone = [checked(Completion, server.post("/v1/completions", prompt=prompt, **body)) for prompt in prompts]
        expected = [choice.text for completion in alone for choice in completion.choices]
        whole = checked(Completion, server.post("/v1/completions", prompt=prompts, **body))
        assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = events(server.post("/v1/completions", prompt=prompts, **usage, **body).text)
        texts = [""] * len(expected)
        for chunk in chunks:
            texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["text"]
        assert texts == expected
        assert last["usage"]["total_tokens"] == whole.usage.total_tokens == sum(c.usage.total_tokens for c in alone)


def test_a_prompt_is_scored_alone(server):
    body = {"prompt": "xyz", "echo": True, "logprobs": 1}
    longer = server.post("/v1/completions", max_tokens=1, **body).json()["choices"][0]["logprobs"]["token_logprobs"]
    reply = server.post("/v1/completions", max_tokens=0, **body).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("xyz", "length", 0)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(longer[:3], abs=0.01)
    chunks = [c["choices"][0] for c in events(server.post("/v1/completions", max_tokens=0, stream=True, **body).text)]
    assert [(chunk["text"], chunk["finish_reason"]) for chunk in chunks] == [("xyz", None), ("", "length")]


def test_scores_of_token_ids_keep_their_positions(server):
    """Harnesses take `token_logprobs[len(context):-1]` for those of a continuation."""
    bos, eos = server.post("/extras/tokenize", input="<|im_end|>").json()["tokens"]
    ids = [bos, *b"xy", bos, *b"z"]
    body = {"prompt": [ids], "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {str(eos): 100}}
    first, *scores = server.post("/v1/completions", **body).json()["choices"][0]["logprobs"]["token_logprobs"]
    with Llama(models.tiny(), logits_all=True, **QUIET) as llm:
        llm.eval(ids)
        rows = llm.logits_to_logprobs(llm.scores[: len(ids)])
    assert first is None
    assert scores == pytest.approx([row[token] for row, token in zip(rows, [*ids[1:], eos], strict=True)], abs=0.05)


def test_a_request_that_offers_http_2_is_answered(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAAAAIAAAAB"}
    for content in (b'{"input": "abc"}', iter([b'{"input":', b' "abc"}'])):
        assert server.http.post("/extras/tokenize/count", content=content, headers=offer).json() == {"count": 4}
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}, headers=offer):
        server.wait_for(running=1)
    server.wait_for(running=0)


def test_one_model_is_looked_up(client):
    assert client.models.retrieve("tiny") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="No model is called"):
        client.models.retrieve("org/other")
    with TestClient(create_app(Settings(model=models.tiny(), **QUIET))) as http:
        assert http.get(f"/v1/models/{quote(models.tiny(), safe='')}").json()["id"] == models.tiny()
        assert http.get("/v1/models/").json() == http.get("/v1/models").json()


def test_json_schema(client):
    reply = client.chat.completions.parse(model="tiny", messages=QUESTION, response_format=Paint, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, Paint)


def test_a_tool_call_and_its_result(server, client):
    ask = {"messages": QUESTION, "tools": [openai.pydantic_function_tool(Paint)], "temperature": 0}
    ask |= {"tool_choice": "required", "parallel_tool_calls": False}
    choice = checked(ChatCompletion, server.post("/v1/chat/completions", **ask)).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Paint")
    assert checked_chunks(server.post("/v1/chat/completions", stream=True, **ask))[-1].choices[0].finish_reason
    with client.chat.completions.stream(model="tiny", **ask) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Paint.model_validate_json(call.function.arguments)

    def prompt_tokens(result):
        history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
        reply = client.chat.completions.create(model="tiny", messages=history, tools=ask["tools"], max_tokens=1)
        return reply.usage.prompt_tokens

    assert prompt_tokens("1234") == prompt_tokens("1") + 3


def test_langchain_streams_a_tool_call(server):
    from langchain_openai import ChatOpenAI

    with openai.DefaultHttpxClient(trust_env=False) as transport:
        chat = ChatOpenAI(
            base_url=f"{server.url}/v1", api_key=KEY, temperature=0, stream_usage=True, http_client=transport
        )
        first, *rest = chat.bind_tools([Paint], tool_choice="any", parallel_tool_calls=False).stream("Paint it.")
    message = sum(rest, first)
    (call,) = message.tool_calls
    assert (call["name"], Paint(**call["args"]).model_dump()) == ("Paint", call["args"])
    assert sum(bool(chunk.tool_call_chunks) for chunk in rest) > 1
    assert call["id"]
    assert message.usage_metadata["output_tokens"] > 0


def test_reasoning_content(server):
    ask = {"messages": QUESTION, "reasoning_start_in_prompt": True, "reasoning_budget": 4, **GREEDY, "max_tokens": 24}
    whole = checked(ChatCompletion, server.post("/v1/chat/completions", **ask)).choices[0].message.content
    thoughts, answer = map(str.strip, whole.split("</think>"))
    ask["reasoning_format"] = "auto"
    message = checked(ChatCompletion, server.post("/v1/chat/completions", **ask)).choices[0].message
    assert (message.reasoning_content, message.content.strip()) == (thoughts, answer)
    deltas = [c["choices"][0]["delta"] for c in events(server.post("/v1/chat/completions", stream=True, **ask).text)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == thoughts != ""


def test_logit_bias_and_min_tokens(server):
    def answer(**options):
        reply = server.post("/v1/completions", prompt="a", **GREEDY, **options).json()
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    assert answer(logit_bias={str(ord("Q")): 100}) == ("Q" * 12, 12)
    ending = {"logit_bias": {"<|im_end|>": 100, "<|endoftext|>": 90}, "logit_bias_type": "tokens"}
    assert answer(**ending) == ("", 0)
    assert answer(**ending, min_tokens=5)[1] == 5


def test_a_seed_does_not_decide_the_next_request(server):
    def answer(**seed):
        return server.post("/v1/completions", prompt="a", temperature=2, max_tokens=24, **seed).json()["choices"][0]

    first, after_first, second, after_second = answer(seed=7), answer(), answer(seed=7), answer()
    assert first == second
    assert after_first != after_second


def test_nulls_and_unknown_fields_are_accepted(server):
    nulls = dict.fromkeys(CreateChatCompletionRequest.model_fields)
    body = nulls | {"messages": QUESTION, "max_tokens": 2, "store": False, "service_tier": "auto"}
    assert checked(ChatCompletion, server.post("/v1/chat/completions", **body)).usage.completion_tokens == 2


def test_the_developer_role_is_the_system_role(client):
    def answer(role):
        messages = [{"role": role, "content": "Be brief."}, *QUESTION]
        return client.chat.completions.create(model="tiny", messages=messages, **GREEDY).choices[0].message.content

    assert answer("developer") == answer("system") != answer("user")


def test_a_stream_is_ascii(server):
    response = server.post("/v1/completions", model="a\u2028b", grammar='root ::= "\u2028é"', stream=True)
    assert response.content.isascii()
    assert "".join(chunk["choices"][0]["text"] for chunk in events(response.text)) == "\u2028é"


def test_clients_at_once_get_their_own_answers(client):
    def answer(number):
        grammar = {"grammar": f'root ::= "{f"{number} " * 10}"'}
        chunks = client.completions.create(model="tiny", prompt="a", max_tokens=99, stream=True, extra_body=grammar)
        return "".join(chunk.choices[0].text for chunk in chunks)

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(answer, range(24))) == [f"{number} " * 10 for number in range(24)]


def test_models_and_extras(server, client):
    assert [Model.model_validate(entry).id for entry in server.http.get("/v1/models").json()["data"]] == ["tiny"]
    tokens = server.post("/extras/tokenize", input="Zü<|im_end|>").json()["tokens"]
    assert tokens[1:-1] == list("Zü".encode())
    assert server.post("/extras/tokenize/count", input="Zü<|im_end|>").json() == {"count": 5}
    assert server.post("/extras/detokenize", tokens=tokens).json() == {"text": "Zü"}
    assert server.post("/extras/detokenize", tokens=tokens[:3]).json() == {"text": "Z\ufffd"}


def test_the_documented_examples_run(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    agents = ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens")
    for path in ("/v1/completions", "/v1/chat/completions", "/extras/tokenize", "/extras/detokenize", *agents):
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert "$ref" not in json.dumps(schema)
        assert server.post(path, **schema["examples"][0]).status_code == 200


@pytest.mark.parametrize(
    ("kind", "method"),
    [(CreateCompletionRequest, Llama.create_completion), (CreateChatCompletionRequest, Llama.create_chat_completion)],
)
def test_a_request_has_the_keywords_of_its_method(kind, method):
    """Programs with servers of their own pass the dump on, leaving out the fields that llama-cpp-python does."""
    dumped = kind().model_dump(exclude={"best_of", "logit_bias_type", "user", "min_tokens"}).keys()
    not_over_http = {
        "on_progress",
        "self",
        "logits_processor",
        "stopping_criteria",
        "tfs_z",
        "present_penalty",
        "active_loras",
    }
    assert dumped == inspect.signature(method).parameters.keys() - not_over_http
