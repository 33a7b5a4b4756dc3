"""Runs before a frozen program's own code, so that the program can be started as one of our children instead."""

import sys

vars(sys)["_llama_cpp_hook"] = True
if sys.argv[1:2] == ["--llama-cpp-child"]:
    import traceback

    try:
        from llama_cpp._child import run

        run(*sys.argv[2:])
    except Exception:
        # A windowed program would show it in a dialog, and the parent would wait for that to be closed.
        traceback.print_exc()
        sys.exit(1)
    sys.exit()
