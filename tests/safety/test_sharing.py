import itertools

import pytest

from llama_cpp import EngineError
from tests.safety.support import (
    KINDS,
    PROMPT,
    about_pictures,
    answer,
    chat,
    complete,
    in_child,
    load,
    on_thread,
    same,
    text_of,
)

PROMPTS = [PROMPT, PROMPT + " and the cat", "Something else, and longer than the window of sixteen tokens"]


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
