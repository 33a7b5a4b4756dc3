"""Folders that llama-cpp-python's own `LlamaDiskCache` wrote."""

import os
import pickle
import random
import shutil
import sqlite3
import sys
import warnings
from contextlib import closing

import numpy as np
import pytest

from llama_cpp import LlamaDiskCache, LlamaState, StateError
from tests.support import models
from tests.support.llamas import cached, complete, letters, load, say, text_of
from tests.support.reference import run_reference

# The first state is small enough for the database, and the others get files.
PROMPTS = ["AB", "C" + letters(80, 1), "D" + letters(80, 2)]
WRITER = """
    import os, sys
    import numpy as np
    from llama_cpp import Llama, LlamaDiskCache

    model, folder, *prompts = sys.argv[1:]
    llm = Llama(model, n_ctx=256, n_threads=1, n_threads_batch=1, type_k=0, type_v=0, verbose=False)
    llm.set_cache(LlamaDiskCache(folder))
    for prompt in prompts[:-1]:
        llm(prompt, max_tokens=2, temperature=0)
    llm(list(np.array(llm.tokenize(prompts[-1].encode()), np.intc)), max_tokens=2, temperature=0)
    os._exit(0)  # as a killed server does, it leaves the entries in SQLite's log
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    run_reference(WRITER, models.tiny(), folder, *PROMPTS)
    return folder


@pytest.fixture
def old(written, tmp_path):
    return shutil.copytree(written, tmp_path / ("old #1" if sys.platform == "win32" else "old #1?"))


@pytest.fixture
def cache(tmp_path):
    return LlamaDiskCache(tmp_path / "new")


def contents(folder):
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def execute(folder, statement, *values):
    with closing(sqlite3.connect(folder / "cache.db")) as database, database:
        return database.execute(statement, values).fetchall()


def test_migrated_entries_are_hits_that_answer_as_a_fresh_model_does(old, cache):
    before = contents(old)
    assert (old / "cache.db-wal").stat().st_size
    assert len(list(old.rglob("*.val"))) == 2
    assert cache.migrate_from(old) == 3
    assert cache.migrate_from(old) == 0
    assert contents(old) == before
    for prompt in PROMPTS:
        with load() as llm, load() as fresh:
            llm.set_cache(cache)
            response = complete(llm, prompt + "EFG")
            assert cached(response) >= len(llm.tokenize(prompt.encode()))
            assert text_of(response) == say(fresh, prompt + "EFG")


def test_the_new_cache_may_be_in_the_old_folder(old):
    before = contents(old)
    assert LlamaDiskCache(old).migrate_from(old) == 3
    assert before.items() < contents(old).items()


def test_a_small_cache_keeps_the_most_recently_used(old, cache):
    execute(old, "UPDATE Cache SET access_time = -rowid")
    cache.capacity_bytes = max(path.stat().st_size for path in old.rglob("*.val")) * 3 // 2
    assert cache.migrate_from(old) == 2
    with load() as llm:
        assert [llm.tokenize(prompt.encode()) == shared(cache, llm, prompt) for prompt in PROMPTS] == [
            True,
            True,
            False,
        ]
    cache.capacity_bytes //= 2
    with pytest.warns(RuntimeWarning, match="larger than capacity_bytes"):
        cache.migrate_from(old)


def shared(cache, llm, prompt):
    tokens = llm.tokenize(prompt.encode())
    return cache[tokens].input_ids[: len(tokens)].tolist()


class Makes:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("place", ["key", "value", "file", "field"])
def test_a_pickle_that_names_anything_else_is_left_out_unrun(old, cache, tmp_path, place, protocol):
    other = Makes(tmp_path / "made")
    data = pickle.dumps(LlamaState(other, other, 0, b"", 0, 0) if place == "field" else other, protocol)
    if place == "file":
        next(old.rglob("*.val")).write_bytes(data)
    else:
        execute(old, f"UPDATE Cache SET {'key' if place == 'key' else 'value'} = ? WHERE rowid = 1", data)
    with pytest.warns(RuntimeWarning, match="names '.*mkdir'" if protocol >= 4 else "left out"):
        assert cache.migrate_from(old) == 2
    assert not (tmp_path / "made").exists()


def test_arrays_must_hold_numbers_and_may_be_of_either_protocol(old, cache):
    state = pickle.loads(execute(old, "SELECT value FROM Cache WHERE rowid = 1")[0][0])
    state.scores = np.asfortranarray(np.random.default_rng(0).random(state.scores.shape, np.single))
    for protocol in (4, 5):
        execute(old, "UPDATE Cache SET value = ? WHERE rowid = 1", pickle.dumps(state, protocol))
        assert (fresh := LlamaDiskCache(old.parent / str(protocol))).migrate_from(old) == 3
        assert np.array_equal(fresh[state.input_ids[: state.n_tokens]].scores, state.scores)
    state.input_ids = state.input_ids.astype(object)
    execute(old, "UPDATE Cache SET value = ? WHERE rowid = 1", pickle.dumps(state))
    with pytest.warns(RuntimeWarning, match="Entry 1"):
        assert cache.migrate_from(old) == 2


def test_files_are_found_by_windows_names_and_only_within_the_folder(old, cache):
    ((name,),) = execute(old, "SELECT filename FROM Cache WHERE rowid = 2")
    execute(old, "UPDATE Cache SET filename = ? WHERE rowid = 2", str(shutil.move(old / name, old.parent / "outside")))
    execute(old, "UPDATE Cache SET filename = replace(filename, '/', '\\') WHERE rowid = 3")
    with pytest.warns(RuntimeWarning, match="Entry 2 .* missing"):
        assert cache.migrate_from(old) == 2


def test_damage_costs_only_the_damaged_entries(old, cache):
    ((whole,),), chance = execute(old, "SELECT value FROM Cache WHERE rowid = 1"), random.Random(0)
    structure = [*range(200), *range(len(whole) - 60, len(whole))]
    with closing(sqlite3.connect(old / "cache.db")) as database, database:
        for number in range(300):
            damaged = bytearray(whole if number % 10 else whole[: chance.randrange(len(whole))] + b"\0" * len(whole))
            damaged[chance.choice(structure)] = chance.randrange(256)
            database.execute("INSERT INTO Cache (key, value) VALUES (?, ?)", (pickle.dumps((number,)), damaged))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        added = cache.migrate_from(old)
    assert added >= 3
    assert len(caught) == 303 - added > 150
    assert all(str(warning.message).isprintable() for warning in caught)


def test_what_is_no_old_cache_is_an_error(tmp_path, cache):
    with pytest.raises(StateError, match=r"no cache\.db"):
        cache.migrate_from(tmp_path / "absent")
    for content in (b"", b"not a database" * 100):
        (tmp_path / "cache.db").write_bytes(content)
        with pytest.raises(StateError, match="cannot be read"):
            cache.migrate_from(tmp_path)


def test_a_damaged_schema_is_an_error_whatever_bytes_it_has(old, cache):
    execute(old, "PRAGMA wal_checkpoint(TRUNCATE)")
    (old / "cache.db").write_bytes((old / "cache.db").read_bytes().replace(b"CREATE TABLE", b"CREATE T\xffBLE"))
    with pytest.raises(StateError, match="cannot be read"):
        cache.migrate_from(old)


def test_a_file_name_that_is_not_utf8_costs_only_its_entry(old, cache):
    execute(old, "UPDATE Cache SET filename = CAST(x'ff' AS TEXT) WHERE rowid = 2")
    with pytest.warns(RuntimeWarning, match="Entry 2 .* missing"):
        assert cache.migrate_from(old) == 2


@pytest.mark.skipif(sys.platform == "darwin", reason="needs a file that not even root can read")
def test_a_database_that_cannot_be_read_is_an_error(tmp_path, cache, request):
    if sys.platform == "win32":
        import _winapi

        create_always = 2
        unshared = _winapi.CreateFile(str(tmp_path / "cache.db"), _winapi.GENERIC_WRITE, 0, 0, create_always, 0, 0)
        request.addfinalizer(lambda: _winapi.CloseHandle(unshared))
    else:
        (tmp_path / "cache.db").symlink_to("/proc/self/mem")
    with pytest.raises(StateError, match="cannot be read"):
        cache.migrate_from(tmp_path)
