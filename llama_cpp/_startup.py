"""While the `llama-cpp` command imports the package, Ctrl-C ends it at once instead of printing a traceback.

Python imports the package before any code of the command runs, so the package has to recognise the command.
"""

import os
import signal
import sys


def _is_the_command() -> bool:
    program = "".join(getattr(sys, "argv", ())[:1])
    if program == "-m":  # until the module's package is imported
        module = sys.orig_argv[-len(sys.argv)]
        return (module.partition("m")[2] if module.startswith("-") else module) in ("llama_cpp", "llama_cpp.server")
    if os.path.basename(program) not in ("llama-cpp", "llama-cpp.exe"):
        return False
    import traceback

    # Someone's own program may have that name too.
    return any("llama_cpp.cli" in frame.f_code.co_names for frame, _ in traceback.walk_stack(None))


def finish() -> None:
    """From here on Ctrl-C raises KeyboardInterrupt again, so that the command can clean up."""
    if _took_over:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _took_over := _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
