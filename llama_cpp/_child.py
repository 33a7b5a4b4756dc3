"""Where each child Python begins: `python _child.py N_ENTRIES PATH_ENTRY... JOB ARGUMENT...`.

It imports nothing of the package until it has the parent's module path, and so repeats two names of `_python`.
"""

import io
import os
import runpy
import sys


def run(job: str, *arguments: str) -> None:
    os.environ.pop("_LLAMA_CPP_CHILD", None)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.platform == "win32":
        import msvcrt

        # A crash must end the process, and not wait for someone to close a dialog.
        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
        if job != "converter":
            from llama_cpp._native.windows import die_quietly_on_faults

            die_quietly_on_faults()
        if job == "quantizer":
            # llama.cpp opens its output by an ANSI name. A draft's own name is ASCII, but the path to it may not be.
            parent, draft = os.path.split(arguments[0])
            os.chdir(parent)
            arguments = (draft, *arguments[1:])

    if job == "worker":
        from llama_cpp._worker.main import serve

        serve(*map(int, arguments))
    elif __name__ == "__main__":
        # Not imported, which would load llama.cpp's libraries and their OpenMP beside PyTorch's.
        script = os.path.join(os.path.dirname(__file__), "_hub", "worker" + os.path.splitext(__file__)[1])
        sys.argv[1:] = [job, *arguments]
        runpy.run_path(script, run_name="__main__")
    else:
        from llama_cpp._hub.worker import main

        main(job, *arguments)
    print("\nllama_cpp: finished", flush=True)


if __name__ == "__main__":
    _end = 2 + int(sys.argv[1])
    sys.path[:] = sys.argv[2:_end]
    run(*sys.argv[_end:])
