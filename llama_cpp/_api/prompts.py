"""From the `prompt` and `suffix` of a completion to tokens."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from .._engine.prompt import Prompt
from .._errors import ContextLengthError, InvalidArgumentError

if TYPE_CHECKING:
    from .stateful import Stateful


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"The text has a lone surrogate at index {error.start}, so it is not UTF-8."
        ) from None


def completion_prompt(llama: Stateful, given: Any, suffix: str | None) -> Prompt:
    """A list of ids is taken as it is. Text gets the BOS and EOS that the model asks for."""
    model = llama._engine.model
    llama._engine.check_text_may_fit(sum(len(text) for text in (given, suffix) if isinstance(text, str)))
    if isinstance(given, str):
        prompt = Prompt(
            llama.tokenize(utf8(given), add_bos=False, special=not _infills(llama, suffix)) if given else ()
        )
    else:
        prompt = llama._as_prompt(given)
    if _infills(llama, suffix):
        prompt = Prompt(_infill(llama, prompt, suffix or ""))
    if isinstance(given, str) or suffix is not None:
        closing = model.sep if model.sep >= 0 else model.eos if model.adds_eos else -1
        prompt[:0] = [model.bos] if model.adds_bos and model.bos >= 0 else []
        prompt.extend([closing] if closing >= 0 else [])
    if not prompt and model.bos >= 0:
        prompt.append(model.bos)

    if prompt[:2] == [model.bos] * 2:
        message = f'Detected duplicate leading "{model.token_text(model.bos)}" in prompt. Models answer worse for it.'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    capacity = llama._engine.runner.capacity
    if len(prompt) >= capacity:
        raise ContextLengthError(
            f"Requested tokens ({len(prompt)}) exceed context window of {capacity}. Shorten the prompt, or raise n_ctx."
        )
    return prompt


def _infills(llama: Stateful, suffix: str | None) -> bool:
    if suffix is None:
        return False
    if llama._engine.model.infill[1] < 0 and suffix:
        raise InvalidArgumentError("suffix needs a model with infill tokens, and this one has none.")
    return llama._engine.model.infill[1] >= 0


def _infill(llama: Stateful, prefix: list[int], suffix: str) -> list[int]:
    before, after, middle = ([marker] if marker >= 0 else [] for marker in llama._engine.model.infill)
    # Some tokenizers put a space in front of a text. Let them put it in front of a symbol, which is then dropped.
    guard = "\N{WHITE SMILING FACE}".encode()
    n_guard = len(llama.tokenize(guard, add_bos=False))
    adds_space = llama.detokenize(llama.tokenize(guard, add_bos=False)).startswith(b" ")
    if adds_space:
        after += llama.tokenize(guard + utf8(suffix), add_bos=False)[n_guard:]
    else:
        after += llama.tokenize(utf8(suffix), add_bos=False)
    before += prefix
    return [*after, *before, *middle] if llama.spm_infill else [*before, *after, *middle]
