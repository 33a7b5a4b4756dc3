"""Text that a grammar forces is drafted, and the model still chooses every token."""

import json

import numpy as np
import pytest

from llama_cpp import Llama, LlamaGrammar, StateError
from llama_cpp import llama_cpp as raw
from llama_cpp._engine.json_guesses import JsonGuesser
from llama_cpp._engine.jump_forward import GrammarDrafter
from llama_cpp._native.grammar import JSON_GBNF, Grammar
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from tests.chat import support as chat
from tests.engine.devices import rounding
from tests.native.variants import needs_our_kernels
from tests.sampling.tools import sampler, vocabulary
from tests.support import models
from tests.support.llamas import batch_sizes, complete, letters, load, say, text_of

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
FIELDS = {"name": TEXT, "age": WHOLE, "email": TEXT, "city": TEXT, "occupation": TEXT, "active": {"type": "boolean"}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
MARIA = {"name": "Maria Gonzalez", "age": 34, "email": "maria.g@example.org", "city": "San Diego"}
MARIA |= {"occupation": "software engineer", "active": True}
ABOUT_MARIA = "Maria Gonzalez, 34, is a software engineer in San Diego. Write to maria.g@example.org today.\n"
FORM = LlamaGrammar.from_string('root ::= ("FIRST=" [A-Z]{2} ";LAST_DIGIT=" [0-9] ";ÄÖ→🦙;"){4}')


def of_schema(schema):
    return LlamaGrammar.from_json_schema(json.dumps(schema))


@pytest.mark.parametrize("n_parallel", [1, 2])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "seed": 3}, {"stop": ["DIGIT=", "Z;"]}, {"echo": True}])
@pytest.mark.parametrize("model", [models.tiny, models.tiny_hybrid, models.tiny_recurrent, models.tiny_swa])
def test_forced_text_takes_few_steps_and_changes_nothing(model, options, n_parallel):
    llm = load(model(), jump_forward=True, n_parallel=n_parallel, swa_full=False)
    batches = batch_sizes(llm)
    jumped, plain = (complete(one, "abc", 200, grammar=FORM, logprobs=1, **options) for one in (llm, load(model())))
    assert (text_of(jumped), jumped["usage"]) == (text_of(plain), plain["usage"])
    scores = [response["choices"][0]["logprobs"]["token_logprobs"][1:] for response in (jumped, plain)]
    assert scores[0] == pytest.approx(scores[1], abs=rounding(2e-3))
    assert len(batches) < plain["usage"]["completion_tokens"] / 3


@needs_our_kernels
@pytest.mark.parametrize("n_sentences", [1, 2, 3])
def test_drafts_leave_a_real_models_logits_the_same_to_the_bit(n_sentences):
    """The prompts lie on both sides of the length from which attention is tiled."""
    answers, accepted = [], []
    for jumps in (True, False):
        with Llama(models.smollm(), verbose=False, jump_forward=jumps) as llm:
            answers += complete(llm, ABOUT_MARIA * n_sentences, 40, grammar=of_schema(PERSON), logprobs=3)["choices"]
            accepted.append(llm.last_speculative_stats["accepted_draft_tokens"])
    assert answers[0] == answers[1]
    assert accepted[0] > 10 > accepted[1]


def test_a_model_that_spells_forced_text_its_own_way_keeps_its_tokens():
    grammar = LlamaGrammar.from_string('root ::= "the thing is in there and on the wall"{4}')
    llm, plain = load(jump_forward=True), load()
    assert say(llm, "abc", 200, grammar=grammar) == say(plain, "abc", 200, grammar=grammar)
    assert llm._input_ids.tolist() == plain._input_ids.tolist()
    assert 0 < llm.last_speculative_stats["accepted_draft_tokens"] < llm.last_speculative_stats["drafted"]


@pytest.mark.parametrize(
    ("options", "jumps"),
    [
        ({"flash_attn": None}, True),
        ({"flash_attn": False}, False),
        ({"flash_attn": None, "jump_forward": False}, False),
    ],
)
def test_it_is_on_unless_exact_numbers_are_asked_for(options, jumps):
    llm = load(type_k=None, type_v=None, **options)
    say(llm, "abc", 30, grammar=FORM)
    assert bool(llm.last_speculative_stats["accepted_draft_tokens"]) == jumps


def test_the_first_draft_goes_with_the_prompt():
    llm = load(jump_forward=True)
    batches = batch_sizes(llm)
    assert say(llm, "abc", grammar=LlamaGrammar.from_string('root ::= "YES, SIR"')) == "YES, SIR"
    assert batches == [[4 + 8]]


