"""Trying each kernel against ggml's own on this machine, before a model depends on it.

A trial runs on one thread and keeps the fastest of several runs, so a busy machine hardly sways it.
Each function returns its kernel, or raises `TrialFailed`.
"""

import ctypes
import time
from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from corral.backends.kernels.attention.tiles import HeadShape
from corral.backends.kernels.hook import Hook
from corral.backends.kernels.machine_code import MachineCode
from corral.backends.kernels.packing import Packer
from corral.backends.kernels.weight_types import WeightType
from corral.backends.kernels.workspace import Kernel, PackedWeight
from corral.backends.llama.batch import Floats
from corral.backends.llama.ggml import INPUT_FLAG, Tensor
from corral.backends.llama.graph import Graph, stored_as

_TIMED_TOKENS = (1, 8, 64)
"""These stand for one stream, a few streams, and a prompt."""
_RUNS = 3
_ATTEMPTS = 5
_MOST_DIFFERENCE = 0.03
"""Both sides round activations to 8 bits, each in its own way, which accounts for under 1%."""
_MOST_SLOWDOWN = 1.15
"""This allows for noise, so that a kernel that is as fast as ggml's is not dropped by chance."""
_ROWS, _DISTINCT_ROWS, _COLUMNS = 1024, 64, 1024
_HEADS, _KV_HEADS, _CELLS = 8, 2, 256


class TrialFailed(Exception):
    """The message says what is wrong with the kernel."""


class _Race(NamedTuple):
    ours: Callable[[], Floats]
    ggml: list[Callable[[], Floats]]
    """ggml's plain kernel, and then any that it has for repacked weights."""


def try_matmul(code: MachineCode, kind: WeightType) -> Kernel:
    # ggml quantises slowly, so a few rows are repeated.
    distinct = stored_as(kind.name, _noise(_DISTINCT_ROWS, _COLUMNS))
    stored = np.tile(distinct, (_ROWS // _DISTINCT_ROWS, 1))
    kernel, activations = code.matmul(kind), _noise(max(_TIMED_TOKENS), _COLUMNS)
    with Graph() as graph:
        ours = graph.leaf(kind.name, stored, _COLUMNS)
        panels = Packer(code.isa, threads=1).pack(ours, kind)
        packed = PackedWeight(ctypes.addressof(kernel), panels.ctypes.data)
        ours.attachment = ctypes.addressof(packed)
        buffer_types = sorted({0, graph.repacking_buffer_type(kind.name)})
        theirs = [graph.leaf(kind.name, stored, _COLUMNS, each) for each in buffer_types]
        hook = Hook(code.callback(), 1, lambda _: None, lambda _: None)

        def race(tokens: int) -> _Race:
            inputs = graph.leaf("F32", activations[:tokens], _COLUMNS)
            rivals = [graph.runner(graph.node("mul_mat", each, inputs)) for each in theirs]
            return _Race(graph.runner(graph.node("mul_mat", ours, inputs), hook), rivals)

        _judge(race, code.isa.tokens)
    return kernel


def try_attention(code: MachineCode, shape: HeadShape) -> Kernel:
    kernel = code.attention(shape)
    with Graph() as graph:

        def cache(kind: str, size: int) -> Tensor:
            return graph.leaf(kind, stored_as(kind, _noise(_KV_HEADS, _CELLS, size)), size)

        keys = cache(shape.key_type, shape.key_size)
        values = cache(shape.value_type, shape.value_size)
        hook = Hook(code.callback(), 1, lambda _: None, lambda _: kernel)

        def race(tokens: int) -> _Race:
            queries = graph.leaf("F32", _noise(_HEADS, tokens, shape.key_size), shape.key_size)
            causal = np.triu(np.full((tokens, _CELLS), -np.inf, np.float16), _CELLS - tokens + 1)
            mask = graph.leaf("F16", causal, _CELLS)
            mask.flags |= INPUT_FLAG

            def node() -> Tensor:
                scale = shape.key_size**-0.5
                return graph.node("flash_attn_ext", queries, keys, values, mask, scale, 0.0, 0.0)

            return _Race(graph.runner(node(), hook), [graph.runner(node())])

        _judge(race, code.isa.queries)
    return kernel


def try_gelu(code: MachineCode) -> Kernel:
    kernel = code.gelu()
    with Graph() as graph:
        hook = Hook(code.callback(), 1, lambda _: None, lambda _: kernel)

        def race(tokens: int) -> _Race:
            inputs = graph.leaf("F32", _noise(tokens, _COLUMNS), _COLUMNS)
            ours, theirs = (graph.node("gelu", inputs) for _ in range(2))
            return _Race(graph.runner(ours, hook), [graph.runner(theirs)])

        _judge(race, largest_tile=1)
    return kernel


def _judge(race: Callable[[int], _Race], largest_tile: int) -> None:
    """Each size of tile is code of its own, and so each is checked."""
    races = {tokens: race(tokens) for tokens in (*range(1, largest_tile + 1), *_TIMED_TOKENS)}
    for tokens, (ours, (plain, *_)) in races.items():
        expected = plain()
        difference = np.linalg.norm(ours() - expected) / np.linalg.norm(expected)
        if not difference <= _MOST_DIFFERENCE:
            raise TrialFailed(f"its result for {tokens} tokens is {difference:.0%} off")
    timed = [races[tokens] for tokens in _TIMED_TOKENS]
    for _ in range(_ATTEMPTS):
        slowdown = max(
            geometric_mean(_seconds(each.ours) / _seconds(each.ggml[rival]) for each in timed)
            for rival in range(len(timed[0].ggml))
        )
        if slowdown <= _MOST_SLOWDOWN:
            return
    raise TrialFailed(f"it takes {slowdown:.1f} times as long")


def _seconds(run: Callable[[], Floats]) -> float:
    times = [time.perf_counter()]
    for _ in range(_RUNS):
        run()
        times.append(time.perf_counter())
    return float(np.diff(times).min())


def _noise(*shape: int) -> Floats:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)
