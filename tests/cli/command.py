"""Runs `llama-cpp` as a user does, and asks the library what it should have said."""

import contextlib
import signal
import subprocess
import sys

from llama_cpp import Llama
from tests.support.ctrl_c import INTERRUPTIBLE
from tests.support.process import end

COMMAND = [sys.executable, "-m", "llama_cpp"]
QUICK = ["--n-threads", "1", "--n-ctx", "1024", "--temperature", "0", "--max-tokens", "12"]
# Sets the window's title, clears the screen with an 8-bit control, and reverses the text.
HOSTILE = "\x1b]0;owned\x07\x9b2J\u202e"


def run(*words, status=0, **options):
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    result = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, encoding="utf-8", timeout=120, **options)
    assert result.returncode == status, result.stderr
    return result


@contextlib.contextmanager
def started(*words, **options):
    # A test run in the background ignores Ctrl-C, and a child would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        child = subprocess.Popen([*COMMAND, *map(str, words)], **INTERRUPTIBLE, **options)
    finally:
        signal.signal(signal.SIGINT, inherited)
    with child:
        try:
            yield child
        finally:
            end(child)


def is_inert(text):
    return all(line.isprintable() for line in text.split("\n"))


def question(text, *pictures):
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def answer(model, mmproj, *messages):
    with Llama(model, mmproj, n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False) as llm:
        reply = llm.create_chat_completion(list(messages), temperature=0, max_tokens=12, literal_special_tokens=True)
    return reply["choices"][0]["message"]
