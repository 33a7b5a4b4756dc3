"""Loads and requests under RLIMIT_AS, from no room at all to enough."""

import faulthandler
import os
import sys
import tempfile
import threading
import traceback

import psutil
import pytest

from llama_cpp import ModelLoadError, OutOfMemoryError
from tests.safety.support import (
    PROMPT,
    SANITIZED,
    about_pictures,
    alive,
    answer,
    chat,
    forked,
    in_child,
    load,
    same,
    text_of,
)
from tests.support import models

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux" or SANITIZED, reason="needs RLIMIT_AS, and no shadow memory")

THREADS = {"n_threads": 3, "n_threads_batch": 4}
MIB = 2**20


def capped(room, work, limit=resource.RLIMIT_AS):
    """What `work` returns with `room` bytes left, or the MemoryError that it raises."""
    usual, used = resource.getrlimit(limit), psutil.Process().memory_info()
    resource.setrlimit(limit, ((used.vms if limit == resource.RLIMIT_AS else used.data) + room, usual[1]))
    try:
        return work()
    except MemoryError as error:
        return error
    finally:
        resource.setrlimit(limit, usual)


def sweep(mebibytes, attempt):
    """Each attempt runs in a fork, and says whether it fitted. The range must show both outcomes."""
    outcomes = set()

    def run(room, log):
        os.dup2(log.fileno(), 2)
        faulthandler.disable()
        os.write(2, b"fits" if attempt(room) else b"refused")

    for room in mebibytes:
        with tempfile.TemporaryFile() as log:
            status = forked(lambda room=room, log=log: run(int(room * MIB), log))
            log.seek(0)
            outcome = log.read().decode(errors="replace")
        assert status == 0, f"{room} MiB: status {status}\n{outcome}"
        outcomes.add(outcome)
    same(outcomes, {"fits", "refused"})


def fitted(outcome, *errors):
    if not isinstance(outcome, MemoryError):
        return True
    assert all(isinstance(outcome, error) for error in errors), "".join(traceback.format_exception(outcome))
    return False


def look(llm):
    return text_of(chat(llm, about_pictures(0), max_tokens=3))


def write(llm):
    return answer(llm, PROMPT * 4, max_tokens=3)


@pytest.mark.parametrize(("kind", "most", "step"), [("attention", 60, 1), ("vision", 240, 6)])
@in_child
def test_a_load(kind, most, step):
    with load(kind, **THREADS) as llm:
        expected = write(llm)

    def attempt(room):
        outcome = capped(room, lambda: load(kind, **THREADS))
        if not (fits := fitted(outcome, OutOfMemoryError, ModelLoadError)):
            same(alive(), {})
        same(write(outcome if fits else load(kind, **THREADS)), expected)
        return fits

    sweep(range(0, most, step), attempt)


@in_child
def test_the_first_load_of_a_process():
    """Python's own allocations, for the modules that a first load imports, raise its own MemoryError."""
    models.tiny()
    sweep(range(2, 90, 4), lambda room: fitted(capped(room, load)))


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("kind", ["attention", "vision"])
@in_child
def test_a_request(kind, limit):
    ask = look if kind == "vision" else write
    with load(kind, **THREADS) as llm:
        expected = ask(llm)

    def attempt(room):
        outcome = capped(room, lambda: ask(llm), getattr(resource, limit))
        if fits := fitted(outcome, OutOfMemoryError):
            same(outcome, expected)
        same(ask(llm), expected)
        return fits

    # More threads than the C library has kept stacks from the request above.
    with load(kind, n_threads=3, n_threads_batch=8) as llm:
        sweep([0, 0.25, 0.5, 1, *range(2, 80, 4)], attempt)


@in_child
def test_requests_from_several_threads():
    def attempt(room):
        outcomes, together = [None] * 3, threading.Barrier(4)

        def ask(index):
            llm.tokenize(b"A thread's first native call allocates its thread-local data.")
            together.wait()
            together.wait()
            try:
                outcomes[index] = answer(llm, prompts[index])
            except MemoryError as error:
                outcomes[index] = error

        threads = [threading.Thread(target=ask, args=[index]) for index in range(3)]
        for thread in threads:
            thread.start()
        together.wait()
        capped(room, lambda: (together.wait(), [thread.join() for thread in threads]))
        fits = [fitted(outcome, OutOfMemoryError) for outcome in outcomes]
        assert all(outcome == text for outcome, text, fit in zip(outcomes, expected, fits, strict=True) if fit)
        same([answer(llm, prompt) for prompt in prompts], expected)
        return all(fits)

    prompts = [letter * 40 for letter in "ABC"]
    with load() as llm:
        expected = [answer(llm, prompt) for prompt in prompts]
    with load(n_parallel=3, **THREADS) as llm:
        sweep([0, 1, *range(2, 60, 4), 200], attempt)
