"""The sampler shows llama.cpp's samplers only part of each row. The result must be that of the whole row."""

import ctypes

import numpy as np
import pytest

from llama_cpp import llama_cpp as raw
from llama_cpp._errors import ArgumentTypeError, ClosedError, EngineError, InvalidArgumentError
from llama_cpp._native.sampler import SamplingOptions
from tests.sampling.tools import llama_cpp_chain, preferring, sampler, vocabulary
from tests.support import models

MODES = [
    {"temperature": 0},
    {"temperature": -1},
    {},
    {"top_k": 0},
    {"top_k": 500, "typical_p": 0.7},
    {"mirostat_mode": 1},
    {"mirostat_mode": 2},
]
OPTIONS = [
    *MODES,
    {"top_k": 1},
    {"top_k": 128, "top_p": 1, "min_p": 0, "temperature": 3},
    {"top_k": 129, "top_p": 1, "min_p": 0, "temperature": 3},
    {"typical_p": 0.5, "top_p": 0.7, "min_p": 0.2, "min_keep": 6},
    {"mirostat_mode": 7},
    {"temperature": 0, "repeat_penalty": 1.5, "penalty_last_n": 5},
    {"repeat_penalty": 0.7, "frequency_penalty": 0.4, "presence_penalty": -0.3, "penalty_last_n": 9},
    {"repeat_penalty": 2, "penalty_last_n": -1},
    {"temperature": 0, "dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_penalty_last_n": 20},
    {"temperature": 0.3, "dry_multiplier": 2, "repeat_penalty": 1.01, "penalty_last_n": 3},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    {"top_n_sigma": 0.4, "temperature": 4, "min_p": 0},
    {"dynatemp_range": 0.7, "dynatemp_exponent": 2},
]


def whole_row_steps(model, o):
    n, keep = model.n_vocab, max(o.min_keep, 1)
    breakers = (ctypes.c_char_p * 4)(*(text.encode() for text in o.dry_seq_breakers))
    yield raw.llama_sampler_init_penalties(
        n, o.penalty_last_n, o.repeat_penalty, o.frequency_penalty, o.presence_penalty
    )
    yield raw.llama_sampler_init_dry(
        model.vocab, o.dry_multiplier, o.dry_base, o.dry_allowed_length, o.dry_penalty_last_n, breakers, 4
    )
    if o.temperature == 0:
        yield raw.llama_sampler_init_greedy()
    elif o.temperature < 0:
        yield raw.llama_sampler_init_dist(o.seed)
    elif o.mirostat_mode == 1:
        yield raw.llama_sampler_init_mirostat(n, o.seed, o.mirostat_tau, o.mirostat_eta, 100)
    elif o.mirostat_mode == 2:
        yield raw.llama_sampler_init_mirostat_v2(o.seed, o.mirostat_tau, o.mirostat_eta)
    else:
        yield raw.llama_sampler_init_top_n_sigma(o.top_n_sigma)
        yield raw.llama_sampler_init_top_k(o.top_k)
        yield raw.llama_sampler_init_typical(o.typical_p, keep)
        yield raw.llama_sampler_init_top_p(o.top_p, keep)
        yield raw.llama_sampler_init_min_p(o.min_p, keep)
        yield raw.llama_sampler_init_xtc(o.xtc_probability, o.xtc_threshold, keep, o.seed)
        yield raw.llama_sampler_init_temp_ext(o.temperature, o.dynatemp_range, o.dynatemp_exponent)
        yield raw.llama_sampler_init_dist(o.seed)


def test_every_chain_picks_what_llama_cpp_picks_from_the_whole_row():
    random = np.random.default_rng(0)
    with vocabulary(models.vocab("llama-spm")) as model:
        taste = random.normal(0, 3, model.n_vocab)
        rows = [(taste + random.normal(0, 0.3, model.n_vocab)).astype(np.float32) for _ in range(25)]
        rows += [np.round(row) for row in rows]  # full of ties
        for options in OPTIONS:
            steps = whole_row_steps(model, SamplingOptions(seed=5, **options))
            with sampler(model, seed=5, **options) as ours, llama_cpp_chain(*steps) as theirs:
                assert [ours.sample(row) for row in rows] == [theirs(row) for row in rows], options


@pytest.mark.parametrize("options", [*MODES, {"temperature": 1e-44}, {"top_n_sigma": 1, "typical_p": 0.5}], ids=str)
def test_rows_that_are_not_finite(model, options):
    def row(rest, **special):
        values = np.full(model.n_vocab, rest, np.float32)
        for letter, value in special.items():
            values[ord(letter)] = value
        return values

    with sampler(model, **options) as picker:
        assert picker.sample(row(1, a=np.inf)) == ord("a")
        assert picker.sample(row(1, b=1e30)) == ord("b")
        assert picker.sample(row(np.nan, c=0)) == ord("c")
        assert picker.sample(row(-np.inf, d=-3e38)) == ord("d")
        assert chr(picker.sample(row(0, e=np.inf, f=np.inf))) in "ef"
        with pytest.raises(EngineError, match="NaN"):
            picker.sample(row(np.nan))
        with pytest.raises(InvalidArgumentError, match="banned every token"):
            picker.sample(row(-np.inf))
        assert picker.sample(row(-np.inf, g=2)) == ord("g")


def test_the_row_is_left_as_it_was(model):
    row = preferring(model, 65)
    with sampler(model, repeat_penalty=2, ignore_eos=True) as picker:
        assert [picker.sample(row) for _ in range(3)] == [65] * 3
    assert np.array_equal(row, preferring(model, 65))


def test_ignore_eos(model):
    row = preferring(model, model.eos)
    row[70] = 1
    with sampler(model, temperature=0) as plain, sampler(model, temperature=0, ignore_eos=True) as endless:
        assert (plain.sample(row), endless.sample(row)) == (model.eos, 70)


def test_huge_counts_are_taken_as_unlimited(model):
    huge = dict.fromkeys(["top_k", "penalty_last_n", "dry_penalty_last_n", "min_keep"], 2**32 + 1)
    with sampler(model, seed=1, repeat_penalty=1.1, dry_multiplier=0.1, **huge) as picker:
        assert len({picker.sample(np.zeros(model.n_vocab, np.float32)) for _ in range(80)}) > 50


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"temperature": float("nan")}, InvalidArgumentError),
        ({"top_p": 10**400}, InvalidArgumentError),
        ({"dynatemp_exponent": -1}, InvalidArgumentError),
        ({"temperature": "0.5"}, ArgumentTypeError),
        ({"min_p": np.zeros(3)}, ArgumentTypeError),
        ({"top_k": None}, ArgumentTypeError),
        ({"top_k": 1.5}, ArgumentTypeError),
        ({"dry_seq_breakers": [1]}, ArgumentTypeError),
        ({"grammar": 'root ::= "a"'}, ArgumentTypeError),
        ({"reasoning_end": "", "reasoning_budget": 3}, InvalidArgumentError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        SamplingOptions(**options)


def test_a_wrong_row_and_a_closed_model_are_errors(model):
    with sampler(model) as picker:
        with pytest.raises(InvalidArgumentError, match="shape"):
            picker.sample(np.zeros(3, np.float32))
        model.close()
        with pytest.raises(ClosedError):
            picker.sample(preferring(model, 1))
