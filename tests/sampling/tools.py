"""Drives the sampler with made-up logits, and llama.cpp's own samplers as its oracle."""

import contextlib
import ctypes

import numpy as np

from llama_cpp import llama_cpp as raw
from llama_cpp._native.grammar import Grammar
from llama_cpp._native.model import Model
from llama_cpp._native.sampler import Sampler, SamplingOptions


def vocabulary(path):
    params = raw.llama_model_default_params()
    params.vocab_only = True
    return contextlib.closing(Model(path, params))


def sampler(model, **options):
    return contextlib.closing(Sampler(model, SamplingOptions(**options)))


def preferring(model, token):
    row = np.zeros(model.n_vocab, np.float32)
    row[token] = 50
    return row


def accepts(model, gbnf, text, end=True):
    """Whether a model that wants to say `text`, and with `end` to stop there, is allowed to."""
    wanted = [*(text.encode() if isinstance(text, str) else text), *[model.eos] * end]
    with sampler(model, temperature=0, grammar=Grammar(gbnf)) as greedy:
        return all(greedy.sample(preferring(model, token)) == token for token in wanted)


def ramble(model, gbnf, seed, limit=3000):
    """Random bytes of the grammar, and whether they end it. Closing characters are favoured."""
    row = np.zeros(model.n_vocab, np.float32)
    row[[*b'"]}', model.eos]] = 3.5
    row[list(b"\\,")] = 3
    text = b""
    with sampler(model, temperature=-1, seed=seed, grammar=Grammar(gbnf)) as random:
        for _ in range(limit):
            token = random.sample(row)
            if token in model.end_tokens:
                return text, True
            text += model.piece(token, True)
    return text, False


@contextlib.contextmanager
def llama_cpp_chain(*steps):
    """A function that picks from a whole row with these llama.cpp samplers, as `llama_sampler_sample` does."""
    chain = raw.llama_sampler_chain_init(raw.llama_sampler_chain_default_params())
    for step in steps:
        raw.llama_sampler_chain_add(chain, step)

    def pick(row):
        data = np.zeros(len(row), [("id", np.int32), ("logit", np.float32), ("p", np.float32)])
        data["id"], data["logit"] = np.arange(len(row)), row
        array = raw.llama_token_data_array(data.ctypes.data_as(raw.llama_token_data_p), len(row), -1, False)
        raw.llama_sampler_apply(chain, ctypes.byref(array))
        token = array.data[array.selected].id
        raw.llama_sampler_accept(chain, token)
        return token

    try:
        yield pick
    finally:
        raw.llama_sampler_free(chain)