@pytest.mark.parametrize("options", [{"n_batch": 8}, {"n_ctx": 256}, {"logits_all": True}])
def test_drafts_keep_within_the_batch_and_the_context(options):
    llm, plain, prompt = load(jump_forward=True, **options), load(**options), letters(200, 1)
    assert say(llm, prompt, None, grammar=FORM) == say(plain, prompt, None, grammar=FORM)
    assert llm.last_speculative_stats["accepted_draft_tokens"] > 20
    assert llm._scores == pytest.approx(plain._scores, abs=rounding(2e-3))


def steps_to_say(text, grammar, prompt="A person:\n", **options):
    """How many steps after the prompt's a model with a real vocabulary needs for `text`, and how many tokens it has."""
    llm = load(models.smollm(), jump_forward=True, **options)
    batches = batch_sizes(llm)
    response = complete(llm, prompt, 200, grammar=grammar, logits_processor=[chat.Script(llm, text)])
    assert text_of(response) == text
    return len(batches) - 1, response["usage"]["completion_tokens"]


@pytest.mark.parametrize(("separators", "most"), [((", ", ": "), 8), ((",", ":"), 11)])
def test_values_from_the_prompt_take_about_a_step_each(separators, most):
    steps, tokens = steps_to_say(json.dumps(MARIA, separators=separators), of_schema(PERSON), ABOUT_MARIA)
    assert steps <= most < tokens / 3


def test_the_models_order_of_keys_is_learned():
    people = [dict(reversed(MARIA.items()))] * 3
    first, third = (steps_to_say(json.dumps(people[:n]), of_schema({"items": PERSON}), ABOUT_MARIA)[0] for n in (1, 3))
    assert third <= 2 * first


@pytest.mark.parametrize("keys", [("name", "age", "city"), ("city", "name", "age")])
def test_a_record_is_guessed_to_begin_as_the_last_one_did(keys):
    record = json.dumps({key: MARIA[key] for key in keys}).encode()
    guesser = JsonGuesser(b"")
    guesser.observe(b"[" + record + b", " + record)
    guess = guesser.guess(b', {"', b"acn", [b'name"', b'age"', b'city"'])
    assert guess.text == keys[0].encode() + b'"'


def test_invented_values_take_only_their_own_tokens():
    steps, tokens = steps_to_say(json.dumps(MARIA), of_schema(PERSON))
    assert steps < tokens / 2


@pytest.mark.parametrize("indent", [None, 2, 4])
def test_the_models_indentation_is_learned(indent):
    text = json.dumps({"people": [{"name": name, "age": 30} for name in ("Ann", "Bob", "Eve", "Tom")]}, indent=indent)
    steps, tokens = steps_to_say(text, LlamaGrammar.from_string(JSON_GBNF))
    assert steps < tokens * 2 / 3


def test_the_rest_of_an_enum_is_one_step():
    grammar = of_schema({"enum": ["antidisestablishmentarianism in Wales", "floccinaucinihilipilification of all"]})
    steps, tokens = steps_to_say('"floccinaucinihilipilification of all"', grammar)
    assert steps <= 2 < tokens / 4


def test_another_drafter_takes_over_where_the_grammar_is_silent():
    code = "for index, line in enumerate(lines): print(index, line.strip(), sep=None, file=sys.stderr)"
    schema = {"type": "object", "properties": {"the_line_of_code": TEXT}, "required": ["the_line_of_code"]}
    text = json.dumps({"the_line_of_code": code})
    alone, tokens = steps_to_say(text, of_schema(schema), code + "\n")
    together, _ = steps_to_say(text, of_schema(schema), code + "\n", draft_model=LlamaPromptLookupDecoding())
    assert together < alone < tokens


def test_a_lazy_grammar_drafts_once_its_trigger_has_fired():
    llm = chat.load(models.smollm(), "Qwen-Qwen2.5-7B-Instruct")
    batches = batch_sizes(llm)
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
    response = chat.say(llm, "Let me look that up.\n" + call, tools=chat.TOOLS)
    assert chat.calls(response["choices"][0]) == [chat.ZURICH]
    assert batches[1:8] == [[1]] * 7
    assert llm.last_speculative_stats["accepted_draft_tokens"] >= 18


