import math
import threading

import numpy as np
import pytest

from llama_cpp import (
    ContextLengthError,
    EngineError,
    InvalidArgumentError,
    InvalidTokenError,
    Llama,
    LlamaError,
    NoLogitsError,
)
from tests.media import samples
from tests.safety.support import (
    PROMPT,
    SANITIZED,
    SETTINGS,
    alive,
    answer,
    chat,
    complete,
    in_child,
    load,
    on_thread,
    picture,
    same,
)
from tests.support import models


def refuser(llm, probe=answer):
    """Checks that a call raises, leaks nothing, and leaves `llm` with its usual answer."""
    usual, before = probe(llm), alive()

    def refused(error, cause, call, *arguments, **options):
        with pytest.raises(error, match=cause):
            call(*arguments, **options)
        same((alive(), probe(llm)), (before, usual), (arguments, options))

    return refused


@in_child
def test_bad_token_ids_are_refused_at_every_entrance():
    def send(token):
        tokens = llm.generate([1])
        next(tokens)
        tokens.send([token])

    def draft(token):
        llm.draft_model = lambda ids: [token]
        try:
            answer(llm)
        finally:
            llm.draft_model = None

    entrances = [
        lambda token: llm.eval([1, token]),
        lambda token: llm.eval(np.array([1, token])),
        lambda token: llm.detokenize([1, token]),
        lambda token: llm.tokenizer().decode([token]),
        lambda token: next(llm.generate([1, token])),
        lambda token: next(llm.generate([token], reset=False)),
        lambda token: answer(llm, [1, token]),
        lambda token: answer(llm, [token, token], echo=True, logprobs=1),
        lambda token: list(complete(llm, [token], stream=True)),
        lambda token: llm.create_completions([[1], [token]]),
        lambda token: answer(llm, logit_bias={token: 1.0}),
        lambda token: chat(llm, samples.user("a"), logit_bias={str(token): 1.0}),
        lambda token: llm.embed([[1], [token]]),
        lambda token: llm.create_embedding([token]),
        send,
        draft,
    ]
    for n_parallel in (1, 2):
        with load(embedding=True, n_parallel=n_parallel) as llm:
            refused = refuser(llm)
            for entrance in entrances:
                for token in (-1, llm.n_vocab(), 2**32 + 100):
                    refused(InvalidTokenError, "outside the vocabulary", entrance, token)
                for token in (None, b"a"):
                    refused(InvalidArgumentError, "integers|token ids", entrance, token)


@in_child
def test_missing_and_broken_logits_are_refused():
    with load() as llm:
        with pytest.raises(NoLogitsError):
            llm.sample()
        refused = refuser(llm)
        refused(NoLogitsError, "eval", lambda: (llm.reset(), llm.sample()))
        for idx, cause in [(-1, "idx"), (10**6, "idx"), (0, "logits_all")]:
            refused(InvalidArgumentError, cause, llm.sample, idx=idx)
        for options in ({}, {"temperature": 1}, {"temperature": 1, "mirostat_mode": 2}, {"logprobs": 3}):
            for value, cause in [(math.nan, "NaN"), (-math.inf, "(?i)every token|no token")]:
                processor = lambda ids, scores, value=value: np.full_like(scores, value)  # noqa: E731
                refused(LlamaError, cause, answer, llm, logits_processor=processor, **options)
        for result in (None, "a", [1.0]):
            refused(InvalidArgumentError, "scores", answer, llm, logits_processor=lambda *_, result=result: result)
        refused(InvalidArgumentError, "NaN", answer, llm, logit_bias={1: math.nan})


@in_child
def test_both_ends_of_the_context():
    for kind in ("attention", "recurrent", "window"):
        with load(kind, n_ctx=256) as llm:
            refused = refuser(llm)
            same(answer(llm, ""), answer(llm, [llm.token_bos()]))
            same(answer(llm, []), answer(llm, ""))
            refused(InvalidArgumentError, "empty", lambda: next(llm.generate([])))
            refused(ContextLengthError, "256", answer, llm, [1] * 256)
            refused(ContextLengthError, "256", llm.eval, [1] * 256)
            refused(ContextLengthError, "256", lambda: list(llm.generate([1] * 250)))
            response = complete(llm, [1] * 250, max_tokens=10**12)
            same((response["usage"]["total_tokens"], response["choices"][0]["finish_reason"]), (256, "length"))


@in_child
def test_models_that_cannot_generate_say_so():
    def tokens(llm):
        return llm.tokenize(PROMPT.encode())

    for llm, cause in [
        (load(vocab_only=True), "vocab_only"),
        (load(attention_type=1), "cannot generate"),
        (Llama(models.minilm(), embedding=True, **SETTINGS), "cannot generate"),
    ]:
        refused = refuser(llm, tokens)
        refused(EngineError, cause, answer, llm)
        refused(EngineError, cause, chat, llm, samples.user("a"))
        refused(EngineError, cause, lambda llm=llm: next(llm.generate([1])))
        refused(EngineError, cause, llm.save_state)
        refused(LlamaError, None, llm.sample)
    with pytest.raises(EngineError, match="vocab_only"):
        load(vocab_only=True, embedding=True).embed("a")


@in_child
def test_embedding_past_the_micro_batch_or_the_trained_length():
    for size, limit, cause in [({"n_ubatch": 16}, 16, "n_ubatch"), ({"n_ctx": 1024, "n_ubatch": 1024}, 512, "trained")]:
        with Llama(models.minilm(), embedding=True, n_batch=1024, **SETTINGS, **size) as llm:
            refused = refuser(llm, lambda llm: llm.embed("a"))
            refused(ContextLengthError, cause, llm.embed, "word " * 600, truncate=False)
            refused(InvalidArgumentError, "empty", llm.embed, [[1], []])
            refused(LlamaError, None, llm.eval, [1] * 600)
            if limit < 100 or not SANITIZED:
                same(llm.embed("word " * 600, return_count=True)[1], limit)


@in_child
def test_long_runs_of_one_character_do_not_overflow_the_tokenizer():
    threading.stack_size(2**21 if SANITIZED else 2**19)
    texts = [(run * 20_000).encode() for run in ("!", "a", "7", "好", "-\n")]
    # These pre-tokenizers go through std::regex.
    for name in ("falcon", "deepseek-coder"):
        with Llama(models.vocab(name), vocab_only=True, **SETTINGS) as llm:
            for text in texts:
                assert on_thread(lambda text=text: llm.detokenize(llm.tokenize(text, add_bos=False)))() == text

    with load("vision", kv_overrides={"tokenizer.ggml.pre": "falcon"}) as llm:
        messages = samples.user("!" * 20_000, picture())
        same(on_thread(lambda: chat(llm, messages))(), ContextLengthError)
