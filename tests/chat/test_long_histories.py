"""A history that cannot fit is refused without being rendered, and one that fits never is."""

import random
from contextlib import suppress

import pytest

from llama_cpp import ChatTemplateError, ContextLengthError, Llama
from llama_cpp._call import Call
from llama_cpp._compat.chat import handler_of
from llama_cpp._core.chat import prepare_turn
from tests.chat.support import TOOLS, load, source
from tests.support import models

GEMMA, GPT_OSS = "google-gemma-4-31B-it", "openai-gpt-oss-120b"


def small_talk(turns, seed=0):
    """With thoughts, which many templates leave out of all but the last turns."""
    words = random.Random(seed)
    messages = [{"role": "system", "content": "Be brief."}]
    for _ in range(turns):
        question, thought, answer = (" ".join(words.choices(["red", "cat", "runs"], k=k)) for k in (3, 12, 2))
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": f"<think>{thought}</think>{answer}"})
    return [*messages, {"role": "user", "content": "And?"}]


def tool_turns(turns):
    messages = [{"role": "user", "content": "Add."}]
    for turn in range(turns):
        call = {"id": f"call{turn:05}", "type": "function", "function": {"name": "add", "arguments": '{"a":1,"b":2}'}}
        messages.append({"role": "assistant", "content": "", "reasoning_content": "Once more.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "3"})
    return messages


@pytest.mark.parametrize(
    ("template", "messages", "options"),
    [
        (GEMMA, small_talk(1000), {}),
        (GEMMA, [{"role": "user", "content": "Hello."}] * 2000, {}),
        *((name, tool_turns(1000), {"tools": TOOLS}) for name in (GPT_OSS, "Reka-Edge", "muse-spark")),
    ],
    ids=["gemma", "one role", "gpt-oss", "reka", "muse"],
)
def test_a_history_that_cannot_fit_is_refused_by_a_bound(template, messages, options):
    with load(template=template, n_ctx=8192) as llm:
        with pytest.raises(ContextLengthError, match="at least") as raised:
            llm.create_chat_completion(messages, **options)
        assert raised.value.n_ctx == 8192
        assert llm.create_chat_completion(messages[:3], max_tokens=1, **options)["usage"]["completion_tokens"] <= 1


def prompt_length(llm, messages, options, capacity):
    llm._backend.capacity = capacity
    conversation = handler_of(llm)._read_conversation(llm, messages, options)
    turn, prompt = prepare_turn(llm._backend, llm.tokenizer_, conversation, Call())
    turn.release()
    return len(prompt.ids)


@pytest.mark.parametrize(
    ("messages", "options"), [(small_talk(64), {}), (tool_turns(64), {"tools": TOOLS})], ids=["talk", "tools"]
)
def test_no_template_s_history_is_refused_while_it_just_fits(messages, options):
    rendered = 0
    for path in sorted((models.LLAMA_CPP_MODELS / "templates").glob("*.jinja")):
        llm = Llama(models.tiny(), vocab_only=True, verbose=False, chat_template=source(path.stem))
        with llm, suppress(ChatTemplateError):
            length = prompt_length(llm, messages, options, 10**7)
            assert prompt_length(llm, messages, options, length) == length
            rendered += 1
    assert rendered > 50


def test_what_a_later_message_hides_is_not_counted():
    def steps(count, thought):
        step = {"role": "assistant", "content": "ok", "reasoning_content": thought}
        return [step, {"role": "user", "content": "<tool_response>1</tool_response>"}] * count

    # Qwen 3 shows thoughts only after the last real question.
    question = {"role": "user", "content": "Go on."}
    messages = [question, *steps(70, "think " * 70), {"role": "assistant", "content": "done"}, question, *steps(9, "a")]
    with load(template="Qwen-Qwen3-0.6B", n_ctx=12288) as llm:
        assert llm.create_chat_completion(messages, max_tokens=1)["usage"]["prompt_tokens"] < 5000


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages[-20:] %}{{ m.content }}{% endfor %}",
        "{% for m in messages[-last:] %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{% if loop.revindex < 50 %}{{ m.content }}{% endif %}{% endfor %}",
        "{% macro end(all) %}{% for m in all[-20:] %}{{ m.content }}{% endfor %}{% endmacro %}{{ end(messages) }}",
    ],
)
def test_a_template_that_keeps_only_the_last_messages_takes_any_history(template):
    with load(chat_template=template, chat_template_kwargs={"last": 40}) as llm:
        assert llm.create_chat_completion(small_talk(1000), max_tokens=1)["usage"]["prompt_tokens"] < 4096
