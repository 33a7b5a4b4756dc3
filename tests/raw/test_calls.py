"""Programs that use the raw API alone."""

import ctypes
import os
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from llama_cpp import llama_cpp as raw
from llama_cpp import mtmd_cpp
from tests.support import models
from tests.support.process import STOCK_KERNELS, run_python
from tests.support.reference import run_reference

DECODE_LOOP = """
    import ctypes, sys
    from llama_cpp.llama_cpp import *

    llama_backend_init()
    model = llama_model_load_from_file(sys.argv[1].encode(), llama_model_default_params())
    params = llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
    context, vocab = llama_init_from_model(model, params), llama_model_get_vocab(model)
    sampler = llama_sampler_chain_init(llama_sampler_chain_default_params())
    llama_sampler_chain_add(sampler, llama_sampler_init_greedy())
    prompt, tokens, piece = b"The capital of France is", (llama_token * 32)(), ctypes.create_string_buffer(64)
    count = llama_tokenize(vocab, prompt, len(prompt), tokens, len(tokens), True, False)
    for _ in range(4):
        assert llama_decode(context, llama_batch_get_one(tokens, count)) == 0
        tokens[0], count = llama_sampler_sample(sampler, context, -1), 1
        size = llama_token_to_piece(vocab, tokens[0], piece, len(piece), 0, False)
        print(piece.raw[:size].decode(), end="")
    llama_sampler_free(sampler)
    llama_free(context)
    llama_model_free(model)
"""


def test_a_decode_loop_says_what_it_does_on_the_reference():
    text = run_python(DECODE_LOOP, models.smollm(), env=STOCK_KERNELS).stdout
    assert text.startswith(" Paris")
    assert text == run_reference(DECODE_LOOP, models.smollm()).stdout


def load(stack, path, params=None):
    model = raw.llama_model_load_from_file(os.fsencode(path), params or raw.llama_model_default_params())
    stack.callback(raw.llama_model_free, model)
    return model


@pytest.fixture
def tiny():
    with ExitStack() as stack:
        model, params = load(stack, models.tiny()), raw.llama_context_default_params()
        params.n_threads = params.n_threads_batch = 1
        context = raw.llama_init_from_model(model, params)
        stack.callback(raw.llama_free, context)
        yield SimpleNamespace(model=model, context=context, vocab=raw.llama_model_get_vocab(model))


def logits_after(tiny, *tokens):
    assert raw.llama_decode(tiny.context, raw.llama_batch_get_one((raw.llama_token * 8)(*tokens), len(tokens))) == 0
    return raw.llama_get_logits_ith(tiny.context, -1)[: raw.llama_vocab_n_tokens(tiny.vocab)]


def test_a_failed_load_gives_none():
    assert raw.llama_model_load_from_file(b"no such file", raw.llama_model_default_params()) is None


def test_an_override_is_filled_through_its_value_field():
    overrides = (raw.llama_model_kv_override * 2)()
    overrides[0].key, overrides[0].tag = b"llama.context_length", raw.LLAMA_KV_OVERRIDE_TYPE_INT
    overrides[0].value.val_i64 = 777
    params = raw.llama_model_default_params()
    params.kv_overrides = overrides
    with ExitStack() as stack:
        assert raw.llama_model_n_ctx_train(load(stack, models.tiny(), params)) == 777


def test_a_former_name_warns_at_the_caller_and_works(tiny):
    with pytest.deprecated_call(match="llama_n_vocab is deprecated; use llama_vocab_n_tokens") as caught:
        assert raw.llama_n_vocab(tiny.vocab) == raw.llama_vocab_n_tokens(tiny.vocab)
    assert caught[0].filename == __file__


def test_state_goes_through_the_functions_without_a_size(tiny):
    logits_after(tiny, 70, 71)
    with pytest.deprecated_call():
        state = (ctypes.c_uint8 * raw.llama_get_state_size(tiny.context))()
    with pytest.deprecated_call():
        assert raw.llama_copy_state_data(tiny.context, state) == len(state)
    expected = logits_after(tiny, 72)
    with pytest.deprecated_call():
        assert raw.llama_set_state_data(tiny.context, state) == len(state)
    assert logits_after(tiny, 72) == expected


def test_one_adapter_is_set_the_old_way(tiny):
    plain = logits_after(tiny, 70)
    raw.llama_memory_clear(raw.llama_get_memory(tiny.context), True)
    adapter = raw.llama_adapter_lora_init(tiny.model, os.fsencode(models.tiny_lora()))
    with pytest.deprecated_call():
        assert raw.llama_set_adapter_lora(tiny.context, adapter, 1.0) == 0
    assert not np.allclose(logits_after(tiny, 70), plain)
    assert raw.llama_set_adapters_lora(tiny.context, (raw.llama_adapter_lora_p_ctypes * 1)(adapter), 0, None) == 0


def test_a_trigger_word_starts_a_lazy_grammar(tiny):
    def token(letter):
        tokens = (raw.llama_token * 4)()
        return tokens[raw.llama_tokenize(tiny.vocab, letter, 1, tokens, 4, False, False) - 1]

    def allows(letter):
        candidate = raw.llama_token_data(token(letter))
        raw.llama_sampler_apply(sampler, raw.llama_token_data_array(ctypes.pointer(candidate), 1, -1))
        return candidate.logit == 0

    words = (ctypes.c_char_p * 2)(b"[", b"(")
    with pytest.deprecated_call():
        sampler = raw.llama_sampler_init_grammar_lazy(tiny.vocab, b'root ::= "(y"', b"root", words, 2, None, 0)
    raw.llama_sampler_accept(sampler, token(b"a"))
    assert allows(b"x")
    raw.llama_sampler_accept(sampler, token(b"("))
    assert (allows(b"x"), allows(b"y")) == (False, True)
    raw.llama_sampler_free(sampler)


def test_the_bitmap_helpers_return_the_bitmap_itself(tmp_path):
    picture = b"P6 3 2 255\n" + bytes(18)
    (tmp_path / "black.ppm").write_bytes(picture)
    buffer = (ctypes.c_uint8 * len(picture)).from_buffer_copy(picture)
    with ExitStack() as stack:
        pair = models.tiny_vision()
        params = mtmd_cpp.mtmd_context_params_default()
        params.warmup = False
        projector = mtmd_cpp.mtmd_init_from_file(os.fsencode(pair.mmproj), load(stack, pair.model), params)
        stack.callback(mtmd_cpp.mtmd_free, projector)
        for bitmap in (
            mtmd_cpp.mtmd_helper_bitmap_init_from_buf(projector, buffer, len(buffer), False),
            mtmd_cpp.mtmd_helper_bitmap_init_from_file(projector, os.fsencode(tmp_path / "black.ppm"), False),
        ):
            assert (mtmd_cpp.mtmd_bitmap_get_nx(bitmap), mtmd_cpp.mtmd_bitmap_get_ny(bitmap)) == (3, 2)
            mtmd_cpp.mtmd_bitmap_free(bitmap)
        assert mtmd_cpp.mtmd_helper_bitmap_init_from_buf(projector, buffer, 2, False) is None


def test_llava_cpp_imports_and_points_to_mtmd():
    from llama_cpp import llava_cpp

    with pytest.raises(AttributeError, match="mtmd_cpp"):
        llava_cpp.clip_model_load(b"mmproj.gguf", 0)
