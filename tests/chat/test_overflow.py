"""Seeing a chat's prompt, and dropping its oldest turns when it outgrows the context."""

import pickle
import random

import pytest
from PIL import Image

from llama_cpp import ContextLengthError, InvalidArgumentError, live_handles
from llama_cpp.llama_chat_format import MTMDChatHandler
from tests.chat.support import TOOLS, load, prompt_of
from tests.media import chatting
from tests.support import models

SYSTEM = {"role": "system", "content": "Be brief."}
DROP = {"overflow": "drop_oldest"}


def user(content):
    return {"role": "user", "content": content}


def talk(turns):
    messages = [SYSTEM]
    for turn in range(turns):
        messages += [user(f"Question {turn}?"), {"role": "assistant", "content": f"Answer {turn}."}]
    return [*messages, user("And now?")]


@pytest.fixture
def llm():
    with load(n_ctx=1024) as llm:
        yield llm


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS[:1]}, {"literal_special_tokens": True}])
def test_the_prompt_and_its_length_are_those_of_the_call(llm, options):
    messages = [user("Say <|im_end|>.")]
    llm.reset()
    text, length = llm.render_chat(messages, **options), llm.count_tokens(messages, **options)
    assert llm.n_tokens == 0
    assert prompt_of(llm, messages, **options).endswith(text)
    assert length == llm.create_chat_completion(messages, max_tokens=1, **options)["usage"]["prompt_tokens"]


def test_pictures_are_counted_and_freed():
    messages = [user([{"type": "image", "image": Image.new("RGB", (64, 64))}, {"type": "text", "text": "What?"}])]
    with chatting.load() as llm:
        handles = live_handles()
        assert llm.render_chat(messages).count("<__media__>") == 1
        length = llm.count_tokens(messages)
        assert live_handles() == handles
        assert length == chatting.chat(llm, messages, max_tokens=1)["usage"]["prompt_tokens"]


@pytest.mark.parametrize("messages", [talk(40), talk(400), [user("a" * 500_000)]], ids=["long", "bounded", "text"])
def test_the_default_raises_with_the_numbers(llm, messages):
    with pytest.raises(ContextLengthError) as raised:
        llm.create_chat_completion(messages)
    assert raised.value.n_tokens > raised.value.n_ctx == 1024
    if len(messages) > 1:
        assert llm.count_tokens(messages) >= raised.value.n_tokens


@pytest.mark.parametrize("max_tokens", [None, 8, 700, 1000, 5000])
def test_the_oldest_turns_go_and_leave_room_for_the_reply(llm, max_tokens):
    messages, options = talk(200), {"max_tokens": max_tokens, **DROP}
    first = next(llm.create_chat_completion(messages, stream=True, **options))
    kept = [SYSTEM, *messages[1 + first["dropped_messages"] :]]
    assert kept[1]["role"] == "user"
    assert len(kept) > 2
    assert llm.render_chat(messages, **options) == llm.render_chat(kept)
    assert llm.count_tokens(kept) <= 1024 - (max_tokens if max_tokens in (8, 700) else 256)


def test_a_chat_that_fits_is_left_alone(llm):
    assert llm.create_chat_completion(talk(3), max_tokens=1, **DROP)["dropped_messages"] == 0
    assert "dropped_messages" not in llm.create_chat_completion(talk(3), max_tokens=1)


def test_the_last_turn_is_never_dropped(llm):
    fits, too_long = (
        [*talk(20)[:-1], user("a b " * count), user("Well?")]
        for count in (next(n for n in range(500) if llm.count_tokens([user("a b " * n)]) > 850), 2000)
    )
    assert llm.create_chat_completion(fits, max_tokens=500, stop=list("abcde "), **DROP)["dropped_messages"] == 40
    with pytest.raises(ContextLengthError):
        llm.create_chat_completion(too_long[:-1], **DROP)


def test_a_chat_of_users_alone_is_cut_too(llm):
    messages = [user(f"Line {number}.") for number in range(200)]
    assert 100 < llm.create_chat_completion(messages, max_tokens=1, **DROP)["dropped_messages"] < 199


def test_no_call_is_parted_from_its_result(llm):
    draw, messages = random.Random(0), [SYSTEM]
    for turn in range(40):
        call = {"id": f"c{turn}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {turn}}}'}}
        messages += [user("Add." * draw.randint(1, 9)), {"role": "assistant", "content": None, "tool_calls": [call]}]
        messages += [user("Hurry.")] * draw.randint(0, 1)
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "3"}]
        dropped = llm.create_chat_completion(messages, max_tokens=1, **DROP)["dropped_messages"]
        assert messages[1 + dropped]["content"].startswith("Add.")
    assert dropped


def test_most_of_a_long_chat_is_cached():
    draw, messages, usages = random.Random(0), [SYSTEM], []
    with load(n_ctx=2048, **DROP) as llm:
        for _ in range(100):
            messages.append(user(" ".join(draw.choices(["red", "cat", "runs"], k=draw.randint(2, 12)))))
            response = llm.create_chat_completion(messages, max_tokens=1)
            messages.append({"role": "assistant", "content": "Fine. " * draw.randint(1, 10)})
            usages.append(response["usage"])
        assert response["dropped_messages"] > 100
        with pytest.raises(ContextLengthError):
            llm.create_chat_completion(messages, overflow="error")
        with pickle.loads(pickle.dumps(llm)) as twin:
            assert twin.count_tokens(messages) < 2048
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached / sum(usage["prompt_tokens"] for usage in usages) >= 0.85


def test_dropped_pictures_are_not_read_also_behind_a_subclass():
    class Wrapped(MTMDChatHandler):
        def __call__(self, **keywords):
            return super().__call__(**keywords)

    messages, pair = talk(300), models.tiny_vision()
    messages[1] = user([{"type": "image", "image": "deleted.png"}])
    messages[-1] = user([{"type": "image", "image": Image.new("RGB", (64, 64))}])
    with chatting.load(pair, chat_handler=Wrapped(pair.mmproj), **DROP) as llm:
        assert chatting.chat(llm, messages)["dropped_messages"] > 0


def test_an_unknown_policy_is_refused(llm):
    with pytest.raises(InvalidArgumentError, match="drop_oldest"):
        llm.create_chat_completion(talk(1), overflow="truncate")
    with pytest.raises(InvalidArgumentError, match="drop_oldest"):
        load(overflow=True)
