"""Programs that give a `Llama` another context: a new `LlamaContext`, or a raw pointer."""

import numpy as np
import pytest

import llama_cpp
from llama_cpp import ClosedError, EngineError, InvalidArgumentError
from llama_cpp._internals import LlamaBatch, LlamaContext
from tests.media import chatting
from tests.media.samples import noise, part, user
from tests.safety.support import in_child
from tests.support import models
from tests.support.llamas import complete, letters, load, say


@pytest.fixture(autouse=True)
def _everything_is_freed():
    before = llama_cpp.live_handles()
    yield
    assert llama_cpp.live_handles() == before


def new_context(llm, **changes):
    params = llama_cpp.llama_context_params.from_buffer_copy(llm.context_params)
    for name, value in changes.items():
        setattr(params, name, value)
    return LlamaContext(model=llm._model, params=params, verbose=False)


def reopen(llm, **changes):
    llm._ctx.close()
    llm._ctx = new_context(llm, **changes)


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid, models.tiny_swa])
def test_a_chat_model_becomes_a_text_encoder_and_back(model):
    tokens, prompt = list(range(70, 90)), letters(40, 0)
    with load(model()) as llm, load(model(), embedding=True) as encoder:
        first = say(llm, prompt)
        reopen(llm, embeddings=True)
        llm.n_tokens = 0
        llm._ctx.kv_cache_clear()
        llm.eval(tokens)
        rows = [llama_cpp.llama_get_embeddings_ith(llm.ctx, index)[: llm.n_embd()] for index in range(len(tokens))]
        np.testing.assert_allclose(rows, encoder.embed([tokens])[0], atol=1e-4)
        reopen(llm, embeddings=False)
        assert say(llm, prompt) == first


def test_a_long_text_has_all_its_embeddings_or_a_warning(caplog):
    tokens = [70 + index % 50 for index in range(700)]
    with load(n_ctx=1024) as llm, load(n_ctx=1024, n_batch=1024, embedding=True) as encoder:
        reopen(llm, embeddings=True)
        llm.eval(tokens)
        rows = np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(llm.ctx), (700, llm.n_embd()))
        np.testing.assert_allclose(rows, encoder.embed([tokens])[0], atol=1e-4)
        assert "last batch" not in caplog.text
    with load(models.tiny_swa(), n_ctx=1024) as llm:
        reopen(llm, embeddings=True)
        llm.eval(tokens)
        assert "last batch" in caplog.text


def test_the_limits_are_those_of_the_new_context_and_adapters_follow():
    long, options = letters(600, 0), {"lora_path": models.tiny_lora()}
    with load(**options) as llm, load(n_ctx=1024, **options) as fresh:
        say(llm, long[:100])
        reopen(llm, n_ctx=1024, n_batch=64, n_ubatch=64)
        assert (llm.n_ctx(), len(llm.input_ids), llm.n_batch) == (1024, 1024, 64)
        assert say(llm, long) == say(fresh, long)
        reopen(llm, n_ctx=256)
        with pytest.raises(ValueError, match="exceed context window of 256"):
            say(llm, long)
        assert say(llm, long[:100]) == say(fresh, long[:100])


def test_pictures_and_all_logits_are_evaluated_again():
    with chatting.load(logits_all=True) as llm:
        first = chatting.answer(llm, messages := user(part(noise()), "look"))
        reopen(llm)
        assert chatting.answer(llm, messages) == first
        llm.reset()
        llm.eval([70, 71, 72])
        expected = llm.scores[:3].copy()
        llm.n_tokens = 2
        reopen(llm, n_ctx=256)
        llm.eval([72])
        np.testing.assert_allclose(llm.scores[:3], expected, atol=1e-2)


@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid])
def test_two_texts_take_turns_in_two_contexts_as_for_a_negative_prompt(model):
    texts, fields = [list(range(70, 80)), list(range(120, 100, -2))], ("n_tokens", "input_ids", "scores")
    with load(model(), logits_all=True) as llm, load(model(), logits_all=True) as fresh:
        second = llama_cpp.llama_init_from_model(llm.model, llm.context_params)
        saved = [[0, llm.input_ids, llm.scores, llm._ctx.ctx], [0, llm.input_ids.copy(), llm.scores.copy(), second]]
        for index in range(10):
            for kept, text in zip(saved, texts, strict=True):
                llm.n_tokens, llm.input_ids, llm.scores, llm._ctx.ctx = kept
                # What the context holds is used, and not evaluated again.
                assert llama_cpp.llama_memory_seq_pos_max(llm._ctx.memory, 0) == index - 1
                llm.eval([text[index]])
                kept[:] = *(getattr(llm, name) for name in fields), llm._ctx.ctx
        for (n_tokens, ids, scores, _), text in zip(saved, texts, strict=True):
            fresh.reset()
            fresh.eval(text)
            assert ids[:n_tokens].tolist() == text
            np.testing.assert_allclose(scores[:10], fresh.scores[:10], atol=1e-3)
        llama_cpp.llama_free(saved[0][-1])


def test_a_pointer_may_be_freed_before_it_is_replaced():
    with load(lora_path=models.tiny_lora()) as llm:
        first = say(llm, "ABC")
        for n_ctx in (1024, 256, 256, 512):
            llama_cpp.llama_free(llm._ctx.ctx)
            llm.context_params.n_ctx = n_ctx
            llm._ctx.ctx = llama_cpp.llama_init_from_model(llm.model, llm.context_params)
            assert (llm.n_ctx(), say(llm, "ABC")) == (n_ctx, first)
        llm._ctx.close()
        assert llm._ctx.ctx is None