def test_tokens_that_the_grammar_names_are_drafted():
    llm = load(jump_forward=True)
    batches = batch_sizes(llm)
    complete(llm, "abc", grammar=LlamaGrammar.from_string('root ::= "A" <image> "B" <audio> "C"'))
    assert (llm.detokenize(llm._input_ids[4:].tolist(), special=True), len(batches)) == (b"A<image>B<audio>C", 1)


def test_a_grammar_too_costly_to_look_into_still_works(monkeypatch):
    grammar = LlamaGrammar.from_string(f'root ::= "{letters(200, 1)}"')
    monkeypatch.setattr("llama_cpp.limits.grammar_steps", 5000)
    llm = load(jump_forward=True)
    assert say(llm, "abc", 200, grammar=grammar) == letters(200, 1)
    assert not llm.last_speculative_stats["drafted"]


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gemma-4"])
def test_forced_text_is_tokenized_as_in_the_middle_of_a_text(name):
    forced = '{"full_name": "Zoë Müller", "year_of_birth":'
    grammar = Grammar(f"root ::= {json.dumps(forced, ensure_ascii=False)} [0-9]+")
    with vocabulary(models.vocab(name)) as model, sampler(model, grammar=grammar) as constrained:
        tokens = GrammarDrafter(model, constrained).draft(None, None, 31).tokens.tolist()
        assert model.detokenize(tokens).decode() == forced
        assert tokens == model.tokenize(f"Here:\n{forced}".encode(), False, False)[-len(tokens) :]


EACH_MEMORY = pytest.mark.parametrize(
    "model", [models.tiny, models.tiny_hybrid, models.tiny_recurrent, models.tiny_swa]
)


def ended_in_a_draft(model, streamed=False, **options):
    """A model whose last call ended before its draft did, and one that made the same call without drafts."""
    pair = [load(model(), jump_forward=jumps, swa_full=False, **options) for jumps in (True, False)]
    for llm in pair:
        if streamed:
            next(
                chunk for chunk in complete(llm, letters(26, 1), 99, grammar=FORM, stream=True) if text_of(chunk) == "D"
            )
        else:
            complete(llm, letters(26, 1), 99, grammar=FORM, stop=["DIG"])
    assert pair[0].last_speculative_stats["drafted"]
    return pair


def raw_logits(llm, tokens=()):
    if tokens:
        assert (
            raw.llama_decode(llm.ctx, raw.llama_batch_get_one((raw.llama_token * len(tokens))(*tokens), len(tokens)))
            == 0
        )
    return np.ctypeslib.as_array(raw.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),)).copy()


@EACH_MEMORY
@pytest.mark.parametrize("streamed", [False, True])
def test_the_raw_api_finds_no_draft_in_the_context(model, streamed):
    jumped, plain = ended_in_a_draft(model, streamed)
    if streamed:
        jumped.eval([])
    for tokens in ((), [70]):
        assert raw_logits(jumped, tokens) == pytest.approx(raw_logits(plain, tokens), abs=rounding(2e-3))


@EACH_MEMORY
def test_an_assigned_sampler_reads_the_last_real_tokens_logits(model):
    pair = ended_in_a_draft(model, streamed=True)
    for llm in pair:
        llm._sampler = llm._init_sampler(temp=0)
    assert pair[0].sample() == pair[1].sample()


@EACH_MEMORY
def test_cells_that_a_program_decodes_after_a_draft_are_kept(model):
    pair = ended_in_a_draft(model, streamed=True)
    for llm in pair:
        raw.llama_memory_clear(raw.llama_get_memory(llm.ctx), True)
        llm.n_tokens = 0
        raw_logits(llm, [80, 81, 82, 83, 84])
        llm.n_tokens = 5
        llm.save_state()
    assert raw_logits(pair[0], [70]) == pytest.approx(raw_logits(pair[1], [70]), abs=rounding(2e-3))


@EACH_MEMORY
@pytest.mark.parametrize("n_parallel", [1, 2])
def test_no_token_is_lost_with_a_draft(model, n_parallel):
    def load_refused_state(llm):
        state = load(model(), type_k="f16", type_v="f16", n_ctx=256).save_state()
        state.fingerprint, state.llama_state = None, bytes(state.llama_state)[:-1]
        state.llama_state_size -= 1
        with pytest.raises(StateError):
            llm.load_state(state)

    for act in (Llama.save_state, lambda llm: llm.eval([]), load_refused_state):
        llm, _ = ended_in_a_draft(model, streamed=n_parallel == 1, n_parallel=n_parallel)
        before = llm.n_tokens
        act(llm)
        assert llm.n_tokens == before
