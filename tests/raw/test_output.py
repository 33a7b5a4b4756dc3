"""`_logger` and `_utils`, as programs use them to quieten loads."""

from tests.support import models
from tests.support.process import run_python

LOAD = """
    import sys
    from llama_cpp import _logger, llama_cpp as raw, mtmd_cpp

    mtmd_cpp.mtmd_log_set(_logger.llama_log_callback, None)
    _logger.set_verbose(sys.argv[2] == "verbose")
    raw.llama_model_free(raw.llama_model_load_from_file(sys.argv[1].encode(), raw.llama_model_default_params()))
"""


def test_set_verbose_governs_the_raw_api_and_never_hides_errors():
    assert "llama_model_loader" in run_python(LOAD, models.tiny(), "verbose").stderr
    assert run_python(LOAD, models.tiny(), "quiet").stderr == ""
    assert "failed to load model" in run_python(LOAD, "missing.gguf", "quiet").stderr


def test_suppression_covers_descriptors_and_ends_with_its_block():
    result = run_python("""
        import contextlib, os, sys, psutil
        from llama_cpp._utils import suppress_stdout_stderr

        def say(word):
            print(word, flush=True)
            print(word, file=sys.stderr)
            os.write(1, word.encode() + b"!")
            os.write(2, word.encode() + b"!")

        print("before", end=" ")
        with suppress_stdout_stderr():
            say("disabled")
        open_files = psutil.Process().num_handles if os.name == "nt" else psutil.Process().num_fds
        count, quiet = open_files(), suppress_stdout_stderr(disable=False)
        with contextlib.suppress(KeyError), quiet:
            with quiet:
                say("inner")
            say("outer")
            raise KeyError
        say("after")
        assert open_files() == count
    """)
    assert result.stderr == "disabled\ndisabled!after\nafter!"
    assert result.stdout == "before " + result.stderr
