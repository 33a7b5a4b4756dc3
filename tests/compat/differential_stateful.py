"""The stateful and private surface of `Llama`: programs for test_differential.py."""

import contextlib
import hashlib
import pickle
import random

import numpy as np
from differential_helpers import PROMPT, QUESTION, SAMPLERS, digest, load, steady, take

import llama_cpp
from llama_cpp import Llama, StoppingCriteriaList


def program_eval_and_rewind(paths):
    with load(paths["tiny"], logits_all=True, n_batch=8) as llm:
        tokens = llm.tokenize(b"A prompt of some length")
        llm.eval(tokens)
        yield "evaluated", [llm.n_tokens, llm._input_ids.copy(), list(llm.eval_tokens), digest(llm._scores)]
        yield "eval_logits", digest(list(llm.eval_logits))
        yield "sampled", [llm.sample(), llm.sample(temp=0), llm.sample(top_k=2, temp=2), llm.sample(mirostat_mode=2)]
        yield "earlier row", llm.sample(temp=0, idx=llm.n_tokens - 2)
        llm.n_tokens -= 5
        llm.eval([70, 71])
        yield "rewound", [llm._input_ids.copy(), digest(llm._scores), llm.sample(temp=0)]
        llm.reset()
        llm.eval([72])
        yield "reset", [llm.n_tokens, digest(llm._scores)]


def program_generate(paths):
    with load(paths["tiny"]) as llm:
        tokens = llm.tokenize(b"A prompt")
        yield "sampled", [take(llm.generate(tokens, top_k=10, temp=1.2), 8), llm._input_ids.copy()]
        yield "again", [take(llm.generate(tokens, temp=0), 4), llm.n_tokens]
        yield "continued", [take(llm.generate([70], temp=0, reset=False), 4), llm._input_ids.copy()]
        yield "whole prompt cached", take(llm.generate(llm._input_ids.tolist(), temp=0), 3)
        enough = StoppingCriteriaList([lambda ids, logits: len(ids) >= len(tokens) + 3])
        yield "stopped", list(llm.generate(tokens, temp=0, stopping_criteria=enough))
        llm(PROMPT, max_tokens=3, seed=1)
        yield "after a completion", llm._input_ids.copy()


def program_private_names(paths):
    with load(paths["tiny"]) as llm:
        yield "token text", llm._model.token_get_text(llm.token_eos())
        llm.eval(llm.tokenize(b"A prompt to shift"))
        yield "logits", digest(llm._ctx.get_logits()[: llm.n_vocab()])
        sampler = llm._init_sampler(top_k=5, temp=1.5, repeat_penalty=1.5)
        yield "own sampler", [sampler.sample(llm._ctx, -1) for _ in range(6)]
        sampler.reset()
        yield "own sampler, reset", sampler.sample(llm._ctx, -1)
        llm._sampler = sampler
        yield "assigned sampler", [llm.sample() for _ in range(6)]
        llm._sampler = None
        sampler.close()

        # text-generation-webui's StreamingLLM
        kept = np.delete(llm._input_ids, slice(2, 5))
        yield "removed", llm._ctx.kv_cache_seq_rm(0, 2, 5)
        llm._ctx.kv_cache_seq_shift(0, 5, -1, -3)
        llm.input_ids[: len(kept)], llm.n_tokens = kept, len(kept)
        yield "shifted", take(llm.generate([*kept.tolist(), 70], temp=0), 8)

        llm._ctx.kv_cache_clear()
        llm._batch.set_batch([70, 71, 72], 0, False)
        llm._ctx.decode(llm._batch)
        yield "own decode", digest(llm._ctx.get_logits_ith(-1)[: llm.n_vocab()])
        llm.reset()
        yield "completion afterwards", steady(llm(PROMPT, seed=1))
        llm._sampler.close()
        yield "completion after closing the sampler", steady(llm("Hi", seed=1))


def program_patched_generate(paths):
    class Watched(Llama):
        def generate(self, *arguments, **options):
            prompts.append([list(arguments[0]), options["temp"], options["top_k"]])
            yield from super().generate(*arguments, **options)

    prompts = []
    with contextlib.closing(Watched(paths["tiny"], flash_attn=False, n_threads=1, verbose=False)) as llm:
        yield "completion", steady(llm("Hi", max_tokens=3, temperature=0))
        yield "chat", steady(llm.create_chat_completion(QUESTION, max_tokens=3, temperature=0))
    yield "prompts", prompts


def program_state(paths):
    with load(paths["tiny"], logits_all=True) as llm, load(paths["tiny"], logits_all=True, seed=99) as other:
        llm(PROMPT, max_tokens=4, seed=8)
        state = pickle.loads(pickle.dumps(llm.save_state()))
        yield "fields", [state.n_tokens, state.input_ids[: state.n_tokens], digest(state.scores), state.seed]
        yield "blob", [state.llama_state_size, hashlib.sha256(state.llama_state).hexdigest()]
        other.load_state(state)
        yield "loaded", [other._input_ids.copy(), digest(other._scores)]
        yield "continued", steady(other([*other._input_ids.tolist(), 70]))
        llm.load_state(state)
        llm.eval([71])
        yield "evaluated on", digest(llm._scores)


def program_caches(paths):
    for cache in (llama_cpp.LlamaRAMCache(), llama_cpp.LlamaDiskCache(paths["folder"] + "/cache")):
        name = type(cache).__name__
        with load(paths["tiny"]) as llm:
            llm.set_cache(cache)
            prompts = ["The first story begins", "Another one", "The first story begins again"]
            yield name, [steady(llm(prompt, max_tokens=6, seed=1)) for prompt in prompts]
            yield f"{name} holds", [llm.tokenize(b"Another") in cache, [9, 9] in cache, cache.cache_size > 0]


def program_random_sessions(paths):
    """Calls in any order on one instance, with prompts that share prefixes."""
    for seed in range(12):
        choose, saved = random.Random(seed), None
        with load(paths["tiny"], logits_all=bool(seed % 2), n_batch=choose.choice([16, 256])) as llm:
            for step in range(25):
                history = llm._input_ids.tolist()[:60]
                prompt = history[: choose.randint(0, len(history))] + choose.choices([70, 71], k=choose.randint(0, 20))
                action = choose.choice(["complete", "abandon", "generate", "eval", "rewind", "reset", "save", "load"])
                result, prompt = None, prompt or [72]
                if action == "complete":
                    result = steady(llm(prompt, max_tokens=5, **SAMPLERS[choose.choice(list(SAMPLERS))]))
                elif action == "abandon":
                    result = steady(take(llm(prompt, stream=True), 2))
                elif action == "generate":
                    result = take(llm.generate(prompt, temp=1.5), 3)
                elif action == "eval":
                    llm.eval(prompt[-5:])
                    result = digest(llm._ctx.get_logits_ith(-1)[: llm.n_vocab()])
                elif action == "rewind":
                    llm.n_tokens //= 2
                    llm.eval([73])
                elif action == "reset":
                    llm.reset()
                elif action == "save":
                    saved = llm.save_state()
                elif saved:
                    llm.load_state(saved)
                yield f"{seed} {step} {action}", [result, llm._input_ids.copy()]
