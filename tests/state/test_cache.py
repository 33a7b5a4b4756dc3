import os
import pickle
import random
import sys
import threading
import time
import tracemalloc
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_cpp import LlamaDiskCache, LlamaRAMCache, LlamaState
from tests.support import models
from tests.support.process import run_python
from tests.support.reference import run_reference


def state(seed, size=10_000, rows=0):
    return LlamaState(np.arange(4, dtype=np.intc), np.ones((rows, 1000), np.single), 4, bytes(size), size, seed)


@pytest.fixture(params=["ram", "disk"])
def make(request, tmp_path):
    return LlamaRAMCache if request.param == "ram" else lambda capacity=2**30: LlamaDiskCache(tmp_path, capacity)


def test_the_longest_shared_prefix_wins(make):
    cache = make()
    assert cache, "an empty cache is true, as in the reference"
    cache[[1, 2, 3]] = state(0)
    cache[np.array([1, -(2**31), 5], np.intc)] = state(1)
    cache[[1, 2, 3]] = state(2)
    assert [cache[key].seed for key in ([1, 2], [1, 2, 3, 4], (1, -(2**31)))] == [2, 2, 1]
    assert [key in cache for key in ([1], [2], [])] == [True, False, False]
    with pytest.raises(KeyError):
        cache[[2, 1]]


def test_the_least_recently_used_goes_first(make):
    cache = make(40_000)
    for token in (1, 2, 3):
        cache[[token]] = state(token)
    assert cache[[1]].seed == 1
    cache[[4]] = state(4)
    cache[[5]] = state(5, size=50_000)
    assert [token for token in range(1, 6) if [token] in cache] == [1, 3, 4]
    assert 30_000 < cache.cache_size <= 40_000


def test_of_equal_matches_the_least_recently_used_is_taken(make):
    cache = make(10**6)
    for last in (9, 1, 4, 6):
        cache[[7, 7, last]] = state(last)
    cache[[7, 8]] = state(0)
    assert [cache[[7, 7, 5]].seed for _ in range(5)] == [9, 1, 4, 6, 9]


def test_threads_share_a_cache(make):
    cache = make(60_000)

    def work(worker):
        for step in range(60):
            cache[[worker, step]] = state(worker)
            try:
                assert cache[[worker]].seed == worker
            except KeyError:
                continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert 0 < cache.cache_size <= 60_000


def test_a_ram_cache_really_stays_within_its_capacity():
    tracemalloc.start()
    try:
        before = tracemalloc.get_traced_memory()[0]
        cache = LlamaRAMCache(8_000_000)
        for index in range(60):
            cache[range(index * 10**4, index * 10**4 + 5000)] = state(index, rows=100)
        held = tracemalloc.get_traced_memory()[0] - before
    finally:
        tracemalloc.stop()
    assert 7_000_000 < held <= 8_000_000


def test_cache_state_is_the_cache_and_it_pickles():
    cache = LlamaRAMCache()
    cache[[1]], cache[[2]] = state(1), state(2)
    assert list(pickle.loads(pickle.dumps(cache)).cache_state) == [(1,), (2,)]
    cache.cache_state.clear()
    assert cache.cache_size == 0
    assert [1] not in cache


@pytest.mark.parametrize("mapping", ["its own", "unpickled", "the program's"])
def test_look_ups_follow_direct_edits_of_cache_state(mapping):
    rng, cache = random.Random(0), LlamaRAMCache(150_000)
    if mapping == "unpickled":
        assert b"_Entries" not in pickle.dumps(cache)
        cache = pickle.loads(pickle.dumps(cache))
    entries = cache.cache_state
    if mapping == "the program's":
        entries = cache.cache_state = OrderedDict()

    def key():
        return tuple(rng.choices([-1, 0, 1], k=rng.randrange(5)))

    def shared(a, b):
        return sum(a[:n] == b[:n] for n in range(1, min(len(a), len(b)) + 1))

    edits = [
        lambda: entries.update({key(): state(0, rng.randrange(20_000))}),
        lambda: entries.setdefault(key(), state(0)),
        lambda: entries.pop(key(), None),
        lambda: entries and entries.popitem(),
        lambda: rng.random() < 0.1 and entries.clear(),
    ]
    for _ in range(1500):
        for edit in rng.choices(edits, k=rng.randrange(3)):
            edit()
        wanted = key()
        best = max((shared(stored, wanted) for stored in entries), default=0)
        assert shared(cache._find_longest_prefix_key(wanted) or (), wanted) == best
        before = set(entries)
        cache[key()] = state(0)
        assert cache.cache_size <= 150_000
        assert before <= set(entries) or cache.cache_size > 125_000, "it dropped more than it had to"


