"""`hidden_states`: transformers' numbers, from an instance that goes on as if nothing had happened."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_cpp import (
    LLAMA_POOLING_TYPE_NONE,
    ArgumentTypeError,
    CancelledError,
    ClosedError,
    ContextLengthError,
    InvalidArgumentError,
    InvalidTokenError,
    Llama,
    live_handles,
)
from llama_cpp._native.context import Context
from tests.safety.support import alive, in_child, same
from tests.support import models, tiny_text
from tests.support.llamas import cached, complete, letters, load, say, text_of

TEXT = letters(100, 0)
FAMILIES = {
    "attention": models.tiny,
    "recurrent": models.tiny_recurrent,
    "hybrid": models.tiny_hybrid,
    "window": models.tiny_swa,
    "windowed hybrid": models.tiny_windowed_hybrid,
    "experts": models.tiny_moe,
    "heads": models.tiny_mtp,
    "M-RoPE": lambda: models.tiny_mrope().model,
}


def error(rows, expected):
    """The worst of the tokens' relative errors."""
    return np.max(np.linalg.norm(rows - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize(
    ("repo_id", "path", "tolerance"), [(models.SMOLLM, models.smollm, 0.1), (models.MINILM, models.minilm, 0.01)]
)
def test_every_layer_is_that_of_transformers(repo_id, path, tolerance):
    import torch
    from transformers import AutoModel, AutoTokenizer

    text = "A red fox in the snow.<|im_end|>"
    inputs = AutoTokenizer.from_pretrained(repo_id)(text, return_tensors="pt")
    with torch.no_grad():
        theirs = AutoModel.from_pretrained(repo_id, dtype=torch.float32)(**inputs, output_hidden_states=True)
    expected = [state[0].numpy() for state in theirs.hidden_states]
    with Llama(path(), n_threads=1, n_threads_batch=1, verbose=False) as llm:
        assert len(expected) == llm.n_layer() + 1
        for layer in (*range(len(expected)), -1, -2, -len(expected)):
            rows = llm.hidden_states(text, layer)
            errors = [error(rows, state) for state in expected]
            assert (rows.dtype, np.argmin(errors)) == (np.float32, layer % len(expected))
            assert min(errors) < tolerance, layer


@pytest.mark.parametrize("family", FAMILIES)
def test_a_text_of_several_batches_gives_the_rows_of_one(family):
    path = FAMILIES[family]()
    with (
        load(path, n_batch=24, swa_full=False, n_parallel=2) as llm,
        load(path, embedding=True, pooling_type=LLAMA_POOLING_TYPE_NONE) as whole,
    ):
        states = [llm.hidden_states(TEXT, layer) for layer in range(llm.n_layer() + 1)]
        for layer, rows in enumerate(states):
            assert error(rows, whole.hidden_states(TEXT, layer)) < 1e-3
            assert layer == 0 or error(rows, states[layer - 1]) > 0.01
        assert error(states[-1], whole.embed(TEXT, as_numpy=True)) < 1e-3


def test_special_decides_how_a_control_token_is_read():
    with load() as llm:
        for special in (True, False):
            tokens = llm.tokenize(b"A<|im_end|>", special=special)
            assert np.array_equal(llm.hidden_states("A<|im_end|>", special=special), llm.hidden_states(tokens))
            assert (len(tokens) == 3) == special


@pytest.mark.parametrize("adapter", [models.tiny_lora, lambda: models.tiny_activated_lora("XYZ")])
def test_the_default_adapters_act(adapter):
    text = TEXT + "XYZ" + TEXT
    with load() as plain, load(lora_path=adapter(), n_batch=64) as llm:
        changed = np.abs(llm.hidden_states(text) - plain.hidden_states(text)).max(axis=1) > 1e-3
    assert changed[101:].all()
    assert set(changed[:101]) == {adapter is models.tiny_lora}


@pytest.mark.parametrize("family", ["attention", "hybrid"])
def test_the_cached_prompt_and_an_open_stream_are_left_alone(family):
    with load(FAMILIES[family](), logits_all=True) as llm:
        expected = say(llm, TEXT)
        llm.reset()
        said = ""
        for chunk in complete(llm, TEXT, stream=True):
            said, state, handles = said + text_of(chunk), llm.save_state(), live_handles()
            llm.hidden_states(letters(400, 1), -2)
            assert (llm.save_state().llama_state, live_handles()) == (state.llama_state, handles)
        assert said == expected
        assert cached(complete(llm, TEXT + said)) >= len(TEXT)


def test_threads_generate_and_read_layers_at_once():
    with load(n_parallel=2, n_batch=16) as llm, ThreadPoolExecutor(4) as pool:
        jobs = [lambda: say(llm, TEXT, 40), lambda: llm.hidden_states(TEXT, 1).tobytes()]
        assert list(pool.map(lambda job: job(), jobs * 6)) == [job() for job in jobs] * 6


def test_bad_input_is_named_and_the_model_goes_on():
    with load() as llm:
        before, handles = llm.hidden_states(TEXT), live_handles()
        for kind, message, arguments in [
            (InvalidArgumentError, "between -3 and 2", (TEXT, tiny_text.LAYERS + 1)),
            (InvalidArgumentError, "between -3 and 2", (TEXT, -tiny_text.LAYERS - 2)),
            (ArgumentTypeError, "layer", (TEXT, "last")),
            (InvalidArgumentError, "empty", ([],)),
            (ArgumentTypeError, "bytes", (b"AB",)),
            (ArgumentTypeError, "integers", (["A", "B"],)),
            (InvalidTokenError, "-1", ([5, -1],)),
            (ContextLengthError, "513", (letters(512, 0),)),
            (ContextLengthError, "characters", ("A" * 10**7,)),
        ]:
            with pytest.raises(kind, match=message):
                llm.hidden_states(*arguments)
        assert live_handles() == handles
        assert np.array_equal(llm.hidden_states(TEXT), before)
        assert len(llm.hidden_states(letters(511, 0))) == 512
    with load(models.tiny_cross_encoder(), n_ubatch=8) as llm, pytest.raises(ContextLengthError, match="n_ubatch"):
        llm.hidden_states([5] * 9)


@in_child
def test_abort_and_close_end_it_and_free_its_context():
    decode = Context.decode
    for stop, kind, left in [(Llama.abort, CancelledError, {"model": 1, "context": 1}), (Llama.close, ClosedError, {})]:
        with load(n_batch=16) as llm:

            def decode_and_stop(context, spans, stop=stop, llm=llm):
                decode(context, spans)
                stopper = threading.Thread(target=stop, args=(llm,))
                stopper.start()
                stopper.join()

            Context.decode = decode_and_stop
            with pytest.raises(kind):
                llm.hidden_states(TEXT)
            same(alive(), left)


def test_params_that_are_edited_for_another_context_do_not_count():
    with load() as llm:
        before = llm.hidden_states(TEXT)
        llm.context_params.rope_freq_base, llm.context_params.attention_type = 100, 1
        assert np.array_equal(llm.hidden_states(TEXT), before)
