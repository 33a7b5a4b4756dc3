"""The CPU backend's flash attention, which is ours where the CPU has AVX2, against the formula in double precision."""

import random
from ctypes import c_float

import numpy as np

from tests.native.graphs import Graph, ggml, kernel_runs
from tests.native.variants import each_variant, needs_our_kernels, run_with

SCALE = 0.25


def computed(q, k, v, mask=None, sinks=None, cells=None, n_threads=2):
    """`q`, `k`, `v` and the result are [slice, token or cell, head, size], as llama.cpp lays them out."""
    with Graph() as graph:
        tensor = graph.tensor
        operands = [graph("permute", tensor(array), 0, 2, 1, 3) for array in (q, k, v)]
        operands += [None if mask is None else tensor(mask[:, None])] + ([] if cells is None else [tensor(cells)])
        name = "flash_attn_ext" if cells is None else "flash_attn_ext_rows"
        node = graph(name, *operands, c_float(SCALE), c_float(0), c_float(0))
        ggml("flash_attn_ext_add_sinks", node, None if sinks is None else tensor(sinks))
        return graph.result(node, (*q.shape[:3], v.shape[3]), n_threads)


def expected(q, k, v, mask=None, sinks=None, cells=None):
    k, v = (np.repeat(x if cells is None else x[0][cells], q.shape[2] // x.shape[2], 2).astype(float) for x in (k, v))
    scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * SCALE + (0 if mask is None else mask[:, None])
    weights = np.exp(scores)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks.astype(float))[:, None, None])
    return (weights / np.where(total, total, 1) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def random_case(seed):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    slices, tokens, columns = pick([1, 1, 3]), pick([1, 2, 7, 63, 64, 65, 150]), pick([1, 5, 64, 131, 600])
    key_heads, group = pick([1, 3]), pick([1, 2, 3, 4, 7])
    key_size, value_size = pick([(32, 32), (64, 64), (72, 72), (80, 80), (128, 128), (192, 128), (8, 8)])
    kind = pick(["none", "causal", "window", "scattered", "biased", "listed"])
    cache = (1, 700) if kind == "listed" else (slices, columns)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32).astype(np.float16)

    case = {
        "q": normal(slices, tokens, key_heads * group, key_size).astype(np.float32),
        "k": normal(*cache, key_heads, key_size),
        "v": normal(*cache, key_heads, value_size),
        "sinks": pick([None, None, normal(key_heads * group).astype(np.float32)]),
    }
    if kind != "none":
        # With more tokens than columns, the first ones see nothing at all.
        age = np.arange(columns - tokens, columns)[:, None] - np.arange(columns)
        visible = {"causal": age >= 0, "window": (age >= 0) & (age < 20)}.get(kind, rng.random(age.shape) < 0.3)
        if kind == "listed":
            case["cells"] = np.where(rng.random((slices, columns)) < 0.9, rng.integers(700, size=(slices, columns)), -1)
            case["cells"] = case["cells"].astype(np.int32)
            visible = visible & (case["cells"] >= 0)[:, None]
        case["mask"] = np.where(visible, normal(slices, tokens, columns) * (kind == "biased") + 0, np.float16(-np.inf))
    return case


def check_random_cases(count):
    for seed in range(int(count)):
        case = random_case(seed)
        result = computed(**case, n_threads=(1, 2, 3, 4, 7, 16)[seed % 6])
        np.testing.assert_allclose(result, expected(**case), atol=2e-5, err_msg=f"seed {seed}")
    print(kernel_runs("FLASH_ATTN_EXT"))


@each_variant
def test_any_shape_and_mask_gives_the_formulas_result(variant):
    count = 240 if variant == "installed" else 80
    # Some head sizes stay with ggml.
    assert int(run_with(variant, check_random_cases, count)) > count / 2


@needs_our_kernels
def test_the_kernel_can_be_turned_off():
    assert int(run_with("stock", check_random_cases, 10)) == 0


def test_scores_too_large_for_exp_pick_the_best_cell():
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, 1, 200, 1, 64)).astype(np.float16)
    for n_tokens in (3, 200):
        result = computed(k[:, :n_tokens].astype(np.float32) * 512, k, v)
        np.testing.assert_allclose(result, v[:, :n_tokens], atol=1e-6)


def test_a_sink_of_minus_infinity_is_no_sink():
    k, v = np.random.default_rng(0).standard_normal((2, 1, 200, 1, 64)).astype(np.float16)
    only_itself = np.where(np.eye(200), 0, -np.inf).astype(np.float16)[None]
    result = computed(k[:, 30:].astype(np.float32), k, v, only_itself[:, 30:], np.full(1, -np.inf, np.float32))
    np.testing.assert_allclose(result, v[:, 30:], atol=1e-6)


def three_tokens():
    rng = np.random.default_rng(1)
    k, v = rng.standard_normal((2, 1, 700, 2, 64)).astype(np.float16)
    return rng.standard_normal((1, 3, 6, 64), np.float32), k, v


@needs_our_kernels
def test_a_token_gets_the_same_bits_whatever_its_threads_batch_and_cells():
    q, k, v = three_tokens()
    used = np.random.default_rng(2).random(700) < 0.8
    alone = computed(q[:, :1], k[:, used], v[:, used], n_threads=1)
    mask = np.tile(np.where(used, 0, -np.inf).astype(np.float16), (1, 3, 1))
    for n_threads in (2, 3, 8):
        np.testing.assert_array_equal(computed(q, k, v, mask, n_threads=n_threads)[:, :1], alone)