def test_the_cost_of_a_use_does_not_grow_with_the_entries(make):
    def calls(count):
        cache, made = make(count * 2000), 0  # full half-way, so that entries are dropped too

        def note(*_):
            nonlocal made
            made += 1

        sys.setprofile(note)
        try:
            for index in range(count):
                key = [count] * 200 + [index]
                assert (key in cache) == (index > 0)
                cache[key] = state(index, size=3000)
        finally:
            sys.setprofile(None)
        return made

    make = make if make is not LlamaRAMCache else lambda capacity: LlamaRAMCache(capacity * 3)
    assert calls(30) * 13 > calls(300)


def test_caches_on_one_folder_see_each_others_entries_and_uses(tmp_path):
    first, second = LlamaDiskCache(tmp_path, 420_000), LlamaDiskCache(tmp_path, 420_000)
    for token in range(40):
        first[[token]] = state(token)
    assert second[[0]].seed == 0
    for token in range(40, 60):
        writer, reader = (first, second) if token % 2 else (second, first)
        writer[[token]] = state(token)
        assert reader[[token]].seed == token
        assert reader.cache_size <= 420_000
    assert [token for token in range(60) if [token] not in first] == list(range(1, 21))


def test_uses_keep_their_order_where_the_clock_is_coarse(tmp_path, monkeypatch):
    """That of Windows ticks every 16 ms."""
    now = time.time_ns()
    monkeypatch.setattr(time, "time_ns", lambda: now)
    for token in range(12):
        LlamaDiskCache(tmp_path, 65_000)[[token]] = state(token)
    assert [token for token in range(12) if [token] in LlamaDiskCache(tmp_path)] == list(range(6, 12))


@pytest.mark.filterwarnings("error")
def test_an_entry_is_replaced_while_another_program_reads_it(tmp_path):
    cache = LlamaDiskCache(tmp_path)
    cache[[1]] = state(1)
    (path,) = tmp_path.iterdir()
    reader = threading.Timer(0.2, path.open("rb").close)
    reader.start()
    cache[[1]] = state(2)
    reader.join()
    assert cache[[1]].seed == 2


def test_any_damage_to_an_entry_is_a_miss(tmp_path):
    LlamaDiskCache(tmp_path)[[1, 2]] = state(1, size=40)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    flips = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))]
    for data in (*flips, *(whole[:size] for size in range(len(whole))), pickle.dumps(state(1))):
        path.write_bytes(data)
        assert [1, 2] not in LlamaDiskCache(tmp_path)
    path.write_bytes(whole)
    assert LlamaDiskCache(tmp_path)[[1, 2]].seed == 1


def test_a_damaged_entry_gives_way_to_the_next_best(tmp_path):
    cache = LlamaDiskCache(tmp_path)
    cache[[1, 2]] = state(1)
    (path,) = tmp_path.iterdir()
    cache[[1, 3]] = state(2)
    assert cache[[1, 2]].seed == 1
    path.write_bytes(path.read_bytes()[:-1])
    assert cache[[1, 2]].seed == 2


def test_the_references_entries_and_other_files_are_left_alone(tmp_path):
    code = "import sys, llama_cpp; llama_cpp.LlamaDiskCache(sys.argv[1])[[1, 2]] = bytes(50_000)"
    run_reference(code, str(tmp_path))
    (tmp_path / "llama-mine.state").write_bytes(bytes(50_000))
    before = set(tmp_path.rglob("*"))
    cache = LlamaDiskCache(tmp_path, 15_000)
    assert [1, 2] not in cache
    cache[[1]], cache[[2]] = state(1), state(2)
    assert before < set(tmp_path.rglob("*"))


@pytest.mark.skipif(os.name == "nt", reason="needs resource limits")
def test_a_write_that_fails_or_dies_leaves_the_old_entry(tmp_path):
    cache = LlamaDiskCache(tmp_path)
    cache[[1]] = state(1)
    result = run_python(
        """
import os, resource, signal, sys
from llama_cpp import LlamaDiskCache
from tests.state.test_cache import state

cache = LlamaDiskCache(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
cache[[1]] = state(2)
assert len(os.listdir(sys.argv[1])) == 1
signal.signal(signal.SIGXFSZ, lambda *_: os._exit(0))
cache[[1]] = state(3)
sys.exit("it was meant to die")
""",
        str(tmp_path),
    )
    assert "was not cached" in result.stderr
    assert cache[[1]].seed == 1
    (partial,) = tmp_path.glob("*.partial")
    os.utime(partial, (0, 0))
    cache[[2]] = state(4)
    assert not partial.exists()


def test_completions_resume_from_a_cache_and_pass_over_another_models(load, make):
    def complete(llm, prompt):
        reply = llm(prompt, max_tokens=8, temperature=0)
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompt, cache = "Once upon a time there was a cache", make()
    first, second, other = load(), load(), load(models.tiny_moe())
    for llm in (first, second, other):
        llm.set_cache(cache)
    text, cached = complete(first, prompt)
    assert cached == 0
    again, cached = complete(second, prompt)
    assert again == text
    assert cached >= len(second.tokenize(prompt.encode())) - 1
    assert complete(other, prompt) == complete(load(models.tiny_moe()), prompt)
