"""Each native call, and each native allocation, of a load and of a vision request fails in turn."""

import ctypes
import faulthandler
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from llama_cpp import AdapterLoadError, EngineError, LlamaError, ModelLoadError, OutOfMemoryError
from llama_cpp._native import bridge
from tests.safety.support import (
    SANITIZED,
    TIMEOUT,
    about_pictures,
    alive,
    answer,
    chat,
    child_environment,
    forked,
    in_child,
    load,
    same,
    text_of,
)
from tests.support import models
from tests.support.process import run_function, run_python


def load_everything():
    return load("vision", lora_path=models.tiny_lora())


def look(llm, seeds=(0, 1)):
    return text_of(chat(llm, about_pictures(*seeds), max_tokens=3))


def with_failing_call(index, error, after_it_ran, action):
    """What `action` returned or raised, and the name of the call that failed, if it made that many."""
    call, counter, failed = bridge.Function.__call__, itertools.count(), None

    def failing(function, *arguments):
        nonlocal failed
        # Freeing has no way to fail.
        if function.name.endswith("_free") or next(counter) != index:
            return call(function, *arguments)
        failed = function.name
        if after_it_ran:
            call(function, *arguments)
        raise error("injected")

    bridge.Function.__call__ = failing
    try:
        return action(), failed
    except LlamaError as raised:
        return raised, failed
    finally:
        bridge.Function.__call__ = call


def each_call_failing(action, prepare=lambda: None):
    for error, after_it_ran in [(EngineError, False), (OutOfMemoryError, True)]:
        for index in itertools.count():
            prepare()
            outcome, name = with_failing_call(index, error, after_it_ran, action)
            if name is None:
                del outcome
                break
            yield outcome, name


@in_child
def test_each_native_call_of_a_load_fails():
    out_of_memory = defaultdict(list)
    for outcome, name in each_call_failing(load_everything):
        assert "injected" in str(outcome), (name, outcome)
        same(alive(), {}, name)
        if name.endswith(("_load", "_create")):
            assert isinstance(outcome, AdapterLoadError if name == "shim_lora_load" else ModelLoadError), name
            out_of_memory[name].append(isinstance(outcome, OutOfMemoryError))
    loads = ["shim_model_load", "shim_context_create", "shim_lora_load", "shim_projector_load"]
    same(out_of_memory, {name: [False, True] for name in loads})


@pytest.mark.parametrize(("kind", "n_parallel"), [("vision", 1), ("mrope", 2)])
@in_child
def test_each_native_call_of_a_vision_request_fails(kind, n_parallel):
    def forget():
        llm.reset()
        llm._engine.runner.encoder_cache.clear()

    names = set()
    with load(kind, n_parallel=n_parallel) as llm:
        usual, before = look(llm), alive()
        for outcome, name in each_call_failing(lambda: look(llm), forget):
            assert "injected" in str(outcome), (name, outcome)
            # A projector that ran out of memory is given up, and the next request loads it again.
            lost = {"projector": 1} if (name, type(outcome)) == ("shim_chunk_encode", OutOfMemoryError) else {}
            same(Counter(alive()) + Counter(lost), before, name)
            same((look(llm), alive()), (usual, before), name)
            names.add(name)
    assert names > {"shim_bitmap_from_rgb", "shim_chunks_create", "shim_chunk_encode", "shim_chunk_decode"}


def fail_allocations(work, kind, most):
    """Prints how each failure ended. They run in forks, so that an abort does not hide the rest."""
    countdown = ctypes.c_long.in_dll(ctypes.CDLL(None), f"{kind}_countdown")
    with load_everything() as llm:
        expected, usual = look(llm), (look(llm, [2]), answer(llm))
    llm = load_everything()
    if work == "later request":
        look(llm, [2])
        llm.reset()

    def attempt(index):
        countdown.value = index
        try:
            return load_everything() if work == "load" else look(llm)
        except LlamaError as error:
            return error
        finally:
            counted.append(index - countdown.value)
            countdown.value = 0

    def check(index, log):
        os.dup2(log.fileno(), 2)
        faulthandler.disable()
        outcome = attempt(index)
        if not isinstance(outcome, LlamaError):
            # llama.cpp got by without that memory.
            same(look(outcome) if work == "load" else outcome, expected)
            del outcome
        same((look(llm), look(llm, [2]), answer(llm)), (expected, *usual))
        same(alive(), dict.fromkeys(["model", "context", "batch", "lora", "projector"], 1))

    counted, (reader, writer) = [], os.pipe()
    forked(lambda: (attempt(0), os.write(writer, b"%d" % counted[0])))
    total = int(os.read(reader, 32))
    endings = []
    for index in sorted(random.Random(4).sample(range(1, total + 1), min(total, most))):
        with tempfile.TemporaryFile() as log:
            status = forked(lambda index=index, log=log: check(index, log))
            log.seek(0)
            endings.append((index, status, log.read().decode(errors="replace")[-1500:]))
    print(json.dumps({"total": total, "endings": endings}))


@pytest.fixture(scope="module")
def failing_allocator(tmp_path_factory):
    library = tmp_path_factory.mktemp("allocator") / "failing.so"
    source = Path(__file__).with_name("failing_allocator.cpp")
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True, env=plain
    )
    return library


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
@pytest.mark.parametrize(
    ("work", "kind"),
    [
        ("load", "buffer"),
        ("load", "new"),
        ("first request", "buffer"),
        ("first request", "new"),
        ("later request", "new"),
    ],
)
def test_native_allocations_fail(work, kind, failing_allocator):
    most = int(os.environ.get("LLAMA_TEST_ALLOCATIONS", 10 if SANITIZED else 60))
    code = f"from {__name__} import fail_allocations; fail_allocations({work!r}, {kind!r}, {most})"
    preload = {"LD_PRELOAD": f"{failing_allocator} {os.environ.get('LD_PRELOAD', '')}"}
    report = json.loads(run_python(code, timeout=TIMEOUT + most, env=child_environment() | preload).stdout)
    print(report["total"], "allocations; exit codes:", Counter(status for _, status, _ in report["endings"]))

    assert report["endings"]
    unclean = [ending for ending in report["endings"] if ending[1:] != [0, ""]]
    assert not unclean, "\n".join(f"{index}: {status} {log}" for index, status, log in unclean)


def outgrow_scratch_space():
    with load(n_ctx=2048, type_k="f16", type_v="f16") as llm:
        expected = answer(llm, "Hi")
        ctypes.c_long.in_dll(ctypes.CDLL(None), "array_countdown").value = 1
        with pytest.raises(OutOfMemoryError):
            answer(llm, "A" * 500)
        same(answer(llm, "Hi"), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_scratch_space_that_cannot_grow_is_not_freed_twice(failing_allocator):
    preload = {"LD_PRELOAD": f"{failing_allocator} {os.environ.get('LD_PRELOAD', '')}"}
    run_function(outgrow_scratch_space, timeout=TIMEOUT, env=child_environment() | preload)
