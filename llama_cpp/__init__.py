"""A drop-in for llama-cpp-python that gives its memory back, does not crash, and serves many requests at once."""

from . import _startup as _startup  # first, so that it covers the other imports

# isort: split
import importlib
from typing import TYPE_CHECKING

from ._compat import moved as _moved  # noqa: F401
from ._ctypes_extensions import ctypes_function_for_shared_library as ctypes_function_for_shared_library
from ._ctypes_extensions import load_shared_library as load_shared_library
from ._errors import *  # noqa: F403
from ._limits import limits as limits
from ._logger import set_verbose as set_verbose
from ._native.handle import live_handles as live_handles
from ._utils import suppress_stdout_stderr as suppress_stdout_stderr
from .llama import *  # noqa: F403
from .llama_cpp import *  # noqa: F403
from .llama_types import *  # noqa: F403

__version__ = "0.3.90"

if TYPE_CHECKING:
    from . import llama_chat_format as llama_chat_format
    from ._async import AsyncLlama as AsyncLlama
    from ._media.fetch_error import MediaFetchError as MediaFetchError
    from .llama_embedding import LlamaEmbedding as LlamaEmbedding
else:
    # These are slow to import, and wait for first use.
    _HOMES = {"AsyncLlama": "._async", "LlamaEmbedding": ".llama_embedding", "MediaFetchError": "._media.fetch_error"}
    __all__ = [*(name for name in dir() if not name.startswith("_")), *_HOMES, "llama_chat_format"]

    def __getattr__(name: str) -> object:
        if name == "llama_chat_format":
            return importlib.import_module(".llama_chat_format", __name__)
        if name in _HOMES:
            return getattr(importlib.import_module(_HOMES[name], __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
