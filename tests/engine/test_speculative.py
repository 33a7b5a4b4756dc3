"""The drafters of llama.cpp, chosen with `speculative=SpecConfig(...)`."""

import pickle

import pytest

from llama_cpp import LlamaGrammar, LlamaRAMCache, live_handles
from llama_cpp.llama_speculative import SpecConfig, SpeculativeType
from tests.engine.devices import on_a_gpu, rounding
from tests.media import chatting, samples
from tests.support import models
from tests.support.llamas import batch_sizes, complete, letters, load, say, text_of

SHORT = {"ngram_size_n": 2, "ngram_size_m": 6}
# For each, the model and what drafts for it.
HEADS = {
    "mtp": lambda: (models.tiny_mtp(), SpecConfig(SpeculativeType.DRAFT_MTP)),
    "mtp in its own file": lambda: (
        models.tiny_mtp("trunk"),
        SpecConfig("mtp", draft_model_path=models.tiny_mtp("head"), draft_backend_sampling=False),
    ),
    "eagle": lambda: (models.tiny_guessable(), SpecConfig("eagle3", draft_model_path=models.tiny_eagle())),
    "eagle on a hybrid": lambda: (models.tiny_mtp(), SpecConfig("eagle3", 2, draft_model_path=models.tiny_eagle())),
}
DRAFTERS = HEADS | {
    "model": lambda: (models.tiny(), SpecConfig("simple", 4, draft_model_path=models.tiny())),
    "hybrid model": lambda: (models.tiny_mtp(), SpecConfig("simple", draft_model_path=models.tiny_mtp("trunk"))),
    "ngram-simple": lambda: (models.tiny_guessable(), SpecConfig("ngram-simple", **SHORT)),
    "ngram-map-k": lambda: (models.tiny_mtp(), SpecConfig(SpeculativeType.NGRAM_MAP_K, **SHORT)),
    "ngram-map-k4v": lambda: (models.tiny_guessable(), SpecConfig(SpeculativeType.NGRAM_MAP_K4V, **SHORT)),
    "ngram-mod": lambda: (models.tiny_mtp(), SpecConfig("ngram-mod", ngram_mod_n_match=3, ngram_mod_n_min=1)),
    "ngram-cache": lambda: (models.tiny_guessable(), SpecConfig("ngram-cache")),
}
each_drafter, each_head = pytest.mark.parametrize("name", DRAFTERS), pytest.mark.parametrize("name", HEADS)


def pair(name, **options):
    """A model with the drafter, and the same without."""
    path, config = DRAFTERS[name]()
    return load(path, speculative=config, **options), load(path, **options)


def accepted(llm):
    return llm.last_speculative_stats["accepted_draft_tokens"]


@each_drafter
def test_drafts_save_steps_and_change_nothing(name):
    llm, plain = pair(name)
    batches = batch_sizes(llm)
    fast, slow = (complete(one, "abc", 300, logprobs=0) for one in (llm, plain))
    assert text_of(fast) == text_of(slow)
    scores = [response["choices"][0]["logprobs"]["token_logprobs"] for response in (fast, slow)]
    assert scores[0] == pytest.approx(scores[1], abs=rounding(2e-3))
    assert len(batches) == 300 - accepted(llm) <= 295


@each_head
def test_sampling_with_a_seed_is_unchanged_too(name):
    llm, plain = pair(name)
    assert say(llm, "abc", 200, temperature=0.5, seed=5) == say(plain, "abc", 200, temperature=0.5, seed=5)
    assert accepted(llm)


@each_drafter
def test_a_conversation_that_grows_shrinks_and_changes(name):
    llm, plain = pair(name, n_batch=32)
    start, total = letters(80, 1), 0
    for prompt in (start, start + say(plain, start, 150) + "Q", start[:50], letters(9, 2), start):
        assert say(llm, prompt, 150) == say(plain, prompt, 150)
        total += accepted(llm)
    assert total > 20


@each_drafter
@pytest.mark.parametrize("n_parallel", [2, 4])
def test_requests_side_by_side_that_outgrow_the_cells(name, n_parallel):
    llm, plain = pair(name, n_parallel=n_parallel, n_ctx=512)
    prompts = [letters(30, 0) + letters(seed, seed) for seed in range(5)]
    batches = batch_sizes(llm)
    results = llm.create_completions(prompts, max_tokens=200, temperature=0)
    assert list(map(text_of, results)) == [say(plain, prompt, 200) for prompt in prompts]
    assert any(len(batch) > 1 and 1 < max(batch) < 8 for batch in batches[4:])


def drafts_by_position(llm, prompt, count):
    spans = batch_sizes(llm, lambda span: (span.position, span.tokens.tolist()[1:], span.n_outputs))
    complete(llm, prompt, count)
    return {position: draft for ((position, draft, n_outputs),) in spans if draft and n_outputs > len(draft)}


