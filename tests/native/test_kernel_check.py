"""Our kernels are used only where they compute what ggml does, and the package says which are."""

import ctypes
import os
import subprocess
from ctypes import c_float

import numpy as np
import pytest

from llama_cpp._library import library_folder
from llama_cpp._native import kernels
from tests.native.graphs import Graph, kernel_runs
from tests.native.variants import needs_our_kernels, run_with
from tests.support.process import ROOT, run_function

pytestmark = needs_our_kernels

# Each stands in for a llama.cpp that gives the same bytes another meaning. `stock` is ggml's own function.
CHANGES = {
    # One weight in 256 has its two top bits the other way round.
    "matmul": """
        void ggml_vec_dot_q6_K_q8_K(int n, float * s, size_t bs, const void * x, size_t bx, const void * y, size_t by,
                                    int rows) {
            STOCK(ggml_vec_dot_q6_K_q8_K);
            unsigned char block[210];
            memcpy(block, x, sizeof block);
            block[128] = (block[128] & ~3) | (block[128] & 1) << 1 | (block[128] >> 1 & 1);
            stock(n, s, bs, block, bx, y, by, rows);
        }""",
    # The fifth source no longer holds sinks.
    "attention": """
        void ggml_compute_forward_flash_attn_ext(const void * params, struct ggml_tensor * node) {
            STOCK(ggml_compute_forward_flash_attn_ext);
            struct ggml_tensor changed = *node;
            changed.src[4] = NULL;
            stock(params, &changed);
        }""",
    # Another approximation.
    "gelu": """
        void ggml_compute_forward_unary(const void * params, struct ggml_tensor * node) {
            STOCK(ggml_compute_forward_unary);
            struct ggml_tensor changed = *node;
            changed.op_params[0] = GGML_UNARY_OP_GELU_QUICK;
            stock(params, &changed);
        }""",
}
PRELUDE = """
    #define _GNU_SOURCE
    #include "ggml.h"
    #include <dlfcn.h>
    #include <string.h>
    #define STOCK(name) __typeof__(name) * stock = dlsym(RTLD_NEXT, #name)
"""


def compiled(folder, source):
    library, include = folder / "changed.so", ROOT / "vendor" / "llama.cpp" / "ggml" / "include"
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", f"-I{include}", "-xc", "-", "-o", library]
    subprocess.run(command, input=PRELUDE + source, text=True, check=True)
    return str(library)


def kernels_that_take(change=lambda node: None):
    """Computes a node for each kernel, after `change`."""
    taken = []
    with Graph() as graph:
        floats, halves = (graph.tensor(np.ones((64, 64), kind)) for kind in (np.float32, np.float16))
        attention = graph("flash_attn_ext", floats, halves, halves, None, c_float(1), c_float(0), c_float(0))
        for name, operation, node in [
            ("matmul", "MUL_MAT", graph("mul_mat", halves, floats)),
            ("attention", "FLASH_ATTN_EXT", attention),
            ("gelu", "UNARY", graph("gelu", floats)),
        ]:
            change(node)
            before = kernel_runs(operation)
            assert np.isfinite(graph.result(node, (64, 64), 1)).all()
            taken += [name] * (kernel_runs(operation) - before)
    return ", ".join(taken)


def report():
    print(kernels.describe(), kernels_that_take(), sep="|", end="")


def test_all_are_in_use_unless_turned_off():
    assert kernels.describe() == kernels_that_take() == "matmul, attention, gelu"
    assert run_with("stock", report) == "none (LLAMA_CPP_STOCK_KERNELS is set)|"


@pytest.mark.parametrize("kernel", CHANGES)
def test_a_kernel_that_disagrees_with_ggml_is_not_used(tmp_path, kernel):
    preloaded = [
        os.environ.get("LD_PRELOAD", ""),
        compiled(tmp_path, CHANGES[kernel]),
        library_folder() / "libggml-cpu.so",
    ]
    others = ", ".join(name for name in CHANGES if name != kernel)
    output = run_function(report, env={"LD_PRELOAD": " ".join(map(str, preloaded))})
    assert output == f"{others} ({kernel} failed the check against ggml's results)|{others}"


@pytest.mark.parametrize(("field", "value"), [("op_params[15]", "1"), ("src[9]", "node->src[0]")])
def test_a_node_with_an_unknown_source_or_parameter_is_left_to_ggml(tmp_path, field, value):
    source = f"void change(struct ggml_tensor * node) {{ node->{field} = {value}; }}"
    assert kernels_that_take(ctypes.CDLL(compiled(tmp_path, source)).change) == ""