def test_an_open_stream_ends_with_an_error_and_the_old_context_is_freed():
    with load() as llm:
        first, count = say(llm, "ABC"), llama_cpp.live_handles()["context"]
        next(stream := complete(llm, "ABC", stream=True))
        llm._ctx = new_context(llm)
        with pytest.raises(EngineError, match="another context"):
            list(stream)
        assert (say(llm, "ABC"), llama_cpp.live_handles()["context"]) == (first, count)


def test_a_switch_that_cannot_work_is_refused_and_changes_nothing():
    with load() as llm, load(n_parallel=2) as parallel:
        first, owned, closed = say(llm, "ABC"), new_context(llm), new_context(llm)
        closed.close()
        for target, name, value, error in [
            (llm, "_ctx", parallel._ctx, InvalidArgumentError),
            (llm, "_ctx", closed, ClosedError),
            (llm._ctx, "ctx", owned.ctx, InvalidArgumentError),
            (llm._ctx, "ctx", 7, TypeError),
            (llm._ctx, "ctx", owned, TypeError),
            (parallel, "_ctx", new_context(parallel), InvalidArgumentError),
        ]:
            with pytest.raises(error):
                setattr(target, name, value)
        with pytest.raises(EngineError, match="callback"):
            say(llm, "ABC", logits_processor=lambda *_: setattr(llm, "_ctx", owned))
        llm._ctx = None
        assert say(llm, "ABC") == say(parallel, "ABC") == first


@in_child
def test_a_context_that_was_set_aside_does_not_keep_an_unloaded_adapter():
    with load() as llm, load(lora_path=models.tiny_lora(1)) as fresh:
        first, second = llm._ctx.ctx, llama_cpp.llama_init_from_model(llm.model, llm.context_params)
        fresh.eval([70, 71, 72])
        for _ in range(3):  # the new adapter nearly always gets the old one's address
            llm.load_lora("style", models.tiny_lora(0), 1.0)
            llm.reset()
            llm.eval([70, 71, 72])
            llm._ctx.ctx = second
            llm.unload_lora("style")
            llm.load_lora("style", models.tiny_lora(1), 1.0)
            llm._ctx.ctx = first
            llm.reset()
            llm.eval([70, 71, 72])
            np.testing.assert_allclose(llm.eval_logits, fresh.eval_logits, atol=1e-3)
            llm.unload_lora("style")
        llama_cpp.llama_free(second)


@in_child
def test_a_context_that_was_left_can_be_used_after_its_adapter_is_unloaded():
    with load(lora_path=models.tiny_lora()) as llm, load() as plain:
        llm.eval([70, 71, 72])
        plain.eval([70, 71, 72])
        left, llm._ctx = llm._ctx, new_context(llm)
        llm.unload_lora("default")
        left.kv_cache_clear()
        batch = LlamaBatch(n_tokens=3, embd=0, n_seq_max=1)
        batch.set_batch([70, 71, 72], 0, False)
        left.decode(batch)
        np.testing.assert_allclose(left.get_logits_ith(-1)[: llm.n_vocab()], plain.eval_logits[-1], atol=1e-3)
        batch.close()


@in_child
def test_a_new_context_at_the_old_address_has_its_own_pooling_and_attention():
    with load(embedding=True) as llm:
        for pooling, attention in [(1, 0), (3, 0), (3, 1), (0, 1), (0, 0)]:
            with load(embedding=True, pooling_type=pooling, attention_type=attention) as fresh:
                expected = fresh.embed("ABC"), fresh.hidden_states("ABC")
            for _ in range(2):  # the second gets the address of the first
                llama_cpp.llama_free(llm._ctx.ctx)
                llm._ctx.ctx = llama_cpp.llama_init_from_model(llm.model, llm.context_params)
            llama_cpp.llama_free(llm._ctx.ctx)
            llm.context_params.pooling_type, llm.context_params.attention_type = pooling, attention
            llm._ctx.ctx = llama_cpp.llama_init_from_model(llm.model, llm.context_params)
            np.testing.assert_allclose(llm.embed("ABC"), expected[0], atol=1e-4)
            np.testing.assert_allclose(llm.hidden_states("ABC"), expected[1], atol=1e-4)


def test_hidden_states_have_the_attention_of_a_pointer_that_was_made_with_other_params():
    with load(embedding=True) as llm, load(embedding=True, attention_type=1) as fresh:
        old, llm._ctx.ctx = llm._ctx.ctx, llama_cpp.llama_init_from_model(llm.model, fresh.context_params)
        llama_cpp.llama_free(old)
        np.testing.assert_allclose(llm.hidden_states("ABC"), fresh.hidden_states("ABC"), atol=1e-4)


@pytest.mark.parametrize(("n_ctx", "n_ubatch"), [(0, 64), (4096, 0), (4096, 512)])
def test_a_context_for_embeddings_gets_a_longer_batch_but_no_longer_micro_batch(n_ctx, n_ubatch):
    with load() as llm:
        context = new_context(llm, embeddings=True, n_ctx=n_ctx, n_batch=64, n_ubatch=n_ubatch)
        assert (llama_cpp.llama_n_batch(context.ctx), llama_cpp.llama_n_ubatch(context.ctx)) == (2048, 64)
