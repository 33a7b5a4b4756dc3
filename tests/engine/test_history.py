"""After any edit of the history, the answer equals a fresh instance's."""

import random

import pytest

from tests.engine.devices import rounding
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, text_of

KINDS = {
    "attention": (models.tiny, {}),
    "recurrent": (models.tiny_recurrent, {}),
    "hybrid": (models.tiny_hybrid, {}),
    "window": (models.tiny_swa, {"swa_full": False, "n_batch": 32}),
    "full window": (models.tiny_swa, {}),
}


@pytest.fixture(params=KINDS)
def fresh(request):
    path, options = KINDS[request.param]
    return lambda **more: load(path(), n_ctx=1024, **options, **more)


@pytest.mark.parametrize("n_parallel", [1, 3])
def test_edits_of_the_history(fresh, n_parallel):
    llm, rng, history = fresh(n_parallel=n_parallel), random.Random(1), letters(500, 0)
    for step in range(14):
        answer = say(llm, history)
        assert answer == say(fresh(), history), step
        cut = rng.randrange(1, len(history))
        edits = [history, history + answer + "more", history[:cut], history[:cut] + "X" + history[cut + 1 :]]
        history = edits[step % 4] + (letters(300, step) if len(history) < 100 else "")


def test_the_next_turn_reuses_the_last_even_when_its_end_is_rewritten(fresh):
    llm, turn = fresh(), letters(400, 1)
    complete(llm, turn + "<t>", 300)
    response = complete(llm, turn + "an answer, and the next question")
    assert cached(response) >= 398
    assert text_of(response) == say(fresh(), turn + "an answer, and the next question")


def test_rewinding_by_n_tokens(fresh):
    llm, oracle = fresh(), fresh()
    tokens = llm.tokenize(letters(400, 2).encode())
    llm.eval(tokens)
    llm.n_tokens = 50
    llm.eval([70, 71])
    oracle.eval([*tokens[:50], 70, 71])
    assert llm.eval_logits[-1] == pytest.approx(oracle.eval_logits[-1], abs=rounding(1e-3))


def test_memory_cleared_behind_the_engines_back(fresh):
    llm, prompt = fresh(), letters(60, 3)
    first = say(llm, prompt)
    llm._ctx.memory_clear(True)
    response = complete(llm, prompt)
    assert (text_of(response), cached(response)) == (first, 0)


def test_streams_read_in_turn_resume_where_they_were(fresh):
    llm, prompts = fresh(), [letters(60, seed) for seed in (4, 5)]
    pairs = list(zip(*(complete(llm, prompt, 40, stream=True) for prompt in prompts), strict=True))
    for index, prompt in enumerate(prompts):
        assert "".join(text_of(pair[index]) for pair in pairs) == say(fresh(), prompt, 40)


def test_a_stream_too_large_to_swap_resumes_from_its_tokens(fresh, monkeypatch):
    monkeypatch.setattr("llama_cpp.limits.swap_bytes", 0)
    llm, prompt = fresh(), letters(60, 6)
    stream = complete(llm, prompt, stream=True)
    start = text_of(next(stream))
    llm.reset()
    assert start + "".join(map(text_of, stream)) == say(fresh(), prompt)
