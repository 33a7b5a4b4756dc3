"""The `_internals` classes, used without a `Llama`."""

import json

import numpy as np
import pytest

from llama_cpp import _errors as errors
from llama_cpp import llama_cpp as raw
from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaModel, LlamaSampler
from llama_cpp._native.handle import live_handles
from llama_cpp._native.sampler import SamplingOptions
from llama_cpp.llama_grammar import LlamaGrammar
from tests.support import models
from tests.support.process import STOCK_KERNELS, run_python
from tests.support.reference import run_reference

CUSTOM_ENGINE = """
    import json, sys
    import numpy as np
    from llama_cpp._internals import LlamaBatch, LlamaContext, LlamaModel, LlamaSampler, LlamaTokenDataArray
    from llama_cpp._internals import normalize_embedding
    from llama_cpp.llama_grammar import LlamaGrammar

    model = LlamaModel(path_model=sys.argv[1], params=LlamaModel.default_params(), verbose=False)
    params = LlamaContext.default_params()
    params.n_threads, params.n_threads_batch, params.n_seq_max, params.kv_unified = 1, 1, 2, True
    context = LlamaContext(model=model, params=params, verbose=False)
    batch, n_vocab = LlamaBatch(n_tokens=32, embd=0, n_seq_max=2), model.n_vocab()
    getters = '''vocab_type n_vocab n_ctx_train n_embd rope_freq_scale_train desc size n_params token_bos token_eos
        token_cls token_sep token_nl token_prefix token_middle token_suffix token_eot add_bos_token add_eos_token
        metadata'''
    seen = {name: getattr(model, name)() for name in getters.split()}
    prompt = model.tokenize(b"Once upon", True, False)
    seen["tokens"] = [(model.token_get_text(t), model.token_get_score(t), model.token_get_attr(t)) for t in prompt]
    seen["text"] = model.detokenize(prompt).decode()

    def ban_even(candidates):
        for row in candidates.contents.data[: candidates.contents.size]:
            row.logit = row.logit if row.id % 2 else -np.inf

    grammar = LlamaGrammar.from_string("root ::= [a-f]+")
    members = {
        "greedy": (), "top_k": (5,), "top_p": (0.5,), "min_p": (0.3,), "typical": (0.4,), "temp": (0.3,),
        "temp_ext": (1.0, 0.5, 2.0), "xtc": (0.9, 0.01, 1, 3), "top_n_sigma": (1.0,), "infill": (model,),
        "mirostat": (n_vocab, 3, 2.0, 0.1, 100), "mirostat_v2": (3, 2.0, 0.1), "grammar": (model, grammar),
        "grammar_lazy_patterns": (model, grammar, ["(a)"], []), "penalties": (n_vocab, 8, 2.0, 0.5, 0.5),
        "dry": (model, 2.0, 1.75, 1, 64, [":"]), "logit_bias": (n_vocab, {70: 4.0}), "custom": (ban_even,),
    }
    for name, arguments in members.items():
        sampler = LlamaSampler()
        getattr(sampler, "add_" + name)(*arguments)
        if name not in ("greedy", "mirostat", "mirostat_v2"):
            sampler.add_dist(7)
        context.kv_cache_clear()
        tokens = list(prompt)
        batch.set_batch(tokens, 0, False)
        for _ in range(3 if name == "grammar_lazy_patterns" else 10):
            context.decode(batch)
            tokens.append(sampler.sample(context))
            batch.set_batch(tokens[-1:], len(tokens) - 1, False)
        seen[name] = [sampler.get_seed(), tokens]
        sampler.close()

    context.kv_cache_clear()
    batch.reset()
    batch.add_sequence(prompt, 0, True)
    batch.add_sequence(prompt[:3], 1, False)
    context.decode(batch)
    seen["rows"] = [context.get_logits()[:4], context.get_logits_ith(batch.n_tokens() - 1)[:4]]
    seen["removed"] = context.kv_cache_seq_rm(-1, 1, 3)
    context.kv_cache_seq_shift(0, 3, -1, -2)
    context.kv_cache_seq_keep(0)
    context.kv_cache_seq_cp(0, 1, 0, 2)
    batch.set_batch([70], len(prompt) - 2, False)
    context.decode(batch)
    candidates = LlamaTokenDataArray(n_vocab=n_vocab)
    candidates.copy_logits(np.array(context.get_logits()[:n_vocab], np.single))
    seen["shifted"] = [(row.id, row.logit, row.p) for row in candidates.candidates.data[:4]]
    seen["context"] = [context.n_ctx(), context.pooling_type(), context.get_state_size()]
    seen["normalized"] = [normalize_embedding([3.0, 4.0]), normalize_embedding([0.0])]
    model.close()
    seen["closed"] = [model.model, context.ctx]
    print(json.dumps(seen))
"""


def test_a_custom_engine_computes_what_it_does_on_the_reference():
    runs = (run(CUSTOM_ENGINE, models.tiny(), env=STOCK_KERNELS) for run in (run_python, run_reference))
    ours, theirs = (json.loads(run.stdout) for run in runs)
    assert ours == theirs
    assert len({str(ours[name][1]) for name in ("greedy", "top_k", "grammar", "custom", "logit_bias")}) == 5


def make_context(path=None, **settings):
    model = LlamaModel(path_model=path or models.tiny(), params=LlamaModel.default_params(), verbose=False)
    params = LlamaContext.default_params()
    for name, value in {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, **settings}.items():
        setattr(params, name, value)
    return LlamaContext(model=model, params=params, verbose=False)


