"""Loading the tiny multimodal models, and seeing what they are asked and what they say."""

from itertools import groupby

from llama_cpp import Llama
from tests.support import models


def load(pair=None, **options):
    """With its own handler, unless `chat_handler` is given."""
    pair = pair or models.tiny_vision()
    projector = {} if "chat_handler" in options else {"mmproj_path": pair.mmproj}
    settings = {"n_ctx": 2048, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    return Llama(pair.model, **{**settings, **projector, **options})


def chat(llm, messages, **options):
    return llm.create_chat_completion(messages=messages, **{"temperature": 0, "max_tokens": 16, **options})


def answer(llm, messages, **options):
    return chat(llm, messages, **options)["choices"][0]["message"]["content"]


def prompt_ids(llm, messages, **options):
    """The prompt as the model gets it. A picture's or a sound's cells are negative, and follow from its content."""
    count = chat(llm, messages, max_tokens=1, **options)["usage"]["prompt_tokens"]
    return llm.input_ids[:count].tolist()


def prompt_text(llm, messages, **options):
    """The prompt with "□" for each run of media cells."""
    runs = groupby(prompt_ids(llm, messages, **options), lambda token: token < 0)
    return "".join("□" if media else llm.detokenize(list(ids), special=True).decode() for media, ids in runs)


def media_ids(llm, messages):
    cells = [token for token in prompt_ids(llm, messages) if token < 0]
    assert cells
    return cells
