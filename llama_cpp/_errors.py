"""The error tree. Each class also derives from the builtin that llama-cpp-python raises in its place."""

from json import JSONDecodeError
from typing import Any

from PIL import UnidentifiedImageError
from typing_extensions import Self

__all__ = [
    "AdapterLoadError",
    "ArgumentTypeError",
    "CancelledError",
    "ChatTemplateError",
    "ClosedError",
    "ContextFullError",
    "ContextLengthError",
    "EngineError",
    "GrammarError",
    "ImageDecodeError",
    "IncompleteReplyError",
    "InvalidArgumentError",
    "InvalidTokenError",
    "LlamaError",
    "MediaError",
    "MediaLimitError",
    "ModelLoadError",
    "NoLogitsError",
    "OutOfMemoryError",
    "RepositoryError",
    "RoundLimitError",
    "SchemaSyntaxError",
    "StateError",
    "WorkerError",
]


class LlamaError(Exception):
    """The root of every error that this package raises."""

    messages: list[Any] | None = None
    """If it ended `run_tools`: the conversation so far, with the result of each call that was made."""

    def _with(self, **fields: object) -> Self:
        """Fields are set apart from the constructor, which belongs to the builtin that an error derives from."""
        vars(self).update(fields)
        return self


class InvalidArgumentError(LlamaError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong type."""


class InvalidTokenError(InvalidArgumentError):
    """A token id lies outside the vocabulary."""


class ContextLengthError(InvalidArgumentError):
    """The input does not fit the context or the batch."""

    n_tokens: int | None = None
    """The input's length. For one that was refused before it was counted whole, a low estimate."""
    n_ctx: int | None = None
    """The most tokens that fit."""


class GrammarError(InvalidArgumentError):
    """A grammar or JSON schema is broken, too costly, or allows no token."""


class SchemaSyntaxError(GrammarError, JSONDecodeError):
    """The text of a JSON schema is not JSON."""


class ChatTemplateError(InvalidArgumentError):
    """A chat template is broken, or refuses the messages."""


class MediaError(InvalidArgumentError):
    """A picture, sound or video of a request cannot be used."""


class ImageDecodeError(MediaError, UnidentifiedImageError):
    """The bytes are not a picture that Pillow can decode."""


class MediaLimitError(MediaError):
    """The media of a request exceeds one of `llama_cpp.limits`."""


class ModelLoadError(LlamaError, ValueError):
    """A model, its context or its projector cannot be found, converted or loaded."""

    missing_path: str | None = None
    """The file that does not exist, where that is the cause."""
    candidates: tuple[str, ...] = ()
    """The files of a repository that match a pattern, where more than one does."""


class RepositoryError(ModelLoadError, FileNotFoundError):
    """A repository on the Hugging Face Hub does not exist, or is out of reach and not cached."""


class EngineError(LlamaError, RuntimeError):
    """llama.cpp failed, or this instance cannot do what was asked."""


class ContextFullError(ContextLengthError, EngineError):
    """`eval` or `generate` ran into the end of the context."""


class AdapterLoadError(EngineError):
    """A LoRA adapter cannot be loaded."""


class StateError(EngineError, ValueError):
    """A saved state is damaged or belongs to another model."""


class NoLogitsError(EngineError, AssertionError):
    """`sample()` was called where nothing has been evaluated."""


class ClosedError(EngineError):
    """The model was closed before or during the call."""


class CancelledError(EngineError):
    """A call with no partial result to return was aborted."""


class IncompleteReplyError(EngineError):
    """`max_tokens` or the end of the context cut the answer of `parse`, or a call of `run_tools`."""

    text: str = ""
    """As far as it came."""


class RoundLimitError(EngineError):
    """The model was still calling tools when `run_tools` ran out of rounds."""


class WorkerError(EngineError):
    """The worker process of an isolated model has died, or cannot be started."""

    signal: int | None = None
    """The number of the signal that ended it, if one did."""
    log: str = ""
    """The last lines that it logged or printed."""


class NoMoreWorkersError(WorkerError):
    """So many workers have died in a row that no other is started."""


class NoPointerError(EngineError, AttributeError):
    """An isolated model has no native objects in this process. Clean-up code asks for them with `hasattr`."""


class OutOfMemoryError(EngineError, MemoryError):
    """A native allocation failed."""


class ModelMemoryError(OutOfMemoryError, ModelLoadError):
    """A model, its context or its projector does not fit in memory."""


class AdapterMemoryError(OutOfMemoryError, AdapterLoadError):
    """A LoRA adapter does not fit in memory."""


def load_error(cause: Exception, message: str) -> ModelLoadError:
    return (ModelMemoryError if isinstance(cause, MemoryError) else ModelLoadError)(message)


def no_pointer() -> NoPointerError:
    return NoPointerError(
        "With isolated=True the model, its context and its projector are in another process, and there is no pointer "
        "to them in this one. Load the model without isolated=True to use the raw API."
    )


def too_long(n_tokens: int | str, n_ctx: int, advice: str, kind: type[LlamaError] = ContextLengthError) -> LlamaError:
    """In the words that programs look for. `n_tokens` is a count, or else describes the input."""
    error = kind(f"Requested tokens ({n_tokens}) exceed context window of {n_ctx}. {advice}")
    return error._with(n_tokens=None if isinstance(n_tokens, str) else n_tokens, n_ctx=n_ctx)
