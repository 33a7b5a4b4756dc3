"""The logprobs of a chat reply."""

import numpy as np
import pytest

from llama_cpp import Llama, llama_chat_format
from tests.support import models
from tests.support.llamas import load, scripted

HELLO = [{"role": "user", "content": "Hello"}]


def reply(llm, stream, **options):
    """The text, and the entries."""
    result = llm.create_chat_completion(HELLO, logprobs=True, temperature=0, stream=stream, **options)
    choices = [chunk["choices"][0] for chunk in (result if stream else [result])]
    text = "".join(choice["delta" if stream else "message"].get("content") or "" for choice in choices)
    return text, [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_need_no_top_logprobs(stream):
    llm = load()
    _, bare = reply(llm, stream, max_tokens=3)
    _, full = reply(llm, stream, max_tokens=3, top_logprobs=2)
    assert [entry["top_logprobs"] for entry in bare] == [[], [], []]
    assert [entry["logprob"] for entry in bare] == pytest.approx([entry["logprob"] for entry in full], abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("script", "stop", "parts"),
    [
        ("a🙂".encode(), None, [b"a", b"\xf0", b"\x9f", b"\x99", b"\x82"]),
        (b"a\xf0\x9f", None, [b"a", b"", b""]),
        (b"\xffa\xf0\xc3\xa9", None, [b"", b"a", b"", b"\xc3", b"\xa9"]),
        ("é!?b".encode(), "!?", [b"\xc3", b"\xa9"]),
        ("a🙂b".encode(), "🙂", [b"a"]),
        (b"ab", "a", []),
    ],
    ids=["a character in four tokens", "half a character", "stray bytes", "a stop", "a stop in four tokens", "no text"],
)
def test_the_bytes_add_up_to_the_text(script, stop, parts, stream):
    text, entries = reply(load(), stream, max_tokens=len(script), stop=stop, logits_processor=scripted(script))
    assert [bytes(entry["bytes"]) for entry in entries] == parts
    assert b"".join(parts) == text.encode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "expected"), [(None, "Voilà 🦙 日本 there"), ("ere", "Voilà 🦙 日本 th"), ("🦙", "Voilà ")]
)
def test_tokens_that_hold_the_end_of_the_text_and_more(stop, expected, stream):
    llm = load(models.smollm())
    tokens = llm.tokenize("Voilà 🦙 日本 there".encode())
    text, entries = reply(llm, stream, max_tokens=len(tokens), stop=stop, logits_processor=scripted(tokens))
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text == expected
    if not stop:
        assert [bytes(entry["bytes"]) for entry in entries] == [llm.detokenize([token]) for token in tokens]


def test_alternatives_that_are_parts_of_characters_stay_apart():
    llm = load()
    _, [entry] = reply(llm, False, max_tokens=1, top_logprobs=llm.n_vocab())
    row = Llama.logits_to_logprobs(llm.eval_logits[-1])
    top = {bytes(other["bytes"]): other["logprob"] for other in entry["top_logprobs"]}
    assert len(entry["top_logprobs"]) == llm.n_vocab()
    assert np.allclose([top[bytes([byte])] for byte in range(256)], row[:256])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("hook", ["create_completion", "handler"])
def test_the_bytes_add_up_behind_a_programs_own_hook(hook, stream):
    class Own(Llama):
        def create_completion(self, *args, **options):
            return super().create_completion(*args, **options)

    def handler(llama, stream, stop, logits_processor, **_):
        result = llama("Hello", logprobs=0, stream=stream, stop=stop, logits_processor=logits_processor)
        return llama_chat_format._convert_completion_to_chat(result, stream=stream)

    llm = load(chat_handler=handler) if hook == "handler" else Own(models.tiny(), verbose=False, n_threads=1)
    text, entries = reply(llm, stream, stop="!?", logits_processor=scripted("a🙂b!?".encode()))
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text == "a🙂b"
    assert len(entries) == 6
