import copy
import pickle
import struct

import numpy as np
import pytest

from llama_cpp import LlamaState
from llama_cpp._errors import StateError
from tests.support import models
from tests.support.process import run_python
from tests.support.reference import run_reference

KINDS = ["tiny", "tiny_recurrent", "tiny_hybrid", "tiny_swa"]
TOKENS = list(b"A state that is longer than the sliding window")


def continuation(llm):
    tokens = []
    for _ in range(12):
        tokens.append(llm.sample(temp=0))
        llm.eval(tokens[-1:])
    return tokens


def saved(llm):
    llm.reset()
    llm.eval(TOKENS)
    return llm.save_state()


def by_hand(state, **changes):
    """Without its seal, like a state of the reference."""
    names = ("input_ids", "scores", "n_tokens", "llama_state", "llama_state_size", "seed")
    return LlamaState(**{name: getattr(state, name) for name in names} | changes)


def changed(state, **changes):
    state = copy.copy(state)
    vars(state).update(changes)
    return state


def flipped(data, bit):
    data = bytearray(data)
    data[bit // 8] ^= 1 << bit % 8
    return bytes(data)


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_goes_on_in_another_instance_with_either_attention(load, kind):
    path = getattr(models, kind)()
    for flash_attn in (False, True):
        first = load(path, flash_attn=flash_attn)
        data = pickle.dumps(saved(first))
        assert b"llama_cpp.llama" in data
        assert b"_engine" not in data
        expected = continuation(first)
        for other in (load(path, flash_attn=False), load(path, flash_attn=True)):
            for state in (pickle.loads(data), by_hand(pickle.loads(data))):
                other.load_state(state)
                assert continuation(other) == expected


def test_states_pickled_by_the_reference(load, tmp_path):
    paths = [getattr(models, kind)() for kind in KINDS]
    run_reference(
        f"""
import pickle, sys, llama_cpp
states = []
for path in sys.argv[2:]:
    llm = llama_cpp.Llama(path, n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    llm.eval({TOKENS})
    states.append(llm.save_state())
with open(sys.argv[1], "wb") as file:
    pickle.dump(states, file)
""",
        str(tmp_path / "states"),
        *paths,
    )
    for path, state in zip(paths, pickle.loads((tmp_path / "states").read_bytes()), strict=True):
        restored, fresh = load(path), load(path)
        restored.load_state(state)
        fresh.eval(TOKENS)
        assert continuation(restored) == continuation(fresh)


def test_a_damaged_state_is_refused_and_the_instance_unharmed(load):
    llm = load(logits_all=True)
    state = saved(llm)
    expected = continuation(llm)
    blob, first_cell = state.llama_state, 4 + len("llama") + 8
    ids = state.input_ids.copy()
    ids[3] ^= 1
    scores = state.scores.copy()
    scores[2, 2] += 1

    def with_word(offset, value):
        return by_hand(state, llama_state=blob[:offset] + struct.pack("=i", value) + blob[offset + 4 :])

    damaged = [
        (changed(state, llama_state=blob[:-1]), "bytes"),
        (changed(state, llama_state=blob[:-1], llama_state_size=len(blob) - 1), "checksum"),
        (changed(state, llama_state=flipped(blob, len(blob) * 4)), "checksum"),
        (changed(state, input_ids=ids), "checksum"),
        (changed(state, scores=scores), "checksum"),
        (changed(state, n_tokens=5), "checksum"),
        (changed(state, checksum=None), "checksum"),
        (changed(state, format_version=2), "version 2"),
        (by_hand(state, llama_state=blob[:-1], llama_state_size=len(blob) - 1), "damaged"),
        (by_hand(state, llama_state=blob + b"\0", llama_state_size=len(blob) + 1), "damaged"),
        (by_hand(state, llama_state=b"", llama_state_size=0), "damaged"),
        (by_hand(state, llama_state=None), "not bytes"),
        (by_hand(state, n_tokens=-1), "input_ids"),
        (by_hand(state, n_tokens=10**6), "input_ids"),
        (by_hand(state, input_ids=np.zeros(256, np.intc), n_tokens=len(TOKENS) + 1), "do not match"),
        (by_hand(state, input_ids=np.full(256, 10**6, np.intc)), "outside the vocabulary"),
        (by_hand(state, input_ids=np.full(256, -1, np.intc)), "outside the vocabulary"),
        (by_hand(state, scores=np.zeros((1, 5), np.single)), "another model"),
        (with_word(0, 2**31 - 1), "damaged"),
        (with_word(first_cell, -1), "damaged"),
        (with_word(first_cell, 7), "do not match"),
    ]
    for bad, message in damaged:
        saved(llm)
        with pytest.raises(StateError, match=message):
            llm.load_state(bad)
        assert continuation(llm) == expected


def test_a_state_that_does_not_fit_is_refused(load):
    state = saved(load())
    with pytest.raises(StateError, match="another model"):
        load(models.tiny_moe()).load_state(state)
    with pytest.raises(StateError):
        load(models.tiny_recurrent()).load_state(by_hand(state))
    large = load(n_ctx=512)
    large.eval(TOKENS * 8)
    with pytest.raises(StateError, match="Raise n_ctx"):
        load().load_state(large.save_state())


def test_scores_may_be_cut_and_the_seed_changed(load):
    llm = load(logits_all=True)
    state = saved(llm)
    expected = continuation(llm)
    llm.load_state(changed(state, scores=state.scores[-1:], seed=4))
    assert continuation(llm) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_no_flipped_bit_in_an_unsealed_state_kills_the_process(kind):
    run_python(
        """
import random, sys
from llama_cpp import Llama
from llama_cpp._errors import EngineError, StateError
from tests.state.test_state import by_hand, flipped

llm = Llama(sys.argv[1], n_ctx=256, n_threads=1, verbose=False)
usual = llm("ab", max_tokens=4, temperature=0)["choices"][0]["text"]
llm.reset()
llm.eval([1, 2, 3])
state = llm.save_state()
bits = [*range(110 * 8), *random.Random(0).sample(range(state.llama_state_size * 8), 100)]
refused = 0
for bit in bits:
    try:
        llm.load_state(by_hand(state, llama_state=flipped(state.llama_state, bit)))
        llm.eval([llm.sample()])
    except StateError:
        refused += 1
    except EngineError as error:
        assert "NaN" in str(error), (bit, error)
assert refused > 300, refused
llm.reset()
assert llm("ab", max_tokens=4, temperature=0)["choices"][0]["text"] == usual
""",
        getattr(models, kind)(),
        timeout=300,
    )