def decode(context, tokens):
    batch = LlamaBatch(n_tokens=len(tokens), embd=0, n_seq_max=1)
    batch.set_batch(tokens, 0, False)
    context.decode(batch)
    return context


def greedy_under(context, gbnf):
    sampler = LlamaSampler()
    sampler.add_grammar(context.model, LlamaGrammar.from_string(gbnf))
    sampler.add_greedy()
    return sampler


def test_dropping_the_last_reference_frees_everything():
    context = make_context()
    sampler = greedy_under(context, 'root ::= "a"')
    twin = sampler.clone()
    assert {kind: n for kind, n in live_handles().items() if n} == {"model": 1, "context": 1, "sampler": 2}
    del context, sampler, twin
    assert not any(live_handles().values())


def test_closing_the_model_closes_what_depends_on_it():
    context, order = decode(make_context(), [70]), []
    model, sampler = context.model, greedy_under(context, 'root ::= "a"')
    model._exit_stack.callback(lambda: order.append(model.n_embd() > 0))
    model.close()
    model.close()
    assert (order, model.model, model.vocab, context.ctx, context.memory) == ([True], None, None, None, None)
    for use in (model.n_vocab, model.desc, model.metadata, context.n_ctx, context.kv_cache_clear, sampler.reset):
        with pytest.raises(errors.ClosedError):
            use()
    with pytest.raises(errors.ClosedError):
        sampler.sample(context)


def test_a_closed_batch_or_sampler_raises():
    batch, sampler = LlamaBatch(n_tokens=1, embd=0, n_seq_max=1), LlamaSampler()
    batch.close()
    sampler.close()
    assert (batch.batch, sampler.sampler) == (None, None)
    for use in (batch.reset, sampler.add_greedy, sampler.clone):
        with pytest.raises(errors.ClosedError):
            use()


def test_what_would_end_the_process_raises_instead():
    run_python("""
        import pytest
        from tests.raw.test_internals import *

        context = make_context(n_batch=32, n_ubatch=32, n_seq_max=2)
        model, batch = context.model, LlamaBatch(n_tokens=2, embd=0, n_seq_max=1)
        only_a = greedy_under(context, 'root ::= "a"')
        misuses = [
            (errors.NoLogitsError, lambda: only_a.sample(context)),
            (errors.InvalidTokenError, lambda: model.token_get_score(model.n_vocab())),
            (errors.InvalidTokenError, lambda: model.token_get_attr(-1)),
            (errors.InvalidTokenError, lambda: only_a.accept(10**6)),
            (errors.InvalidTokenError, lambda: batch.set_batch([2**32 + 70], 0, False)),
            (errors.ContextLengthError, lambda: batch.add_sequence([70] * 3, 0, False)),
            (errors.ContextLengthError, lambda: decode(context, [70] * 33)),
            (errors.EngineError, lambda: decode(context, [-5])),
            (errors.InvalidArgumentError, lambda: LlamaBatch(n_tokens=-1, embd=0, n_seq_max=1)),
            (errors.InvalidArgumentError, lambda: LlamaBatch(n_tokens=1, embd=8, n_seq_max=1).set_batch([1], 0, 0)),
            (errors.InvalidArgumentError, lambda: context.kv_cache_seq_rm(999, 0, -1)),
            (errors.InvalidArgumentError, lambda: context.kv_cache_seq_keep(-1)),
            (errors.InvalidArgumentError, lambda: context.kv_cache_seq_cp(0, 1, 0, 2)),
            (errors.EngineError, lambda: make_context(models.tiny_mrope().model).kv_cache_seq_shift(0, 0, -1, 1)),
            (errors.GrammarError, lambda: greedy_under(context, "root ::= (")),
            (errors.GrammarError, lambda: only_a.accept(model.token_eos())),
            (errors.GrammarError, lambda: only_a.accept(model.tokenize(b"b", False, False)[-1])),
            (errors.EngineError, lambda: LlamaSampler().sample(decode(context, [70]))),
        ]
        for error, misuse in misuses:
            with pytest.raises(error):
                misuse()
        assert model.token_to_piece(only_a.sample(context)) == b"a"
    """)


def test_a_custom_members_exception_reaches_the_caller():
    context, sampler, failures = decode(make_context(), [70]), LlamaSampler(), [KeyboardInterrupt]

    def fail_once(candidates):
        if failures:
            raise failures.pop()

    sampler.add_custom(fail_once)
    sampler.add_greedy()
    with pytest.raises(KeyboardInterrupt):
        sampler.sample(context)
    assert sampler.sample(context) == np.argmax(context.get_logits()[: context.model.n_vocab()])
    with pytest.raises(NotImplementedError):
        sampler.clone()


def test_a_sampler_from_options_follows_its_grammar_through_accept_and_reset():
    context = decode(make_context(), [70])
    model = context.model
    options = SamplingOptions(seed=5, grammar=LlamaGrammar.from_string('root ::= "~" "^" "|"'))
    sampler = LlamaSampler._from_options(model._native, options)
    first = sampler.sample(context)
    second = raw.llama_sampler_sample(sampler.sampler, context.ctx, -1)
    assert (model.detokenize([first, second]), sampler.get_seed()) == (b"~^", 5)
    sampler.reset()
    sampler.accept(first)
    assert sampler.sample(context) == second
    model.close()
    assert not any(live_handles().values())


def test_a_sampler_from_options_processes_the_logits_first():
    context = decode(make_context(), [70])
    sampler = LlamaSampler._from_options(context.model._native, SamplingOptions(temperature=0), np.negative)
    assert sampler.sample(context) == np.argmin(context.get_logits()[: context.model.n_vocab()])
