"""Running a test in a process of its own, and the tiny models that these tests misuse."""

import functools
import gc
import os
import signal
import threading
import traceback
from importlib import import_module

from llama_cpp import Llama, live_handles
from tests.media import samples
from tests.support import models
from tests.support.process import run_python

# scripts/sanitize sets it. Instrumented code is some ten times slower, so there the samples are thinner.
SANITIZED = "LLAMA_TEST_SANITIZED" in os.environ
TIMEOUT = 1500 if SANITIZED else 300

# A float cache and plain attention, so that greedy text does not depend on how tokens were batched.
SETTINGS = {"n_threads": 1, "n_threads_batch": 1, "verbosity": 0, "type_k": 0, "type_v": 0, "flash_attn": False}
KINDS = {
    "attention": models.tiny,
    "recurrent": models.tiny_recurrent,
    "hybrid": models.tiny_hybrid,
    "window": models.tiny_swa,
    "heads": models.tiny_mtp,
    "vision": models.tiny_vision,
    "mrope": models.tiny_mrope,
}
PROMPT = "The quick brown fox jumps over the lazy dog"


def in_child(test):
    """The child must end with status 0, with no native object left and nothing on stderr."""

    @functools.wraps(test)
    def run(**arguments):
        literals = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in arguments.items()}
        code = f"from {__name__} import run_here; run_here({test.__module__!r}, {test.__name__!r}, {literals!r})"
        assert run_python(code, timeout=TIMEOUT, env=child_environment()).stderr == ""

    return run


def child_environment():
    return {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"}


def run_here(module, name, arguments):
    test = getattr(import_module(module), name).__wrapped__
    gc.disable()
    test(**arguments)
    assert not alive(), alive()


def alive():
    return {kind: count for kind, count in live_handles().items() if count}


def load(kind="attention", **options):
    files = KINDS[kind]()
    paths = {"model_path": files} if isinstance(files, str) else {"model_path": files[0], "mmproj_path": files[1]}
    return Llama(**{**paths, **SETTINGS, "swa_full": False, **options})


def complete(llm, prompt=PROMPT, **options):
    return llm.create_completion(prompt, **{"temperature": 0, "max_tokens": 8, **options})


def answer(llm, prompt=PROMPT, **options):
    return text_of(complete(llm, prompt, **options))


def chat(llm, messages, **options):
    return llm.create_chat_completion(messages, **{"temperature": 0, "max_tokens": 8, **options})


def text_of(response):
    """Of a response or a chunk, of a completion or a chat."""
    choice = response["choices"][0]
    return choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content") or ""


@functools.cache
def picture(seed=0):
    return samples.part(samples.data_uri(samples.encoded(samples.noise(seed, (64, 48)))))


def about_pictures(*seeds):
    return samples.user("What is this?", *map(picture, seeds))


def same(actual, expected, case=None):
    """pytest does not explain a child's assertions."""
    assert actual == expected, f"{case or ''} {actual!r} != {expected!r}"


def on_thread(function):
    """Start `function`. The result is a function that waits for it, and gives what it returned or its error's class."""
    outcome = []

    def run():
        try:
            outcome.append(function())
        except Exception as error:
            outcome.append(type(error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()

    def wait():
        thread.join(TIMEOUT / 5)
        assert outcome, "the thread hangs"
        return outcome[0]

    return wait


def forked(function):
    """The exit code of a forked child that calls `function`: 0, 1 if it raised, or minus the signal that killed it."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(TIMEOUT // 5)
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
