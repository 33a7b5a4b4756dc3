"""A stream that is given up, at whatever stage, leaves nothing behind."""

import gc
import sys
import tracemalloc
from contextlib import suppress

import pytest

from llama_cpp import live_handles
from llama_cpp._engine.prompt import Prompt
from llama_cpp._engine.request import Request
from llama_cpp._native.projector import Bitmap, MediaChunk
from tests.media.chatting import answer, chat, load
from tests.media.samples import data_uri, encoded, noise, part, user

STREAMS = 200


def never_started(stream):
    pass


def closed_unstarted(stream):
    stream.close()


def dropped_after_one_chunk(stream):
    next(stream)


def closed_midway(stream):
    next(stream), next(stream), next(stream)
    stream.close()


def consumer_raised(stream):
    with suppress(ZeroDivisionError):
        for chunk in stream:
            if "content" in chunk["choices"][0]["delta"]:
                raise ZeroDivisionError


STAGES = [never_started, closed_unstarted, dropped_after_one_chunk, closed_midway, consumer_raised]


def request_objects():
    return sum(isinstance(found, (Request, Prompt, Bitmap, MediaChunk)) for found in gc.get_objects())


def traced_bytes():
    # The interpreter's attribute cache keeps up to 4,096 names that C code made on the fly.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    return tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize("logit_bias", [None, {65: 2.0, 66: -2.0}], ids=["no bias", "bias"])
@pytest.mark.parametrize("pictures", [0, 2])
def test_two_hundred_abandoned_streams(pictures, logit_bias):
    messages = user(*(part(data_uri(encoded(noise(seed)))) for seed in range(pictures)), "Tell me.")

    def abandon(count):
        for index in range(count):
            STAGES[index % len(STAGES)](chat(llm, messages, stream=True, logit_bias=logit_bias))

    with load() as llm:
        expected, handles = answer(llm, messages), live_handles()
        gc.collect()  # empties the free lists, in which growth could hide
        tracemalloc.start()
        try:
            abandon(STREAMS // 4)  # fills what is made once and then reused
            before = traced_bytes()
            abandon(STREAMS)
            assert traced_bytes() - before <= 16 * STREAMS
        finally:
            tracemalloc.stop()
        assert (request_objects(), live_handles()) == (0, handles)
        assert answer(llm, messages) == expected
