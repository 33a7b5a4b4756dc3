"""The CPU backend's flash attention, which is ours where the CPU has AVX2, against the formula in double precision."""

import ctypes
import random
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from llama_cpp import _library, llama_print_system_info
from tests.support.process import run_python

GGML_TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1, np.dtype(np.int32): 26}
SCALE = 0.25


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name, *arguments):
    function = _library.load("ggml")[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def computed(q, k, v, mask=None, sinks=None, cells=None, n_threads=2):
    """`q`, `k`, `v` and the result are [slice, token or cell, head, size], as llama.cpp lays them out."""
    context = ggml("init", InitParams(2**25))

    def tensor(array):
        made = ggml("new_tensor", context, GGML_TYPES[array.dtype], array.ndim, (c_int64 * 4)(*array.shape[::-1]))
        ctypes.memmove(ggml("get_data", made), array.tobytes(), array.nbytes)
        return made

    try:
        operands = [ggml("permute", context, tensor(array), 0, 2, 1, 3) for array in (q, k, v)]
        operands += [None if mask is None else tensor(mask[:, None])] + ([] if cells is None else [tensor(cells)])
        name = "flash_attn_ext" if cells is None else "flash_attn_ext_rows"
        node = ggml(name, context, *operands, c_float(SCALE), c_float(0), c_float(0))
        ggml("flash_attn_ext_add_sinks", node, None if sinks is None else tensor(sinks))
        ggml("build_forward_expand", graph := ggml("new_graph", context), node)
        ggml("graph_compute_with_ctx", context, graph, c_int(n_threads))
        result = np.empty((*q.shape[:3], v.shape[3]), np.float32)
        ctypes.memmove(result.ctypes.data, ggml("get_data", node), result.nbytes)
        return result
    finally:
        ggml("free", context)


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


@pytest.mark.parametrize("first_seed", range(0, 240, 60))
def test_any_shape_and_mask_gives_the_formulas_result(first_seed):
    for seed in range(first_seed, first_seed + 60):
        case = random_case(seed)
        result = computed(**case, n_threads=1 + seed % 4)
        np.testing.assert_allclose(result, expected(**case), atol=2e-5, err_msg=f"seed {seed}")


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


needs_our_kernel = pytest.mark.skipif(b"AVX2 = 1" not in llama_print_system_info(), reason="needs AVX2")


@needs_our_kernel
def test_a_token_gets_the_same_bits_whatever_its_threads_batch_and_cells():
    q, k, v = three_tokens()
    used = np.random.default_rng(2).random(700) < 0.8
    alone = computed(q[:, :1], k[:, used], v[:, used], n_threads=1)
    mask = np.tile(np.where(used, 0, -np.inf).astype(np.float16), (1, 3, 1))
    for n_threads in (2, 3, 8):
        np.testing.assert_array_equal(computed(q, k, v, mask, n_threads=n_threads)[:, :1], alone)


def print_error():
    print(np.abs(computed(*three_tokens()) - expected(*three_tokens())).max())


@needs_our_kernel
def test_the_kernel_is_in_use_and_can_be_turned_off():
    """Only their rounding tells the two apart."""
    code = f"from {__name__} import print_error; print_error()"
    ours, stock = (float(run_python(code, env=env).stdout) for env in ({}, {"LLAMA_CPP_STOCK_KERNELS": "1"}))
    assert ours != stock
    assert max(ours, stock) < 1e-5