@each_head
def test_heads_draft_the_same_however_they_got_there(name):
    """After accepted and rejected drafts, their memory and hidden state are those that a fresh prompt gives."""
    llm, _ = pair(name)
    drafts = drafts_by_position(llm, letters(20, 3), 80)
    tokens = llm._input_ids.tolist()
    assert len(drafts) > 12
    differing = []
    for position, draft in drafts.items():
        fresh = drafts_by_position(pair(name)[0], tokens[:position], 8)[position]
        if fresh[: len(draft)] != draft[: len(fresh)]:
            differing.append(position)
    # A GPU's rounding decides close drafts, so there this only bounds the share that differs.
    assert len(differing) <= (len(drafts) // 5 if on_a_gpu() else 0), differing


@each_drafter
def test_a_pickled_model_drafts_again(name):
    llm, plain = pair(name)
    copy = pickle.loads(pickle.dumps(llm))
    assert say(copy, "abc", 300) == say(plain, "abc", 300)
    assert accepted(copy)


@each_head
def test_states_move_between_models_with_and_without_heads(name):
    llm, plain = pair(name)
    prompt, expected = letters(40, 1), say(pair(name)[1], letters(40, 1), 150)
    for source, target in ((llm, plain), (plain, llm)):
        source.reset()
        said = say(source, prompt, 20)
        say(target, "other", 20)
        target.load_state(source.save_state())
        tokens = target._input_ids.tolist()
        response = complete(target, [*tokens, source.sample(temp=0)], 130)
        assert said + text_of(response) == expected
        assert response["usage"]["prompt_tokens_details"]["cached_tokens"] == len(tokens) == 60
    assert accepted(llm)


@each_head
def test_a_cache_and_streams_read_in_turn(name):
    llm, plain = pair(name)
    llm.set_cache(LlamaRAMCache())
    prompts = [letters(30, 1), letters(30, 2)]
    for _ in range(2):
        chunks = list(zip(*(complete(llm, prompt, 60, stream=True) for prompt in prompts), strict=True))
        assert ["".join(map(text_of, stream)) for stream in zip(*chunks, strict=True)] == [
            say(plain, prompt, 60) for prompt in prompts
        ]


@each_head
def test_heads_and_a_grammar_share_the_verifier(name):
    grammar = LlamaGrammar.from_string('root ::= ("FORCED_TEXT=" [ -~]{25}){8}')
    path, config = HEADS[name]()
    both, grammar_only = load(path, speculative=config, jump_forward=True), load(path, jump_forward=True)
    assert say(both, "abc", 300, grammar=grammar) == say(load(path), "abc", 300, grammar=grammar)
    say(grammar_only, "abc", 300, grammar=grammar)
    assert accepted(both) > accepted(grammar_only) > 50


@pytest.mark.parametrize(
    ("name", "projector"),
    [("mtp", models.tiny_mrope), ("eagle", models.tiny_vision), ("ngram-map-k", models.tiny_mrope)],
)
def test_drafts_after_pictures(name, projector):
    llm, plain = pair(name, mmproj_path=projector().mmproj, n_ctx=1024, chat_template=parts_template())
    messages = samples.user("Look:", samples.part(samples.encoded(samples.noise())), "and say")
    for _ in range(2):
        said = chatting.answer(llm, messages, max_tokens=200)
        assert said == chatting.answer(plain, messages, max_tokens=200)
        assert accepted(llm)
        messages = [*messages, {"role": "assistant", "content": said[:9]}, *messages]


def parts_template():
    return load(models.tiny_mtp()).metadata["tokenizer.chat_template"]


@pytest.mark.parametrize("name", ["mtp", "eagle", "model"])
def test_the_bounds_on_a_draft(name):
    path, config = DRAFTERS[name]()
    config.draft_n_max = 2
    llm = load(path, speculative=config)
    config.draft_p_min = 1.0
    doubtful = load(path, speculative=config)
    batches = batch_sizes(llm)
    assert say(llm, "abc", 60) == say(doubtful, "abc", 60)
    assert max(size for (size,) in batches[1:]) == 3
    assert doubtful.last_speculative_stats["drafted"] < llm.last_speculative_stats["drafted"] / 4


@each_head
def test_heads_draft_up_to_the_end_of_the_context(name):
    llm, plain = pair(name, n_ctx=256, n_batch=4)
    assert say(llm, "abc", None) == say(plain, "abc", None)
    assert accepted(llm)


def test_the_head_is_loaded_only_when_asked_for():
    assert not load(models.tiny_mtp()).model_params.load_mtp
    assert load(models.tiny_mtp(), load_mtp=True).model_params.load_mtp
    assert not load(models.tiny_mtp(), speculative=SpecConfig()).model_params.load_mtp
    assert load(models.tiny_mtp(), speculative=SpecConfig("mtp"), vocab_only=True).tokenize(b"a")


def test_built_in_heads_share_the_models_weights():
    with load(models.tiny_mtp(), speculative=SpecConfig("mtp")):
        assert [live_handles()[kind] for kind in ("model", "context", "drafter")] == [1, 2, 1]


@pytest.mark.parametrize("kind", SpeculativeType)
def test_each_type_is_found_by_its_name(kind):
    assert SpeculativeType.from_str(kind.to_str()) is SpeculativeType.from_str(kind.name) is kind
