"""What single families of models need: sliding windows, suppressed tokens, recurrent states, whole pictures."""

import random
import re

import numpy as np
import pytest
from PIL import Image

from llama_cpp import InvalidArgumentError, LlamaGrammar
from llama_cpp.llama_chat_format import MTMDChatHandler
from tests.engine.devices import rounding
from tests.support import models
from tests.support.llamas import batch_sizes, letters, load, say, text_of


@pytest.mark.parametrize(
    ("model", "options", "n_prompts", "shortest", "echo"),
    [
        (models.tiny_swa, {"n_parallel": 4}, 32, 100, False),
        # Its only attention is in the last layer, so a wrong token leaves no trace in later ones.
        # Each prompt is longer than a batch, so the first batch is full whichever thread comes first.
        (models.tiny_windowed_hybrid, {"n_parallel": 8, "n_batch": 128}, 12, 150, True),
    ],
)
def test_sliding_windows_in_a_batch_give_the_logprobs_of_each_prompt_alone(model, options, n_prompts, shortest, echo):
    def logprobs(llm):
        results = llm.create_completions(prompts, max_tokens=6, temperature=0, logprobs=0, echo=echo)
        return np.concatenate([result["choices"][0]["logprobs"]["token_logprobs"][echo:] for result in results])

    prompts = [letters(random.Random(seed).randint(shortest, 400), seed) for seed in range(n_prompts)]
    llm = load(model(), n_ctx=2048, n_ubatch=128, swa_full=False, **options)
    batches = batch_sizes(llm)
    np.testing.assert_allclose(logprobs(llm), logprobs(load(model())), atol=rounding(1e-2))
    # Whether cells get lost depends on how the threads meet. They cannot if each batch is one micro-batch.
    assert max(map(sum, batches)) == 128
    assert any(len(set(lengths)) > 1 for lengths in batches) == (model is models.tiny_swa)


@pytest.mark.parametrize("options", [{}, {"temperature": 2, "seed": 1}, {"ignore_eos": True, "repeat_penalty": 1.2}])
def test_tokens_that_the_file_suppresses_are_never_said(options):
    banned = "".join(sorted(set(filter(str.isalnum, say(load(), "abc", 40, **options)))))
    expected = say(load(), "abc", 40, logit_bias=dict.fromkeys(banned.encode(), -np.inf), **options)
    assert say(load(models.tiny_suppressing(banned)), "abc", 40, **options) == expected


def test_a_grammar_cannot_ask_for_a_suppressed_token():
    llm = load(models.tiny_suppressing("XY"))
    assert say(llm, "abc", grammar=LlamaGrammar.from_string("root ::= [X-Z]{8}")) == "Z" * 8
    with pytest.raises(ValueError, match="the model's file"):
        say(llm, "abc", grammar=LlamaGrammar.from_string('root ::= "X"'))


@pytest.mark.parametrize(
    ("model", "options"),
    [(models.tiny_hybrid, {}), (models.tiny_recurrent, {}), (models.tiny_swa, {"swa_full": False})],
)
def test_embedding_takes_no_more_state_than_generating(model, options, caplog):
    def sizes(**more):
        caplog.clear()
        load(model(), n_ctx=8192, n_parallel=2, verbosity=3, **options, **more)
        return re.findall(r"(?:RS|KV) buffer size = +(\S+)", caplog.text)

    assert sizes(embedding=True) == sizes() != []


def look(llm, width, height):
    """The prompt's length and the logprobs of the answer, for a picture of noise."""
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture}}]}]
    reply = llm.create_chat_completion(messages, max_tokens=4, temperature=0, logprobs=True, top_logprobs=1)
    return [reply["usage"]["prompt_tokens"], *(each["logprob"] for each in reply["choices"][0]["logprobs"]["content"])]


def seeing(pair, **options):
    return load(pair.model, mmproj_path=pair.mmproj, n_ctx=2048, **options)


@pytest.mark.parametrize(
    ("pair", "options"),
    [
        (models.tiny_non_causal, {"n_batch": 8}),
        (models.tiny_non_causal, {"n_ubatch": 8, "swa_full": False}),
        (models.tiny_variable_non_causal, {}),
    ],
)
def test_the_batch_grows_to_hold_a_non_causal_picture(pair, options):
    expected = look(seeing(pair(), n_batch=2048, n_ubatch=2048), 256, 192)
    assert look(seeing(pair(), **options), 256, 192) == pytest.approx(expected, abs=rounding(2e-3))


def test_the_batch_grows_for_a_handler_too():
    pair = models.tiny_variable_non_causal()
    assert load(pair.model, n_ctx=2048, chat_handler=MTMDChatHandler(pair.mmproj, image_max_tokens=600)).n_batch == 600
    assert seeing(models.tiny_mrope(), n_batch=8).n_batch == 8


def test_a_picture_that_is_scaled_for_a_small_context_leaves_room_for_the_text():
    pair = models.tiny_variable_non_causal()
    assert look(load(pair.model, mmproj_path=pair.mmproj, n_ctx=512), 400, 400)


def test_a_handler_that_comes_later_scales_pictures_to_the_batch_and_says_so(caplog):
    pair = models.tiny_variable_non_causal()
    expected = look(seeing(pair, image_max_tokens=512, verbosity=2), 256, 192)
    assert "scaled down" not in caplog.text
    llm = load(pair.model, n_ctx=2048, verbosity=2)
    llm.chat_handler = MTMDChatHandler(pair.mmproj)
    assert look(llm, 256, 192) == pytest.approx(expected, abs=rounding(2e-3))
    assert re.search(r"scaled down to 512 tokens.*n_ubatch=1120", caplog.text)


def test_a_non_causal_picture_that_cannot_fit_the_batch_is_refused():
    pair = models.tiny_non_causal()
    llm = load(pair.model, n_batch=8)
    llm.chat_handler = MTMDChatHandler(pair.mmproj)
    with pytest.raises(InvalidArgumentError, match="n_ubatch=16"):
        look(llm, 64, 64)
    assert text_of(llm("abc", temperature=0)) == say(load(pair.model), "abc")
