import numpy as np
import pytest

from corral.backends.kernels.hook import Hook
from corral.backends.llama.graph import Graph
from tests.backends.kernels.emulation import most_threads

pytestmark = pytest.mark.thorough


def test_gelu_follows_its_formula_more_closely_than_ggmls_table(code):
    x = np.append(np.linspace(-12, 12, 997), [0, -1e20, 1e20, np.nan]).astype(np.float32)
    kernel = code.gelu()
    with Graph(most_threads(code)) as graph:
        hook = Hook(code.callback(), most_threads(code), None, lambda _: kernel)
        result = (
            graph.runner(graph.node("gelu", graph.leaf("F32", x, len(x))), hook)().ravel().copy()
        )
    x = x.astype(float)
    exact = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(result, exact, rtol=1e-5, atol=5e-6)
