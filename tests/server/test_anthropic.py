"""/v1/messages, with every answer checked against the types of Anthropic's client."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent
from pydantic import BaseModel

from tests.server import adder
from tests.server.conftest import GREEDY, KEY, QUESTION, answered, greedy_chat, strictly
from tests.support.server import named_events

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
ADD = {"name": "add", "description": "The sum", "input_schema": adder.SCHEMA}
CHAT_ADD = {"type": "function", "function": {"name": "add", "description": "The sum", "parameters": adder.SCHEMA}}


def sdk(server, key=KEY):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=transport)


def ask(server, messages=QUESTION, **body):
    return strictly(Message, answered(server.post(PATH, messages=messages, **{"max_tokens": 16, **GREEDY, **body})))


def stream(server, messages=QUESTION, **body):
    response = server.post(PATH, messages=messages, stream=True, **{"max_tokens": 16, **GREEDY, **body})
    return [strictly(RawMessageStreamEvent, chunk) for chunk in named_events(response)]


def count(server, messages=QUESTION, **body):
    return strictly(MessageTokensCount, answered(server.post(COUNT, messages=messages, **body))).input_tokens


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def said(server, messages=QUESTION, **body):
    message = ask(server, messages, **body)
    assert count(server, messages, **body) == prompt_tokens(message.usage)
    return message.content[-1].text, prompt_tokens(message.usage)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return strictly(ErrorResponse, response.json()).error


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def test_blocks_make_the_prompt_that_a_chat_would(server):
    uses = [{"type": "tool_use", "id": name, "name": "add", "input": {"a": a}} for a, name in enumerate("xy")]
    document = {"type": "document", "title": "Sums", "source": {"type": "text", "data": "1 + 1"}}
    given = [
        user(document),
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "?"}, text("At once."), *uses]},
        user(
            text("Go on."),
            {"type": "tool_result", "tool_use_id": "y", "content": [text("too large")], "is_error": True},
            {"type": "tool_result", "tool_use_id": "x", "content": "two"},
        ),
    ]
    calls = [{"id": use["id"], "function": {"name": "add", "arguments": json.dumps(use["input"])}} for use in uses]
    messages = [
        {"role": "system", "content": "Be brief.\nUse tools."},
        {"role": "user", "content": "Sums\n1 + 1\nAdd them."},
        {"role": "assistant", "content": "At once.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "x", "content": "two"},
        {"role": "tool", "tool_call_id": "y", "content": "Error:\ntoo large"},
        {"role": "user", "content": "Go on."},
    ]
    system = [text("x-anthropic-billing-header: cc_version=2.1; cch=0f3e1;"), text("Be brief."), text("Use tools.")]
    assert said(server, given, system=system, tools=[ADD]) == greedy_chat(server, messages, tools=[CHAT_ADD])


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [*QUESTION, {"role": "assistant", "content": "Well,"}]
    assert said(server, messages) == greedy_chat(server, messages, assistant_prefill=True)
    assert said(server, [*QUESTION, {"role": "assistant", "content": ""}]) == greedy_chat(server, QUESTION)


def test_thoughts_words_and_a_call_come_in_the_documented_order(agent):
    plain, chunks = ask(agent, tools=[ADD]), stream(agent, tools=[ADD])
    thoughts, words, use = plain.content
    assert (thoughts.thinking, words.text) == (adder.THOUGHT, adder.REMARK)
    assert (use.name, use.input, plain.stop_reason) == ("add", adder.ARGUMENTS, "tool_use")

    def block(index, *deltas):
        return [(kind, index) for kind in ("content_block_start", *deltas, "content_block_stop")]

    start, *middle, ending, stop = chunks
    kinds = [(chunk.delta.type if chunk.type == "content_block_delta" else chunk.type, chunk.index) for chunk in middle]
    blocks = block(0, "thinking_delta", "signature_delta") + block(1, "text_delta") + block(2, "input_json_delta")
    assert [kind for kind, _ in groupby(kinds)] == blocks
    assert (start.type, ending.delta.stop_reason, stop.type) == ("message_start", "tool_use", "message_stop")
    assert prompt_tokens(start.message.usage) == prompt_tokens(ending.usage) == prompt_tokens(plain.usage)
    assert (start.message.usage.input_tokens, ending.usage.output_tokens) == (1, plain.usage.output_tokens)

    with sdk(agent) as client, client.messages.stream(model="m", max_tokens=99, messages=QUESTION, tools=[ADD]) as live:
        joined = live.get_final_message().content
    assert [b.model_dump(exclude={"id"}) for b in joined] == [b.model_dump(exclude={"id"}) for b in plain.content]

    def following(content):
        result = {"type": "tool_result", "tool_use_id": use.id, "content": adder.SUM}
        history = [*QUESTION, {"role": "assistant", "content": [b.model_dump() for b in content]}, user(result)]
        return said(agent, history, tools=[ADD])

    assert following(plain.content)[0] == adder.ANSWER
    assert following(plain.content)[1] > following(plain.content[1:])[1]  # the thoughts reach the template


def test_thinking_is_turned_off_or_given_a_budget(agent):
    def thoughts(**thinking):
        message = ask(agent, [user(text(adder.SUM))], thinking=thinking)
        assert (message.content[-1].text, message.stop_reason) == (adder.ANSWER, "end_turn")
        return [block.thinking for block in message.content[:-1]]

    assert thoughts(type="adaptive") == thoughts(type="enabled", budget_tokens=1024) == [adder.THOUGHT]
    assert thoughts(type="enabled", budget_tokens=1) == ["I should"]
    assert thoughts(type="disabled") == []


def test_each_way_to_end_has_its_reason(server, agent):
    def ending(server, *messages, **body):
        message, delta = ask(server, *messages, **body), stream(server, *messages, **body)[-2].delta
        assert (message.stop_reason, message.stop_sequence) == (delta.stop_reason, delta.stop_sequence)
        return message.stop_reason, message.stop_sequence, message.content

    reason, _, (whole,) = ending(server)
    stop = whole.text[8:12]
    assert reason == "max_tokens"
    reason, matched, (cut,) = ending(server, stop_sequences=["never said", stop])
    assert (reason, matched, cut.text) == ("stop_sequence", stop, whole.text.partition(stop)[0])
    assert ending(server, [user(text("x" * 2020))], max_tokens=99)[0] == "model_context_window_exceeded"
    assert ending(agent, [user(text(adder.SUM))], tools=[ADD], stop_sequences=["ready"])[:2] == (
        "stop_sequence",
        "ready",
    )
    reason, _, (*_, use) = ending(agent, tools=[ADD], max_tokens=8)
    assert (reason, use.name, use.input) == ("max_tokens", "add", {})


def test_max_tokens_0_only_reads_the_prompt(server):
    messages = [user(text("Warm " * 20))]
    warming = ask(server, messages, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)
    assert warming.usage.input_tokens > 50
    assert ask(server, messages).usage.input_tokens <= 1  # none, if it gets the sequence that has the logits


def test_counting_evaluates_nothing_and_goes_past_the_context(server):
    idle = [server.metric(name) for name in ("prompt_tokens_total", "live_handles")]
    assert count(server, [user(text("7" * 5000))]) == count(server, [user(text("7"))]) + 4999
    history = [user(text("7" * 9)), {"role": "assistant", "content": "7" * 9}]
    one, two = (count(server, history * times + QUESTION) for times in (1, 2))
    assert count(server, history * 90 + QUESTION) == one + 89 * (two - one) > 3000
    assert [server.metric(name) for name in ("prompt_tokens_total", "live_handles")] == idle
    assert ask(server, [user(text("7" * 1000))]).usage.input_tokens > 900


class Paint(BaseModel):
    colour: Literal["red", "green"]


def test_output_format_and_tool_choice(server):
    with sdk(server) as client:
        parsed = client.messages.parse(model="m", max_tokens=99, messages=QUESTION, output_format=Paint)
    assert isinstance(parsed.parsed_output, Paint)
    tools = [{"name": name, "input_schema": Paint.model_json_schema()} for name in ("one", "two")]
    for choice in ({"type": "tool", "name": "one"}, {"type": "tool", "name": "two"}, {"type": "any"}):
        choice |= {"disable_parallel_tool_use": True}
        # This model's template knows no thinking, so none is allowed.
        message = ask(server, tools=tools, tool_choice=choice, max_tokens=200, thinking={"type": "adaptive"})
        (use,) = message.content
        assert (message.stop_reason, use.name) == ("tool_use", choice.get("name", use.name))
        Paint.model_validate(use.input)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"tools": [ADD, {"type": "web_search_20250305", "name": "web"}]}, "tools[1] has the type 'web_search_2025"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "not found in tools"),
        ({"messages": []}, "messages is empty"),
        ({"messages": None}, "messages: Field required"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "'tool'"),
        ({"messages": [user({"type": "tool_result", "tool_use_id": "nobody"})]}, "'nobody'"),
        ({"messages": [user({"type": "tool_use"})]}, "which the user cannot send"),
        ({"messages": [user({"type": "document", "source": {"type": "base64"}})]}, "no PDF"),
        ({"messages": [user({"type": "image", "source": {"type": "base64", "data": ""}})]}, "mmproj_path"),
        ({"thinking": {"type": "enabled"}}, "thinking.budget_tokens"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
    ],
)
def test_a_bad_request_is_a_400_that_names_its_fault(server, body, words):
    for path, streams in ((PATH, False), (PATH, True), (COUNT, False)):
        error = refusal(server.post(path, **{"messages": QUESTION, "stream": streams, **body}))
        assert error.type == "invalid_request_error"
        assert words in error.message


def test_every_error_has_anthropics_shape(server):
    assert refusal(server.post(PATH, messages=[user(text("x" * 3000))])).message.startswith("prompt is too long")
    assert refusal(server.http.post(PATH, content=b"{")).details == {"error_code": "invalid_json"}
    assert "max_body_bytes" in refusal(server.post(COUNT, system="x" * 200_000), 413).message
    assert refusal(server.post(f"{PATH}/batches"), 404).type == "not_found_error"
    refusal(server.http.get(PATH), 405)
    with sdk(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as caught:
        client.messages.count_tokens(model="m", messages=QUESTION)
    assert caught.value.request_id


def test_the_key_may_come_as_x_api_key(server):
    def post(path, key):
        headers = {"authorization": "", "x-api-key": key}
        return server.http.post(path, headers=headers, json={"messages": QUESTION, "max_tokens": 1})

    for path in (PATH, COUNT):
        answered(post(path, KEY))
        for wrong in ("", KEY[:-1], f"Bearer {KEY}", b"\xff"):
            assert refusal(post(path, wrong), 401).type == "authentication_error"
