"""What existing programs do to a `Llama` from outside: raw evaluation, replaced methods, their own tokenizers."""

import ctypes
import itertools
import threading
from contextlib import ExitStack

import pytest
from PIL import Image

import llama_cpp
from llama_cpp import LLAMA_POOLING_TYPE_MEAN, LlamaRAMCache, mtmd_cpp
from llama_cpp.llama_embedding import LlamaEmbedding
from llama_cpp.llama_tokenizer import LlamaHFTokenizer
from tests.support import models
from tests.support.llamas import cached, complete, load, say, scripted, text_of

BEFORE, AFTER = b"Look: ", b" What is it?"


def evaluate_raw(llm, pair, text, n_past=0):
    """Put `text`, with a red picture at its marker, into the context through mtmd. Returns the next position."""
    with ExitStack() as stack:
        params = mtmd_cpp.mtmd_context_params_default()
        params.n_threads, params.warmup, params.print_timings = 1, False, False
        projector = mtmd_cpp.mtmd_init_from_file(pair.mmproj.encode(), llm.model, params)
        stack.callback(mtmd_cpp.mtmd_free, projector)
        pixels = Image.new("RGB", (64, 64), "red").tobytes()
        bitmap = mtmd_cpp.mtmd_bitmap_init(64, 64, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        stack.callback(mtmd_cpp.mtmd_bitmap_free, bitmap)
        chunks = mtmd_cpp.mtmd_input_chunks_init()
        stack.callback(mtmd_cpp.mtmd_input_chunks_free, chunks)
        text = text % mtmd_cpp.mtmd_default_marker()
        given = mtmd_cpp.mtmd_input_text(text=text, text_len=len(text), add_special=False, parse_special=True)
        assert not mtmd_cpp.mtmd_tokenize(projector, chunks, ctypes.byref(given), (ctypes.c_void_p * 1)(bitmap), 1)
        end = ctypes.c_int32()
        assert not mtmd_cpp.mtmd_helper_eval_chunks(projector, llm.ctx, chunks, n_past, 0, 64, True, ctypes.byref(end))
        return end.value


def with_picture(pair, filler=None):
    """As the reference's handlers do it: text through `eval`, the picture through mtmd."""
    llm = load(pair.model)
    llm.eval(llm.tokenize(BEFORE, add_bos=False))
    end = evaluate_raw(llm, pair, b"%s", llm.n_tokens)
    if filler is not None:
        llm.input_ids[llm.n_tokens : end] = filler
    llm.n_tokens = end
    llm.eval(llm.tokenize(AFTER, add_bos=False))
    return llm


def answer(llm):
    return say(llm, llm.input_ids[: llm.n_tokens].tolist())


@pytest.mark.parametrize("pair", [models.tiny_vision, models.tiny_mrope])
def test_a_handler_may_mark_its_picture_with_negative_ids(pair):
    marked = with_picture(pair(), filler=-1)
    marked.load_state(marked.save_state())
    assert answer(marked) == answer(with_picture(pair()))


@pytest.mark.parametrize("way", ["sample", "generate", "completion"])
def test_generation_goes_on_from_logits_that_the_program_computed(way):
    pair = models.tiny_vision()
    llm, oracle = load(pair.model), with_picture(pair)
    llm.n_tokens = evaluate_raw(llm, pair, BEFORE + b"%s" + AFTER)
    if way == "sample":
        llm.sample(temp=0)
    elif way == "generate":
        next(llm.generate([], temp=0, reset=False))
    else:
        llm._requires_eval = False
        complete(llm, llm.input_ids[: llm.n_tokens].tolist(), 1)
    assert llm.eval_logits[-1] == pytest.approx(oracle.eval_logits[-1], abs=1e-2)


def test_raising_n_tokens_again_takes_no_logits_of_a_later_token():
    llm, oracle = load(), load()
    llm.eval([70, 71, 72, 73])
    oracle.eval([70, 71, 72])
    llm.n_tokens = 1
    llm.n_tokens = 3
    assert llm.eval_logits[-1] == pytest.approx(oracle.eval_logits[-1], abs=1e-4)


def test_a_generate_that_stops_early_is_no_abort():
    llm = load()
    real = llm.generate

    def three_tokens(*args, **kwargs):
        tokens = real(*args, **kwargs)
        yield from itertools.islice(tokens, 3)
        tokens.close()

    llm.generate = three_tokens
    response = complete(llm, "abc")
    del llm.generate
    llm.close()
    assert response["choices"][0]["finish_reason"] == "stop"


def test_abort_reaches_a_generate_of_the_programs_own():
    llm = load()
    llm.generate = lambda *_args, **_kwargs: itertools.repeat(70)
    stream = complete(llm, "abc", 50, stream=True)
    next(stream)
    llm.abort()
    assert [chunk["choices"][0]["finish_reason"] for chunk in stream] == ["abort"]


def test_bias_reaches_a_generate_of_the_programs_own():
    def generate(tokens, logits_processor=None, **_):
        llm.eval(tokens)
        while True:
            yield (token := llm.sample(temp=0, logits_processor=logits_processor))
            llm.eval([token])

    with load() as llm:
        llm.generate = generate
        assert say(llm, "abc", 4, logit_bias={ord("Z"): 1000}) == "ZZZZ"


class ByteFallback:
    """Decodes as SentencePiece tokenizers in `transformers` do: one stray byte spoils its whole run of bytes."""

    def decode(self, ids, skip_special_tokens):
        try:
            return bytes(ids).decode()
        except UnicodeDecodeError:
            return "\N{REPLACEMENT CHARACTER}" * len(ids)


def test_a_long_run_of_byte_tokens_is_spelled_whole():
    text, llm = "龘靐齉爩鱻🦜é麤", load(tokenizer=LlamaHFTokenizer(ByteFallback()))
    assert say(llm, list("龘靐齉".encode()), len(text.encode()), logits_processor=scripted(text.encode())) == text


def test_a_cache_hit_does_not_seed_a_model_without_a_seed():
    cache, seeded = LlamaRAMCache(), load(seed=1)
    seeded.set_cache(cache)
    say(seeded, "abcdef", 1)
    texts = set()
    for _ in range(2):
        llm = load()
        llm.set_cache(LlamaRAMCache())
        llm.cache.cache_state.update(cache.cache_state)
        texts.add(say(llm, "abcdefg", 32, temperature=5))
    assert len(texts) == 2


def test_a_seeded_batch_repeats_however_its_threads_run():
    def texts(n_parallel):
        llm = load(seed=7, n_parallel=n_parallel)
        real = llm.create_completion
        held_back = threading.Event()

        def first_comes_last(prompt, **options):
            if prompt == "a" and n_parallel > 1:
                held_back.wait(30)
            try:
                return real(prompt, **options)
            finally:
                held_back.set()

        llm.create_completion = first_comes_last
        responses = llm.create_completions(["a", "b", "c"], temperature=5)
        del llm.create_completion
        with llm:
            return [*map(text_of, responses), say(llm, "d", temperature=5)]

    assert texts(3) == texts(1)


def test_one_bad_item_with_several_choices_does_not_abort_the_batch():
    bad, *good = load(n_parallel=2).create_completions(["x" * 999, "a", "b", "c"], n=2, return_exceptions=True)
    assert isinstance(bad, ValueError)
    assert {choice["finish_reason"] for response in good for choice in response["choices"]} == {"length"}


def decode_raw(llm, tokens):
    llm._ctx.kv_cache_clear()
    llm.n_tokens = 0
    llm._batch.set_batch(tokens, 0, False)
    llm._ctx.decode(llm._batch)
    llm.input_ids[: len(tokens)] = tokens
    llm.n_tokens = len(tokens)


def test_no_checkpoint_outlives_a_history_that_the_program_replaced():
    llm, tokens = load(models.tiny_hybrid()), list(range(90, 120))
    say(llm, list(range(65, 95)), 2)
    decode_raw(llm, tokens)
    assert say(llm, [*tokens[:28], 70]) == say(load(models.tiny_hybrid()), [*tokens[:28], 70])


def test_what_a_program_decodes_under_the_constructors_adapter_is_kept():
    llm, tokens = load(lora_path=models.tiny_lora()), list(range(90, 120))
    decode_raw(llm, tokens)
    assert cached(complete(llm, [*tokens, 70])) == len(tokens)


def test_the_forks_embedding_class_takes_one_list_of_ids():
    llm = LlamaEmbedding(models.tiny(), n_ctx=256, pooling_type=LLAMA_POOLING_TYPE_MEAN, verbose=False, n_threads=1)
    assert llm.embed([70, 71]) == llm.embed([[70, 71]])[0] == llm.create_embedding([70, 71], output_format="array")


def test_the_context_pointer_can_be_assigned_itself_or_taken_away():
    llm, other = load(), load()
    llm._ctx.ctx = llm._ctx.ctx
    with pytest.raises(ValueError, match="another context"):
        llm._ctx.ctx = other.ctx
    llama_cpp.llama_free(llm._ctx.ctx)
    llm._ctx.ctx = None
    llm.close()
    assert llama_cpp.live_handles()["context"] == 1


def test_a_failed_batch_inside_a_handler_does_not_abort_the_handler():
    def handler(llama, **_):
        with pytest.raises(ValueError, match="exceed context"):
            llama.create_completions(["A" * 999, "B"])
        return complete(llama, "C")

    assert (
        load(n_parallel=2, chat_handler=handler).create_chat_completion([])["choices"][0]["finish_reason"] == "length"
    )
