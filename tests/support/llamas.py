"""Short ways to load a tiny model and read its answer."""

import random
from unittest import mock

import numpy as np

from llama_cpp import Llama
from tests.support import models


def load(path=None, **options):
    """With a 32-bit cache, the shape of a batch changes the logits too little to change a greedy answer."""
    exact = {"type_k": "f32", "type_v": "f32", "flash_attn": False}
    return Llama(path or models.tiny(), **{"verbose": False, "n_threads": 1, "n_threads_batch": 1, **exact, **options})


def isolated_by_default():
    """A context in which every `Llama` gets a worker, unless it says otherwise."""
    return mock.patch.dict(Llama.__init__.__kwdefaults__, isolated=True)


def complete(llm, prompt, max_tokens=16, **options):
    return llm.create_completion(prompt, max_tokens=max_tokens, **{"temperature": 0, **options})


def text_of(response):
    return response["choices"][0]["text"]


def say(llm, prompt, max_tokens=16, **options):
    return text_of(complete(llm, prompt, max_tokens, **options))


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def letters(count, seed):
    """In a tiny vocabulary each is one token."""
    return "".join(random.Random(seed).choices("ABCDEFGHIJKLMNOP", k=count))


def scripted(tokens):
    """A logits processor that makes the model say these tokens, and the last one ever after."""
    rest = list(tokens)

    def steer(_ids, scores):
        scores[:] = -np.inf
        scores[rest.pop(0) if len(rest) > 1 else rest[0]] = 0
        return scores

    return [steer]


def batch_sizes(llm, describe=lambda span: len(span.tokens)):
    """A list that records, for each native batch, the lengths of its sequences' parts, or what `describe` gives."""
    context, seen = llm._engine.context, []
    real = type(context).decode

    class Recording(type(context)):
        def decode(self, spans):
            real(self, spans)
            seen.append([describe(span) for span in spans])

    context.__class__ = Recording
    return seen
