"""Our matrix products against ggml's, and against the weights that the gguf package decodes, in double precision."""

import ctypes
import mmap
import random
from ctypes import c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from tests.native.graphs import Graph, ggml, kernel_runs
from tests.native.variants import each_variant, needs_our_kernels, run_with
from tests.support.weights import HALVES, KINDS, SCALES_AT, Weights, random_weights

SEEDS = range(40 * len(KINDS))


def shortened(graph, tensor, array, shape):
    """A view of the first `shape[-1]` numbers of each row, so that rows lie further apart than they are long."""
    strides = [array.nbytes // np.prod(array.shape[: array.ndim - n], dtype=int) for n in (1, 2, 3)]
    sizes = (*shape[::-1], 1, 1)[:4]
    return graph("view_4d", tensor, *map(c_int64, sizes), *map(c_size_t, strides), c_size_t(0))


def product(weights, inputs, experts=None, n_threads=2):
    """Weights and inputs are [..., row, number], and the shorter rows decide how much of the others is used."""
    kind = GGMLQuantizationType[weights.kind]
    shape = quants.quant_shape_from_byte_shape(weights.stored.shape, kind)
    length, name = min(shape[-1], inputs.shape[-1]), "MUL_MAT" if experts is None else "MUL_MAT_ID"
    with Graph() as graph:
        left, right = graph.tensor(weights.stored, kind, shape), graph.tensor(inputs)
        if shape[-1] > length:
            left = shortened(graph, left, weights.stored, (*shape[:-1], length))
        if inputs.shape[-1] > length:
            right = shortened(graph, right, inputs, (*inputs.shape[:-1], length))
        node = graph(name.lower(), left, right, *([] if experts is None else [graph.tensor(experts)]))
        before = kernel_runs(name)
        result = graph.result(node, (*(inputs.shape[:-1] if experts is None else experts.shape), shape[-2]), n_threads)
        return result, kernel_runs(name) - before


def ours(*arguments, **options):
    result, runs = product(*arguments, **options)
    assert runs == 1, "our kernel did not run"
    return result


def exact(weights, inputs, experts=None):
    values = weights.values()
    length = min(values.shape[-1], inputs.shape[-1])
    values, inputs = values[..., :length].swapaxes(-1, -2), inputs[..., :length]
    if experts is None:
        for axis in range(inputs.ndim - 2):
            values = values.repeat(inputs.shape[axis] // values.shape[axis], axis)
        return inputs @ values
    inputs = np.broadcast_to(inputs, (*experts.shape, length))
    return sum((inputs @ matrix) * (experts == expert)[..., None] for expert, matrix in enumerate(values))


def random_case(seed):
    pick, rng, kind = random.Random(seed).choice, np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    block = GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]
    length = pick([1, 7, 72, 256, 300, 1000]) if kind in HALVES else block * pick([1, 2, 3, 5 if block > 32 else 19])
    n_rows, widths = pick([32, 33, 48, 63, 64, 100, 200]), [1, 1, 2, 3, 4, 5, 8, 13, 16, 40, 65, 129, 400]
    # A 16-bit kernel takes only whole matrices, and enough columns for each.
    padding = pick([(0, 0), (0, 3), (0 if kind in HALVES else block, 0)])
    layout, case = pick(["plain", "plain", "broadcast", "experts", "experts"]), {}
    if layout == "experts":
        n_experts, n_used = pick([(1, 1), (4, 2), (9, 3)])
        n_tokens = pick([200, 300] if kind in HALVES else widths)
        matrices, columns = (n_experts,), (n_tokens, pick([1, n_used]))
        case["experts"] = rng.random((n_tokens, n_experts)).argsort()[:, :n_used].astype(np.int32)
        case["experts"][1:][rng.random((n_tokens - 1, n_used)) < 0.1] = -1
    else:
        n_columns = pick([width for width in widths if width >= 64 or kind not in HALVES])
        matrices, columns = ((), (n_columns,)) if layout == "plain" else ((2, 2), (pick([2, 4]), 6, min(n_columns, 23)))
    case["weights"] = random_weights(rng, kind, *matrices, n_rows, length + padding[0])
    case["inputs"] = rng.standard_t(5, (*columns, length + padding[1])).astype(np.float32)
    return case


def distance(result, truth):
    return np.linalg.norm(result - truth) / np.linalg.norm(truth)


def save_stock_results(file):
    results, runs = zip(*(product(**random_case(seed), n_threads=1) for seed in SEEDS), strict=True)
    assert not any(runs)
    np.savez(file, *results)


@pytest.fixture(scope="module")
def stock_results(tmp_path_factory):
    file = tmp_path_factory.mktemp("stock") / "results.npz"
    run_with("stock", save_stock_results, file)
    return file


def check_random_cases(stock_file):
    errors = {kind: [] for kind in KINDS}
    for seed, stock in zip(SEEDS, np.load(stock_file).values(), strict=True):
        case = random_case(seed)
        result, truth, kind = ours(**case, n_threads=1 + seed % 16), exact(**case), case["weights"].kind
        assert distance(result, stock) < {"F16": 0.001, "BF16": 0.005}.get(kind, 0.04), f"seed {seed}"
        errors[kind].append((distance(result, truth), distance(stock, truth)))
    for kind, pairs in errors.items():
        own, ggmls = np.median(pairs, 0)
        # ggml multiplies F16 in 32 bits. Ours may add as much as the rounding of a weight to F16 did.
        assert own < (2**-12 if kind == "F16" else 1.3 * ggmls), kind


@each_variant
def test_any_shape_stride_and_number_of_threads_gives_ggmls_result(variant, stock_results):
    run_with(variant, check_random_cases, stock_results)


def check_whole_numbers():
    """Inputs that 8 bits hold lose nothing, so a single misread bit of a weight shows."""
    rng = np.random.default_rng(0)
    inputs = rng.integers(-63, 64, (5, 768)).astype(np.float32)
    inputs[:, ::32], inputs[:, 1::32] = 127, 0
    for kind in SCALES_AT:
        weights = random_weights(rng, kind, 40, 768)
        for columns in (inputs, inputs[:1]):
            assert distance(ours(weights, columns), exact(weights, columns)) < 1e-6, kind


def check_extremes():
    """The largest weights times the largest inputs must not saturate a 16-bit or 32-bit sum."""
    rng = np.random.default_rng(0)
    inputs = np.resize(np.float32([[3], [-3e-9], [3e9], [0]]) * np.ones(512, np.float32), (64, 512))
    inputs[4:8, 1::2] *= -1
    inputs[8:12, 1::2] = 0
    matrices = [random_weights(rng, kind, 32, 512, byte=byte) for kind in SCALES_AT for byte in (0, 0x7F, 0x80, 0xFF)]
    matrices += [Weights("F16", np.full((32, 512), value, np.float16).view(np.uint8)) for value in (65504, -6e-8, 0)]
    for weights in matrices:
        bound = 0.01 * np.abs(inputs) @ np.abs(weights.values()).T
        assert (np.abs(ours(weights, inputs) - exact(weights, inputs)) <= bound).all(), weights.kind


def check_same_bits():
    """A draft is verified in a wider batch than the token that it replaces, and must not change that token."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((150, 512), np.float32)
    for kind in KINDS:
        weights = random_weights(rng, kind, 70, 512)
        together = ours(weights, inputs, n_threads=1)
        for width in (64, 71) if kind in HALVES else (1, 2, 7, 16):
            np.testing.assert_array_equal(ours(weights, inputs[-width:], n_threads=3), together[-width:], kind)


def check_bad_numbers():
    """A broken value reaches the result of its own column, where the engine can report it, and no other."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((64, 256), np.float32)
    inputs[[0, 1, 2], [0, 77, 255]] = np.nan, np.inf, -np.nan
    for kind in KINDS:
        finite = np.isfinite(ours(random_weights(rng, kind, 32, 256), inputs))
        assert not finite[:3].any(), kind
        assert finite[3:].all(), kind


def check_edges_of_the_mapping():
    """A file's last tensor may end with the last mapped page."""
    rng, size = np.random.default_rng(0), 64 * mmap.PAGESIZE
    pages = mmap.mmap(-1, size + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    for fence in (start - mmap.PAGESIZE, start + size):
        assert ctypes.CDLL(None).mprotect(c_void_p(fence), c_size_t(mmap.PAGESIZE), 0) == 0
    buffer = ggml("backend_cpu_buffer_from_ptr", c_void_p(start), c_size_t(size))
    for kind in KINDS:
        length = 300 if kind in HALVES else 256
        weights, inputs = random_weights(rng, kind, 33, length), rng.standard_normal((64, length), np.float32)
        for address in (start, start + size - weights.stored.nbytes):
            ctypes.memmove(address, weights.stored.tobytes(), weights.stored.nbytes)
            with Graph() as graph:
                graph("set_no_alloc", True)
                mapped = graph("new_tensor_2d", int(GGMLQuantizationType[kind]), c_int64(length), c_int64(33))
                ggml("backend_tensor_alloc", buffer, mapped, c_void_p(address))
                graph("set_no_alloc", False)
                result = graph.result(graph("mul_mat", mapped, graph.tensor(inputs)), (64, 33), 2)
            np.testing.assert_array_equal(result, ours(weights, inputs), kind)
    ggml("backend_buffer_free", buffer)


@each_variant
@pytest.mark.parametrize(
    "check", [check_whole_numbers, check_extremes, check_same_bits, check_bad_numbers, check_edges_of_the_mapping]
)
def test_hard_inputs(variant, check):
    run_with(variant, check)


@needs_our_kernels
@pytest.mark.parametrize(("kind", "n_rows", "n_columns"), [("Q4_K", 7, 3), ("F16", 64, 63)])
def test_what_is_too_small_to_pay_stays_with_ggml(kind, n_rows, n_columns):
    rng = np.random.default_rng(0)
    case = random_weights(rng, kind, n_rows, 256), rng.standard_normal((n_columns, 256), np.float32)
    result, runs = product(*case)
    assert runs == 0
    assert distance(result, exact(*case)) < 0.02
