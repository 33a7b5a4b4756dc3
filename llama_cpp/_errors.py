"""The error tree. Each class also derives from the builtin that llama-cpp-python raises in its place."""

from json import JSONDecodeError

from PIL import UnidentifiedImageError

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
    "InvalidArgumentError",
    "InvalidTokenError",
    "LlamaError",
    "MediaError",
    "MediaLimitError",
    "ModelLoadError",
    "NoLogitsError",
    "OutOfMemoryError",
    "RepositoryError",
    "SchemaSyntaxError",
    "StateError",
]


class LlamaError(Exception):
    """The root of every error that this package raises."""


class InvalidArgumentError(LlamaError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(InvalidArgumentError, TypeError):
    """An argument has the wrong type."""


class InvalidTokenError(InvalidArgumentError):
    """A token id lies outside the vocabulary."""


class ContextLengthError(InvalidArgumentError):
    """The input does not fit the context or the batch."""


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


class OutOfMemoryError(EngineError, MemoryError):
    """A native allocation failed."""
