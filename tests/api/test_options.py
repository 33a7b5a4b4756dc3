"""Constructor options, and the names of JamePeng's fork."""

import pytest

import llama_cpp
from llama_cpp import Llama, ModelLoadError
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, -1), ({"flash_attn": False}, 0), ({"flash_attn": True}, 1), ({"flash_attn_type": 0}, 0)],
)
def test_flash_attention_is_automatic_unless_told(options, expected):
    assert Llama(models.tiny(), verbose=False, **options).context_params.flash_attn_type == expected


def test_unknown_keywords_are_accepted_and_logged(caplog):
    assert say(load(verbosity=2, n_parts=-1, f16_kv=True), "a") == say(load(), "a")
    assert "['f16_kv', 'n_parts']" in caplog.text


def test_a_calls_unknown_keyword_names_the_nearest():
    with pytest.raises(TypeError, match=r"'max_token'\. Did you mean 'max_tokens'"):
        load().create_completion("a", max_token=3)


def test_n_ctx_zero_is_the_trained_length():
    llm = load(n_ctx=0)
    assert llm.n_ctx() == llm.context_params.n_ctx == llm.n_ctx_train() == 8192


@pytest.mark.parametrize("layers", ["auto", "all", -1])
def test_offloading_words_load_a_working_model(layers):
    assert say(load(n_gpu_layers=layers), "abc") == say(load(), "abc")


@pytest.mark.parametrize(
    ("options", "blocks"), [({"n_cpu_moe": 1}, {"0"}), ({"cpu_moe": True}, {"0", "1"}), ({}, set())]
)
def test_experts_are_kept_on_the_cpu(caplog, options, blocks):
    llm = load(models.tiny_moe(), verbosity=5, **options)
    moved = [record.message.split()[1] for record in caplog.records if "buffer type overridden" in record.message]
    assert {name.split(".")[1] for name in moved} == blocks
    assert all("_exps" in name for name in moved)
    assert say(llm, "abc") == say(load(models.tiny_moe()), "abc")


def test_progress_is_reported_and_can_stop_the_load():
    seen = []
    load(progress_callback=seen.append)
    assert seen == sorted(seen)
    assert (len(seen) > 2, seen[-1]) == (True, 1.0)
    with pytest.raises(ModelLoadError, match="cancelled"):
        load(progress_callback=lambda fraction: fraction < 0.5)
    with pytest.raises(ZeroDivisionError):
        load(progress_callback=lambda fraction: 1 / 0)


def test_chat_template_and_its_variables():
    llm = load(chat_template="{{ a }}{{ b }}{{ messages[0].content }}", chat_template_kwargs={"a": "A", "b": "B"})
    llm.create_chat_completion([{"role": "user", "content": "hi"}], chat_template_kwargs={"b": "C"}, max_tokens=1)
    assert llm.detokenize(llm._input_ids) == b"AChi"


def test_a_handler_for_the_reference_gets_no_newer_keyword():
    received = {}
    load(chat_handler=lambda llama, **rest: received.update(rest)).create_chat_completion([], present_penalty=0.5)
    assert (received["presence_penalty"], received["stop"]) == (0.5, [])
    assert not {"present_penalty", "dry_base", "n", "chat_template_kwargs"} & set(received)


def test_the_forks_clean_up_between_runs():
    assert (load().is_hybrid, load()._hybrid_cache_mgr) == (False, None)
    llm, prompt = load(models.tiny_hybrid()), letters(50, 0)
    first = say(llm, prompt)
    assert (llm.is_hybrid, llm._is_hybrid, llm._is_recurrent) == (True, True, False)
    llm._hybrid_cache_mgr.clear()
    assert cached(complete(llm, prompt)) == 0
    llm.n_tokens = 0
    llm._ctx.memory_clear(True)
    assert say(llm, prompt) == first


def test_the_forks_load_mode():
    for mode in (llama_cpp.LLAMA_LOAD_MODE_NONE, llama_cpp.LLAMA_LOAD_MODE_MMAP):
        assert load(load_mode=mode).model_params.load_mode == mode


def test_the_forks_log_filters(caplog):
    def logged(filters):
        caplog.clear()
        load(verbosity=3, log_filters=filters)
        return [word for word in ("print_info", "llama_context") if word in caplog.text]

    assert (logged(["print_info"]), logged([])) == (["llama_context"], ["print_info", "llama_context"])


def test_the_forks_getters():
    llm = load(models.tiny_swa())
    assert (llm.n_swa(), llm.n_layer()) == (16, llama_cpp.llama_model_n_layer(llm.model))
    llm.set_verbosity("warn")
    assert llm.get_verbosity() == 2
