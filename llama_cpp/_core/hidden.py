"""From a text and a layer's number, as transformers counts them, to what the backend takes."""

from collections.abc import Iterable
from typing import Any

from .. import llama_cpp as raw
from .._call import Call
from .._chat.messages import utf8
from .._errors import ArgumentTypeError, InvalidArgumentError, too_long
from .._native.context import Floats
from .._native.params import whole_number
from .backend import Backend, Tokenizer
from .prompts import check_may_fit


def hidden_states(backend: Backend, tokenizer: Tokenizer, given: Any, layer: Any, special: bool, call: Call) -> Floats:
    backend.check_can("hidden_states")
    n_states = backend.model.hyperparameter(raw.llama_model_n_layer, "block_count") + 1
    index = whole_number("layer", layer, -n_states, n_states - 1) % n_states
    if isinstance(given, str):
        check_may_fit(backend, len(given))
        given = tokenizer.tokenize(utf8(given), True, bool(special))
    elif isinstance(given, (bytes, bytearray)) or not isinstance(given, Iterable):
        raise ArgumentTypeError(f"hidden_states takes a str or a list of token ids, not {type(given).__name__}.")
    if not (tokens := backend.model.checked_tokens(given).tolist()):
        raise InvalidArgumentError("The input is empty, and this model adds no token of its own.")
    if len(tokens) > backend.capacity:
        raise too_long(len(tokens), backend.capacity, "Shorten the input, or raise n_ctx.")
    return backend.hidden_states(tokens, index, call)
