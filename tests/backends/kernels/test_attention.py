import numpy as np
import pytest

from corral.backends.kernels.attention.tiles import HeadShape
from corral.backends.kernels.hook import Hook
from corral.backends.llama.ggml import INPUT_FLAG, type_number
from corral.backends.llama.graph import Graph, ggml, stored_as
from corral.backends.llama.tensors import Table
from tests.backends.kernels.emulation import most_threads

pytestmark = pytest.mark.thorough

PLAIN = HeadShape(64, 64, "F16", "F16")


def attend(code, shape, mask, *, heads=6, kv_heads=2, soft_cap=0.0, has_sinks=False, size=None):
    """The kernel's result, that of the formula, and whether the kernel took the node."""
    random, (tokens, cells) = np.random.default_rng(0), size or mask.shape
    kernel, scale = code.attention(shape), shape.key_size**-0.5
    hook = Hook(code.callback(), most_threads(code), None, lambda _: kernel)
    queries = 2 * random.standard_normal((heads, tokens, shape.key_size), np.float32)
    sinks = 3 * random.standard_normal(heads, np.float32)
    with Graph(most_threads(code)) as graph:

        def cache(kind, width):
            stored = stored_as(kind, random.standard_normal((kv_heads, cells, width), np.float32))
            exact = Table(stored, type_number(kind), width).rows(np.arange(kv_heads * cells))
            exact = exact.reshape(kv_heads, cells, width).repeat(heads // kv_heads, axis=0)
            return graph.leaf(kind, stored, width), exact.astype(float)

        key_leaf, keys = cache(shape.key_type, shape.key_size)
        value_leaf, values = cache(shape.value_type, shape.value_size)
        mask_leaf = None if mask is None else graph.leaf("F16", mask.astype(np.float16), cells)
        if mask_leaf:
            mask_leaf.flags |= INPUT_FLAG
        leaves = graph.leaf("F32", queries, shape.key_size), key_leaf, value_leaf, mask_leaf
        node = graph.node("flash_attn_ext", *leaves, scale, 0.0, soft_cap)
        if has_sinks:
            ggml("flash_attn_ext_add_sinks", node, graph.leaf("F32", sinks, heads))
        result = graph.runner(node, hook)()[0].swapaxes(0, 1).copy()

    scores = queries @ keys.swapaxes(1, 2) * scale
    scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
    weights = np.exp(scores + (0 if mask is None else mask))
    total = weights.sum(axis=2, keepdims=True) + has_sinks * np.exp(sinks)[:, None, None]
    return result, weights @ values / np.maximum(total, 1e-300), hook.is_batch_invariant


def assert_right(code, shape, mask, within=2e-4, **options):
    result, exact, was_taken = attend(code, shape, mask, **options)
    assert was_taken
    assert np.abs(result - exact).max() < within


def where(visible):
    return np.where(visible, 0, -np.inf)


def scattered(tokens, cells):
    return where(np.random.default_rng(0).random((tokens, cells)) < 0.7)


@pytest.mark.parametrize(
    "shape",
    [PLAIN, HeadShape(72, 72, "F16", "F16"), HeadShape(192, 128, "Q8_0", "Q8_0")],
    ids=str,
)
@pytest.mark.parametrize(("tokens", "heads", "kv_heads"), [(1, 6, 2), (5, 1, 1), (9, 4, 4)])
def test_heads_of_any_shape(code, shape, tokens, heads, kv_heads):
    within = 2e-4 if shape.key_type == "F16" else 5e-3  # Q8_0 is staged as float16.
    assert_right(code, shape, scattered(tokens, 150), within, heads=heads, kv_heads=kv_heads)


@pytest.mark.parametrize("options", [{"soft_cap": 2.0}, {"has_sinks": True}], ids=str)
def test_soft_caps_and_sinks(code, options):
    assert_right(code, PLAIN, scattered(3, 100), **options)


def test_a_causal_window_over_more_tokens_than_a_unit_holds(code):
    distance = np.arange(70)[:, None] + 80 - np.arange(150)
    assert_right(code, PLAIN, where((distance >= 0) & (distance < 75)), heads=2)


def test_packed_inputs_that_each_see_themselves(code):
    inputs = np.repeat(np.arange(4), [3, 1, 66, 5])
    assert_right(code, PLAIN, where(inputs[:, None] == inputs), heads=2)


def test_a_picture_has_no_mask(code):
    assert_right(code, PLAIN, None, size=(20, 70))


def test_a_token_that_sees_nothing_gives_zeros(code):
    assert_right(code, PLAIN, where(np.arange(3)[:, None] % 2 * np.ones(10)))


def test_a_mask_that_biases_scores_is_left_to_ggml(code):
    result, exact, was_taken = attend(code, PLAIN, scattered(3, 100) - np.arange(100) / 16)
    assert not was_taken
    assert np.abs(result - exact).max() < 0.02
