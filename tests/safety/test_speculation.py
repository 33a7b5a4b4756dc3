"""Drafters that are set up wrongly, fail, or are stopped in the middle."""

import itertools
import threading

import pytest

from llama_cpp import ClosedError, InvalidArgumentError, LlamaError, LlamaGrammar, ModelLoadError
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding, SpecConfig
from tests.engine.test_speculative import DRAFTERS
from tests.safety.support import alive, in_child, on_thread, same
from tests.safety.test_faults import each_call_failing
from tests.safety.test_interrupts import interrupt_at, points_of
from tests.support import models
from tests.support.llamas import complete, load, say

SOME_DRAFTERS = pytest.mark.parametrize("name", ["mtp", "mtp in its own file", "eagle", "model", "ngram-map-k"])


def drafting(name, **options):
    path, config = DRAFTERS[name]()
    return load(path, speculative=config, verbosity=0, **options)


def refused(error, message, path, config, **options):
    with pytest.raises(error, match=message):
        load(path, speculative=config, verbosity=0, **options)
    same(alive(), {}, message)


@in_child
def test_bad_configs_are_refused():
    for message, config in [
        ("must be a SpecConfig", {"spec_type": "mtp"}),
        ("Unknown spec_type", SpecConfig("medusa")),
        ("spec_type must be between", SpecConfig(11)),
        ("not supported", SpecConfig("dflash", draft_model_path=models.tiny_eagle())),
        ("not supported", SpecConfig("ngram-cache", lookup_cache_static=models.tiny())),
        ("draft_n_max", SpecConfig("mtp", draft_n_max=0)),
        ("draft_n_max", SpecConfig("mtp", draft_n_max=2**31)),
        ("draft_n_min", SpecConfig("mtp", draft_n_min=4)),
        ("draft_p_min", SpecConfig("mtp", draft_p_min=float("nan"))),
        ("draft_p_min", SpecConfig("mtp", draft_p_min=2)),
        ("type_k", SpecConfig("mtp", draft_type_k="q1")),
        ("n_threads", SpecConfig("mtp", draft_n_threads="many")),
        ("ngram_size_n", SpecConfig("ngram-map-k", ngram_size_n=0)),
        ("ngram_size_m", SpecConfig("ngram-simple", ngram_size_m=2**16)),
        ("ngram_mod_n_match", SpecConfig("ngram-mod", ngram_mod_n_match=0)),
        ("needs a draft_model_path", SpecConfig("eagle3")),
        ("uses no model", SpecConfig("ngram-mod", draft_model_path=models.tiny())),
        ("cannot set", SpecConfig("mtp", draft_model_kwargs={"vocab_only": True})),
    ]:
        refused(InvalidArgumentError, message, models.tiny_mtp(), config)
    for message, options in [
        ("not both", {"draft_model": LlamaPromptLookupDecoding()}),
        ("embedding=True", {"embedding": True}),
        ("below n_batch", {"n_batch": 3}),
        ("n_rs_seq", {"n_rs_seq": -1}),
    ]:
        refused(InvalidArgumentError, message, models.tiny_mtp(), SpecConfig("mtp"), **options)


@in_child
def test_files_that_do_not_belong_together_are_refused(tmp_path):
    from tests.support.tiny_text import write_eagle

    deep, wide = f"{tmp_path}/deep.gguf", f"{tmp_path}/wide.gguf"
    write_eagle(deep, 1, target_layers=(0, 1, 40))
    write_eagle(wide, 1, target_width=256)
    for error, message, path, kind, draft in [
        (InvalidArgumentError, "no prediction heads", models.tiny(), "mtp", None),
        (InvalidArgumentError, "no prediction heads", models.tiny_mtp(), "mtp", models.tiny_eagle()),
        (ModelLoadError, "nextn", models.tiny_mtp("trunk"), "mtp", None),
        (ModelLoadError, "does not exist", models.tiny(), "eagle3", f"{tmp_path}/none.gguf"),
        (InvalidArgumentError, "no EAGLE-3 model", models.tiny(), "eagle3", models.tiny_moe()),
        (InvalidArgumentError, "a layer that the model does not have", models.tiny(), "eagle3", deep),
        (InvalidArgumentError, "another width", models.tiny(), "eagle3", wide),
        (ModelLoadError, "layer input", models.tiny_recurrent(), "eagle3", models.tiny_eagle()),
        (LlamaError, "Failed to load|vocabulary", models.smollm(), "eagle3", models.tiny_eagle()),
        (InvalidArgumentError, "another vocabulary", models.smollm(), "mtp", models.tiny_mtp("head")),
        (ModelLoadError, "Failed to", models.tiny(), "simple", models.tiny_eagle()),
        (ModelLoadError, "Failed to", models.tiny(), "simple", models.tiny_mtp("head")),
    ]:
        refused(error, message, path, SpecConfig(kind, draft_model_path=draft))


@SOME_DRAFTERS
@in_child
def test_each_native_call_of_a_load_and_of_a_request_fails(name):
    for outcome, call in each_call_failing(lambda: drafting(name)):
        assert "injected" in str(outcome), (call, outcome)
        same(alive(), {}, call)

    grammar, calls = LlamaGrammar.from_string('root ::= "FORCED" [ -~]+'), set()
    with drafting(name, jump_forward=True) as llm:
        usual, before = say(llm, "abc", 12, grammar=grammar), alive()
        for outcome, call in each_call_failing(lambda: say(llm, "abc", 12, grammar=grammar), llm.reset):
            assert outcome == usual or "injected" in str(outcome), (call, outcome)
            same((say(llm, "abc", 12, grammar=grammar), alive()), (usual, before), call)
            calls.add(call)
    assert "shim_sampler_look_ahead" in calls


@SOME_DRAFTERS
@in_child
def test_ctrl_c_anywhere_in_a_request_with_drafts(name):
    grammar = LlamaGrammar.from_string('root ::= ([ -~]{8} "FORCED TEXT")+')

    def action():
        text = say(llm, "abc", 40, grammar=grammar)
        llm.load_state(llm.save_state())
        return text

    with drafting(name, jump_forward=True) as llm:
        usual, before = action(), alive()
        for point in points_of(action, 80):
            _, place = interrupt_at(point, action)
            same((on_thread(action)(), alive()), (usual, before), place)


@SOME_DRAFTERS
@in_child
def test_abort_and_close_from_another_thread(name):
    def stopped_after(llm, n_tokens, stop):
        counter, reached = itertools.count(), threading.Event()

        def count(_ids, scores):
            if next(counter) == n_tokens:
                reached.set()
            return scores

        wait = on_thread(lambda: complete(llm, "abc", None, logits_processor=[count]))
        reached.wait()
        stop()
        return wait()

    for n_tokens in range(0, 40, 3):
        llm = drafting(name, n_ctx=8192, n_parallel=1 + n_tokens % 2)
        usual, before = say(llm, "abc", 60), alive()
        same(stopped_after(llm, n_tokens, llm.abort)["choices"][0]["finish_reason"], "abort")
        same((say(llm, "abc", 60), alive()), (usual, before))
        same((stopped_after(llm, n_tokens, llm.close), alive()), (ClosedError, {}))
