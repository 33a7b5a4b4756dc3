"""From the `prompt` and `suffix` of a completion to tokens."""

import math
import operator
import warnings
from typing import Any

from .._chat.messages import utf8
from .._engine.prompt import Prompt
from .._errors import ArgumentTypeError, InvalidArgumentError, too_long
from .._limits import limits
from .backend import Backend, Tokenizer
from .options import CompletionOptions


def token_ids(tokens: Any) -> list[int]:
    try:
        if isinstance(tokens, (str, bytes)):
            raise TypeError(f"{type(tokens).__name__} is text")
        return list(map(operator.index, tokens))
    except TypeError as error:
        raise ArgumentTypeError(f"Tokens must be a sequence of integers: {error}.") from None


def check_may_fit(backend: Backend, n_characters: int) -> None:
    """Tokenizing takes some 30 bytes of memory a character."""
    if n_characters > backend.capacity * limits.prompt_characters_per_cell:
        advice = "Shorten the prompt, or raise n_ctx or limits.prompt_characters_per_cell."
        least = math.ceil(n_characters / limits.prompt_characters_per_cell)
        raise too_long(f"a text of {n_characters} characters", backend.capacity, advice)._with(n_tokens=least)


def completion_prompt(backend: Backend, tokenizer: Tokenizer, given: Any, options: CompletionOptions) -> Prompt:
    """A prompt or a list of ids is taken as it is. Text gets the BOS and EOS that the model asks for."""
    model, suffix = backend.model, options.suffix
    check_may_fit(backend, sum(len(text) for text in (given, suffix) if isinstance(text, str)))
    infills = suffix is not None and model.infill[1] >= 0
    if suffix and not infills:
        raise InvalidArgumentError("suffix needs a model with infill tokens, and this one has none.")
    if isinstance(given, str):
        prompt = Prompt(
            list(tokenizer.tokenize(utf8(given), add_bos=False, special=not infills) if given else ()), given
        )
    else:
        prompt = given if isinstance(given, Prompt) else Prompt(token_ids(given))
    ids = prompt.ids
    if infills:
        before, after, middle = ([marker] if marker >= 0 else [] for marker in model.infill)
        before, after = before + ids, after + _suffix_tokens(tokenizer, suffix or "")
        ids[:] = [*after, *before, *middle] if options.spm_infill else [*before, *after, *middle]
    if isinstance(given, str) or suffix is not None:
        closing = model.sep if model.sep >= 0 else model.eos if model.adds_eos else -1
        ids[:0] = [model.bos] if model.adds_bos and model.bos >= 0 else []
        ids += [closing] if closing >= 0 else []
    if not ids and model.bos >= 0:
        ids.append(model.bos)

    if ids[:2] == [model.bos] * 2:
        message = f'Detected duplicate leading "{model.token_text(model.bos)}" in prompt. Models answer worse for it.'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if len(ids) >= backend.capacity:
        raise too_long(len(ids), backend.capacity, "Shorten the prompt, or raise n_ctx.")
    return prompt


def _suffix_tokens(tokenizer: Tokenizer, suffix: str) -> list[int]:
    """Some tokenizers put a space in front of a text. Let them put it in front of a symbol, which is then dropped."""
    guard = "\N{WHITE SMILING FACE}".encode()
    alone = tokenizer.tokenize(guard, add_bos=False, special=False)
    if tokenizer.detokenize(alone).startswith(b" "):
        return tokenizer.tokenize(guard + utf8(suffix), add_bos=False, special=False)[len(alone) :]
    return tokenizer.tokenize(utf8(suffix), add_bos=False, special=False)
