"""Our GELU against its formula in double precision."""

import numpy as np

from tests.native.graphs import Graph, kernel_runs
from tests.native.variants import each_variant, run_with


def check_formula():
    rng = np.random.default_rng(0)
    for n_threads in range(1, 17):
        x = rng.normal(0, 4, (rng.integers(1, 9), 16 * rng.integers(1, 9))).astype(np.float32)
        x[0, :5] = 0, 3e4, -3e4, 1e30, np.nan
        with Graph() as graph:
            result = graph.result(graph("gelu", graph.tensor(x)), x.shape, n_threads)
        x = x.astype(float)
        expected = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-7)
    assert kernel_runs("UNARY") == 16


@each_variant
def test_any_number_of_threads_gives_the_formulas_result(variant):
    run_with(variant, check_formula)
