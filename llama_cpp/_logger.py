"""llama-cpp-python's names for the native log. Importing this sends the raw API's lines to the logger too."""

from . import llama_cpp as raw
from ._errors import ModelLoadError
from ._native import bridge, log

logger = log.logger
llama_log_callback = log.native_callback
GGML_LOG_LEVEL_TO_LOGGING_LEVEL = log.LEVELS


def set_verbose(verbose: bool) -> None:
    """Set the log level of the whole process.

    Args:
        verbose: True logs everything, and False only errors.
    """
    log.set_verbosity(bool(verbose))


try:
    bridge.shim()
except ModelLoadError:
    # Another build of llama.cpp, which only the raw API can use.
    log.attach(lambda callback: raw.llama_log_set(callback or raw.llama_log_callback(), None))
