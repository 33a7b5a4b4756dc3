import itertools
import logging

import numpy as np
import pytest

from tests.engine.devices import rounding
from tests.support import models
from tests.support.llamas import batch_sizes, complete, letters, load, say, text_of


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid])
def test_running_out_of_cells_is_no_error(model, caplog):
    llm = load(model(), n_parallel=4, n_ctx=256)
    llm.create_completions([letters(20, seed) for seed in range(6)], max_tokens=200, temperature=0)
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_idle_cells_make_way_for_a_swapped_request():
    llm, prompt = load(n_parallel=2, n_ctx=256), letters(150, 0)
    stream = complete(llm, prompt, 60, stream=True)
    start = text_of(next(stream))
    llm.reset()
    say(llm, letters(200, 1))
    batches = batch_sizes(llm)
    assert start + "".join(map(text_of, stream)) == say(load(), prompt, 60)
    assert max(map(sum, batches)) == 1


def test_scores_describe_a_stream_that_resumed():
    llm, oracle = load(logits_all=True), load(logits_all=True)
    stream = complete(llm, "ABCDEFGH", 4, stream=True)
    next(stream)
    say(llm, "ZYXWVUTS")
    list(stream)
    complete(oracle, "ABCDEFGH", 4)
    np.testing.assert_allclose(llm._scores, oracle._scores, atol=rounding(1e-3))


@pytest.mark.parametrize(("n_parallel", "n_streams"), [(1, 2), (2, 3)])
def test_streams_read_in_turn_evaluate_each_token_once_with_logits_all(n_parallel, n_streams):
    llm, oracle = load(logits_all=True, n_parallel=n_parallel, n_ctx=1024), load(logits_all=True)
    prompts, batches = [letters(60, seed) for seed in range(n_streams)], batch_sizes(llm)
    streams = [map(text_of, complete(llm, prompt, 80, stream=True)) for prompt in prompts]
    texts = list(map("".join, zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)))
    assert sum(map(sum, batches)) <= n_streams * (61 + 80)
    assert texts == [say(oracle, prompt, 80) for prompt in prompts]
    oracle.reset()
    oracle.eval(llm._input_ids.tolist())
    assert llm.n_tokens > 60
    np.testing.assert_allclose(llm._scores, oracle._scores, atol=rounding(1e-3))


def test_streams_read_in_turn_give_way_to_each_other_when_the_cells_run_out():
    llm, prompts = load(n_parallel=3, n_ctx=256), [letters(70, seed) for seed in range(3)]
    streams = [map(text_of, complete(llm, prompt, 90, stream=True)) for prompt in prompts]
    texts = list(map("".join, zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)))
    assert texts == [say(load(), prompt, 90) for prompt in prompts]
