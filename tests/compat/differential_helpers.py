"""What the differential programs share. Like them, it runs on the reference too."""

import contextlib
import hashlib
import itertools

import numpy as np

from llama_cpp import Llama

PROMPT = "The capital of France is"
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a colour."}]
# The reference runs past max_tokens to finish a character, so samplers that cut off no tail must not start one.
ASCII = {"logit_bias": dict.fromkeys(range(128, 256), -100)}
SAMPLERS = {
    "default": {},
    "greedy": {"temperature": 0},
    "unfiltered": {"temperature": -1, **ASCII},
    "hot": {"temperature": 1.7, "top_k": 0, "top_p": 1.0, "min_p": 0, **ASCII},
    "top_k": {"top_k": 3},
    "top_p": {"top_p": 0.4},
    "min_p": {"min_p": 0.5},
    "typical": {"typical_p": 0.5},
    "tail free": {"tfs_z": 0.5},
    "repeat": {"repeat_penalty": 1.8, "temperature": 0},
    "frequency": {"frequency_penalty": 1.5, "temperature": 0.3},
    "presence": {"presence_penalty": -1.5},
    "mirostat": {"mirostat_mode": 1, "mirostat_tau": 3.0, "mirostat_eta": 0.3, **ASCII},
    "mirostat 2": {"mirostat_mode": 2, "mirostat_tau": 2.0, **ASCII},
    "bias": {"logit_bias": {70: 3.0, "71": -100}},
}


def load(path, **options):
    defaults = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "flash_attn": False, "seed": 11, "verbose": False}
    return contextlib.closing(Llama(path, **{**defaults, **options}))


def steady(response):
    """A response or stream without what changes from call to call, or what only we report."""
    if not isinstance(response, dict):
        return [steady(chunk) for chunk in response]
    response.get("usage", {}).pop("prompt_tokens_details", None)
    return {**response, "id": response["id"].rpartition("cmpl-")[0], "created": type(response["created"]).__name__}


def digest(numbers):
    array = np.asarray(numbers, np.single)
    return [array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def take(tokens, count):
    with contextlib.closing(tokens):
        return list(itertools.islice(tokens, count))
