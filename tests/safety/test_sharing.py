import itertools
import os
import threading
import warnings

import pytest

from llama_cpp import ClosedError, EngineError
from tests.safety.support import (
    KINDS,
    PROMPT,
    about_pictures,
    answer,
    chat,
    complete,
    forked,
    in_child,
    load,
    on_thread,
    same,
    text_of,
)

PROMPTS = [PROMPT, PROMPT + " and the cat", "Something else, and longer than the window of sixteen tokens"]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")


def requests(llm):
    texts = [lambda prompt=prompt, **options: complete(llm, prompt, **options) for prompt in PROMPTS]
    return [*texts[:2], lambda **options: chat(llm, about_pictures(0), **options)] if llm.chat_handler else texts


@in_child
def test_threads_and_interleaved_streams_get_their_solo_results():
    for kind in KINDS:
        with load(kind) as llm:
            solo = [text_of(request(max_tokens=20)) for request in requests(llm)]
        same(len(set(solo)), 3)
        for n_parallel in (1, 2):
            with load(kind, n_parallel=n_parallel) as llm:
                waits = [on_thread(lambda r=r: [text_of(r(max_tokens=20)) for _ in range(2)]) for r in requests(llm)]
                same([wait() for wait in waits], [[text] * 2 for text in solo], (kind, n_parallel))

                streams = [map(text_of, request(max_tokens=20, stream=True)) for request in requests(llm)]
                in_turn = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
                same(["".join(pieces) for pieces in in_turn], solo, (kind, n_parallel))


@in_child
def test_a_callback_may_tokenize_and_use_other_models_but_not_run_its_own():
    for n_parallel in (1, 2):
        with load(n_parallel=n_parallel, embedding=True) as llm, load() as other:
            usual, state = answer(llm), llm.save_state()
            refused = [
                lambda: answer(llm),
                lambda: next(llm.generate([1])),
                lambda: llm.eval([1]),
                lambda: llm.embed("a"),
                lambda state=state: llm.load_state(state),
                llm.save_state,
                llm.reset,
                llm.sample,
            ]

            def processor(ids, scores, refused=refused, usual=usual):
                for call in refused:
                    with pytest.raises(EngineError, match="callback"):
                        call()
                assert llm.detokenize(ids).startswith(PROMPT.encode())
                same(answer(other), usual)
                return scores

            same(answer(llm, logits_processor=processor), usual)


@needs_fork
@in_child
def test_a_forked_child_goes_on_with_a_model_that_has_used_threads():
    warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork beside threads
    with load(n_threads=2, n_threads_batch=2) as llm:
        usual = answer(llm, max_tokens=2)
        llm.reset()
        same(forked(lambda: same(answer(llm, max_tokens=2), usual)), 0)
        same(answer(llm, max_tokens=2), usual)


@needs_fork
@in_child
def test_a_forked_child_refuses_a_model_that_another_thread_was_running():
    warnings.simplefilter("ignore", DeprecationWarning)

    def pause(ids, scores):
        picking.set()
        forked_off.wait()
        return scores

    def in_fork():
        with pytest.raises(ClosedError):
            answer(llm)
        llm.close()
        same(answer(load()), usual)

    picking, forked_off = threading.Event(), threading.Event()
    with load() as llm:
        usual = answer(llm)
        wait = on_thread(lambda: answer(llm, logits_processor=pause))
        picking.wait()
        status = forked(in_fork)
        forked_off.set()
        same((status, wait()), (0, usual))
