import ctypes

import numpy as np
import pytest

from corral.backends.kernels.hook import Hook
from corral.backends.kernels.packing import Packer
from corral.backends.kernels.weight_types import WEIGHT_TYPES, Floating
from corral.backends.kernels.workspace import PackedWeight
from corral.backends.llama.ggml import type_number
from corral.backends.llama.graph import Graph, stored_as
from corral.backends.llama.tensors import Table
from tests.backends.kernels.emulation import most_threads

pytestmark = pytest.mark.thorough

ROWS, COLUMNS = 37, 512
"""The rows fill no whole number of panels."""


class Bench:
    """Weights of one type, with the kernel that multiplies them and their exact values."""

    def __init__(self, code, graph, name, values):
        self.graph, self.width = graph, values.shape[-1]
        stored = stored_as(name, values.astype(np.float32))
        table = Table(stored, type_number(name), self.width)
        self.exact = table.rows(np.arange(len(table))).reshape(values.shape).astype(float)
        self.weight = graph.leaf(name, stored, self.width)
        self._kernel = code.matmul(WEIGHT_TYPES[name])
        self._panels = Packer(code.isa, threads=1).pack(self.weight, WEIGHT_TYPES[name])
        self._packed = PackedWeight(ctypes.addressof(self._kernel), self._panels.ctypes.data)
        self.weight.attachment = ctypes.addressof(self._packed)
        self._hook = Hook(code.callback(), most_threads(code), None, None)

    def times(self, inputs, experts=None, ours=True):
        leaves = [self.weight, self.graph.leaf("F32", np.ascontiguousarray(inputs), self.width)]
        if experts is None:
            node = self.graph.node("mul_mat", *leaves)
        else:
            node = self.graph.node(
                "mul_mat_id", *leaves, self.graph.leaf("I32", experts, experts.shape[1])
            )
        result = self.graph.runner(node, self._hook if ours else id)().copy()
        assert self._hook.is_batch_invariant, "the node was left to ggml"
        return result[0] if experts is not None or inputs.ndim > 2 else result[0, 0]


@pytest.fixture
def bench(code):
    with Graph(most_threads(code)) as graph:
        yield lambda name, values: Bench(code, graph, name, values)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error(result, exact):
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("name", WEIGHT_TYPES)
def test_a_product_is_as_accurate_as_ggmls_and_the_same_in_any_batch(bench, name):
    weights, inputs = bench(name, noise(ROWS, COLUMNS)), noise(27, COLUMNS)
    whole, exact = weights.times(inputs), inputs @ weights.exact.T
    # Scales that are powers of two lose to ggml's on inputs without outliers, as these are.
    leeway = 1.35 if name in ("Q2_K", "Q4_K", "Q5_K") else 1.1
    assert error(whole, exact) < leeway * error(weights.times(inputs, ours=False), exact) + 1e-6
    for tokens in (1, 2, 3, 4, 5, 6, 8):
        assert np.array_equal(weights.times(inputs[-tokens:]), whole[-tokens:])


@pytest.mark.parametrize("name", [n for n in WEIGHT_TYPES if WEIGHT_TYPES[n].name[0] in "QIM"])
def test_the_largest_weights_and_activations_do_not_overflow(bench, name):
    signs = np.repeat([[1], [-1]], COLUMNS, axis=1).astype(np.float32)
    values = signs.copy()
    values[:, ::16] *= -1  # Types with a minimum would otherwise store only zeros.
    weights = bench(name, values)
    assert error(weights.times(signs), signs @ weights.exact.T) < 1e-4


@pytest.mark.parametrize("name", [n for n in WEIGHT_TYPES if type(WEIGHT_TYPES[n]) is Floating])
@pytest.mark.parametrize("columns", [1, 4, 72])
def test_a_matrix_of_floats_may_have_any_width(bench, name, columns):
    weights, inputs = bench(name, noise(5, columns)), noise(3, columns)
    assert error(weights.times(inputs), inputs @ weights.exact.T) < 0.01


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0", "BF16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_only_its_own_token(bench, name, bad):
    inputs = noise(3, COLUMNS)
    inputs[1, 40] = bad
    finite = np.isfinite(bench(name, noise(ROWS, COLUMNS)).times(inputs))
    assert finite.tolist() == [[each] * ROWS for each in (True, False, True)]


@pytest.mark.parametrize("name", ["Q4_K", "MXFP4"])
@pytest.mark.parametrize("inputs_per_token", [1, 3])
def test_each_token_goes_through_its_own_experts(bench, name, inputs_per_token):
    tokens, random = 30, np.random.default_rng(0)
    weights, inputs = bench(name, noise(5, ROWS, 256)), noise(tokens, inputs_per_token, 256)
    # Expert 0 gets every token, and expert 4 gets none.
    experts = np.array([[0, *random.permutation([1, 2, 3])[:2]] for _ in range(tokens)], np.int32)
    experts[7, 1] = -1
    exact = (weights.exact[experts] @ inputs[..., None])[..., 0] * (experts >= 0)[..., None]
    whole = weights.times(inputs, experts)
    assert error(whole, exact) < 0.01
    assert not whole[7, 1].any()
    assert np.array_equal(weights.times(inputs[3:4], experts[3:4]), whole[3:4])


def test_a_stack_of_matrices_is_spread_over_the_planes_of_the_activations(bench):
    weights, inputs = bench("Q8_0", noise(2, ROWS, 64)), noise(4, 3, 64)
    exact = inputs @ weights.exact.repeat(2, axis=0).swapaxes(1, 2)
    assert error(weights.times(inputs), exact) < 0.01
