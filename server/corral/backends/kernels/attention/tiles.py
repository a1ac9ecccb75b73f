"""One head of one block of KV cells, against a few queries, with a running softmax."""

import ctypes
from collections.abc import Iterator
from ctypes import c_float, c_int64, c_void_p
from functools import reduce
from math import inf
from typing import NamedTuple

from corral.backends.kernels.attention.plan import BLOCK_CELLS
from corral.backends.kernels.ir.control import Function, Variable, loop, when
from corral.backends.kernels.ir.elementary import LOG2_E, exp2, tanh
from corral.backends.kernels.ir.memory import (
    CACHE_LINE,
    Fields,
    load,
    load_here,
    prefetch,
    stack,
    store,
)
from corral.backends.kernels.ir.types import F16, F32, I8, I16, I32, I64
from corral.backends.kernels.ir.values import Value, const, fma, lanes_of, maximum, select
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.workspace import Node

KV_TYPES = ("F16", "Q8_0")
_LOWEST_SCORE = -1e30

_WIDTH = 4
"""A tile's row has this many vectors."""
_Q8_WEIGHTS, _Q8_BYTES = 32, 34


class HeadShape(NamedTuple):
    key_size: int
    value_size: int
    key_type: str
    value_type: str


class Query(ctypes.Structure):
    _fields_ = (("vector", c_void_p), ("state", c_void_p), ("seen_slots", c_int64))


class Source(ctypes.Structure):
    """Where one head of a block lies in the KV cache."""

    _fields_ = (
        ("cells", c_void_p),
        ("keys", c_void_p),
        ("values", c_void_p),
        ("key_stride", c_int64),
        ("value_stride", c_int64),
    )


class _RowFinder:
    def __init__(self, address: Value) -> None:
        source = Fields(Source, address)
        self._cells, self._keys, self._values = source["cells"], source["keys"], source["values"]
        self._key_stride, self._value_stride = source["key_stride"], source["value_stride"]

    def key(self, slot: Value) -> Value:
        return self._keys + self._cell(slot) * self._key_stride

    def value(self, slot: Value) -> Value:
        return self._values + self._cell(slot) * self._value_stride

    def _cell(self, slot: Value) -> Value:
        return load(I32, self._cells + 4 * slot).to(I64)


class Staged(ctypes.Structure):
    """One head of a block as float16, with its keys transposed, and how to score it."""

    _fields_ = (
        ("keys", c_void_p),
        ("values", c_void_p),
        ("upcoming", c_void_p),  # The `Source` of the head that is staged next.
        ("first_slot", c_int64),
        ("stop_slot", c_int64),
        ("scale", c_float),
        ("soft_cap", c_float),
    )


class AttentionTiles:
    """A query's state is its weighted values, the sum of its weights, and its highest score."""

    def __init__(self, isa: Isa, shape: HeadShape) -> None:
        self._isa, self._shape = isa, shape
        self._floats = F32[isa.lanes]
        self.key_size, self.value_size = (-(-size // 32) * 32 for size in shape[:2])
        """They are padded to whole blocks of Q8_0, which are whole vectors too."""
        self._total_at = 4 * self.value_size
        self._peak_at = self._total_at + self._floats.size
        self.state_size = self._peak_at + self._floats.size

    def start(self, state: Value) -> None:
        for at in loop(0, self._peak_at, self._floats.size):
            store(state + at, 0, self._floats)
        store(state + self._peak_at, _LOWEST_SCORE, self._floats)

    def finish(self, state: Value, sinks: Node, head: Value, target: Value) -> None:
        """Write a query's result."""
        floats, size = self._floats, self._shape.value_size
        total, fade = Variable(load(floats, state + self._total_at).fold()), Variable(const(F32, 1))
        with when(sinks.address != 0):  # A sink is one more score, which has no value.
            sink = load(F32, sinks.data + 4 * head) * LOG2_E
            old_peak = load(F32, state + self._peak_at)
            peak = maximum(old_peak, sink)
            fade.value = exp2(old_peak - peak)
            total.value = total.value * fade.value + exp2(sink - peak)
        factor = select(total.value == 0, 0, fade.value / total.value)
        for start, count in _pieces(size, floats.lanes):
            store(target + 4 * start, load(F32[count], state + 4 * start) * factor)

    def stage(self) -> Function:
        """It copies the head that `source` names, and meanwhile prefetches the upcoming keys.

        The tiles prefetch the upcoming values, so that memory is kept busy while they compute.
        """
        lanes, shape = self._isa.lanes, self._shape

        def body(staged_at: Value, source_at: Value) -> None:
            staged = Fields(Staged, staged_at)
            keys, values = staged["keys"], staged["values"]
            source, upcoming = _RowFinder(source_at), _RowFinder(staged["upcoming"])
            for first in loop(staged["first_slot"] & -lanes, staged["stop_slot"], lanes):
                rows = [source.key(first + lane) for lane in range(lanes)]
                self._stage_keys(rows, keys + 2 * first * self.key_size)
                for slot in loop(first, first + lanes):
                    # A head's rows lie too far apart for the CPU to prefetch them by itself.
                    _prefetch(shape.key_type, upcoming.key(slot), 0, shape.key_size)
                    row = source.value(slot)
                    for start, count in _pieces(shape.value_size, _Q8_WEIGHTS):
                        halves = _halves(shape.value_type, row, start, count, _Q8_WEIGHTS)
                        store(values + 2 * (slot * self.value_size + start), halves)

        return Function(body)

    def _stage_keys(self, rows: list[Value], target: Value) -> None:
        """Keys are transposed in pairs of halves, which takes half as many shuffles."""
        lanes, kind = self._isa.lanes, self._shape.key_type
        evens_then_odds = [*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)]
        for start, count in _pieces(self._shape.key_size, 2 * lanes):
            pairs = [_halves(kind, row, start, count, 2 * lanes).view(I32) for row in rows]
            for index, column in enumerate(_transposed(pairs)):
                place = target + 2 * lanes * (start + 2 * index)
                store(place, column.view(I16).shuffle(evens_then_odds))

    def tile(self, count: int) -> Function:
        def body(staged_at: Value, queries_at: Value) -> None:
            staged = Fields(Staged, staged_at)
            queries = [Fields(Query, queries_at).next(index) for index in range(count)]
            weights = [stack(4 * BLOCK_CELLS) for _ in queries]
            self._score(staged, [query["vector"] for query in queries], weights)
            with when(staged["soft_cap"] != 0):
                for row in weights:
                    for at in loop(row, row + 4 * BLOCK_CELLS, self._floats.size):
                        store(at, tanh(load(self._floats, at)) * staged["soft_cap"])
            fades = [self._soften(query, row) for query, row in zip(queries, weights, strict=True)]
            self._add_values(staged, [query["state"] for query in queries], fades, weights)

        return Function(body)

    def _score(self, staged: Fields, vectors: list[Value], scores: list[Value]) -> None:
        lanes, width, keys = self._isa.lanes, _WIDTH * self._isa.lanes, staged["keys"]
        for first in loop(staged["first_slot"] & -width, staged["stop_slot"], width):
            sums = [[Variable(const(self._floats, 0)) for _ in range(_WIDTH)] for _ in vectors]
            columns = [keys + 2 * self.key_size * (first + lanes * each) for each in range(_WIDTH)]
            for start in loop(0, self._shape.key_size, 4):
                for offset in range(4):
                    self._add_products(sums, vectors, start + offset, columns, lanes)
            for row, totals in zip(scores, sums, strict=True):
                for each, total in enumerate(totals):
                    store(row + 4 * (first + lanes * each), total.value * staged["scale"])

    def _soften(self, query: Fields, row: Value) -> Value:
        """Turn scores into weights. Returns what the earlier weights must be multiplied by."""
        lanes, state = self._isa.lanes, query["state"]
        scores = []
        for slot in range(0, BLOCK_CELLS, lanes):
            seen = lanes_of(query["seen_slots"] >> slot, max(lanes, 8)).resized(lanes)
            scores.append(select(seen, load(self._floats, row + 4 * slot), -inf))
        old_peak = load(self._floats, state + self._peak_at)
        peak = maximum(old_peak, reduce(maximum, scores).fold(maximum))
        fade = exp2(old_peak - peak)
        total = load(self._floats, state + self._total_at) * fade
        for index, score in enumerate(scores):
            store(row + index * self._floats.size, weight := exp2(score - peak))
            total += weight
        store(state + self._peak_at, peak)
        store(state + self._total_at, total)
        return fade

    def _add_values(
        self, staged: Fields, states: list[Value], fades: list[Value], weights: list[Value]
    ) -> None:
        lanes, values = self._isa.lanes, staged["values"]
        upcoming = _RowFinder(staged["upcoming"])
        for start, count in _pieces(self.value_size, _WIDTH * lanes):
            places = [start + each for each in range(0, count, lanes)]
            sums = [
                [Variable(load(self._floats, state + 4 * at) * fade) for at in places]
                for state, fade in zip(states, fades, strict=True)
            ]
            columns = [values + 2 * at for at in places]
            for slot in loop(staged["first_slot"] & -2, staged["stop_slot"], 2):
                for offset in range(2):
                    _prefetch(self._shape.value_type, upcoming.value(slot + offset), start, count)
                    self._add_products(sums, weights, slot + offset, columns, self.value_size)
            for state, totals in zip(states, sums, strict=True):
                for at, total in zip(places, totals, strict=True):
                    store(state + 4 * at, total.value)

    def _add_products(
        self,
        sums: list[list[Variable]],
        rows: list[Value],
        index: Value,
        columns: list[Value],
        stride: int,
    ) -> None:
        """sums[r][c] += rows[r][index] * columns[c][index]. A column's entries are vectors."""
        lanes = self._isa.lanes
        vectors = [load_here(F16[lanes], each + index * (2 * stride)).to(F32) for each in columns]
        for totals, row in zip(sums, rows, strict=True):
            scalar = load_here(F32, row + 4 * index).splat(lanes)
            for total, vector in zip(totals, vectors, strict=True):
                total.value = fma(scalar, vector, total.value)


def _pieces(size: int, piece: int) -> Iterator[tuple[Value, int]]:
    """A loop over the whole pieces of so many things, and then the rest: each start and size."""
    whole = size - size % piece
    for start in loop(0, whole, piece) if whole else ():
        yield start, piece
    if size % piece:
        yield const(I64, whole), size % piece


def _prefetch(kv_type: str, row: Value, start: Value | int, count: int) -> None:
    """`count` of a head's elements."""
    block_bytes = 2 * _Q8_WEIGHTS if kv_type == "F16" else _Q8_BYTES
    first = row + start * block_bytes // _Q8_WEIGHTS
    for offset in range(0, count * block_bytes // _Q8_WEIGHTS, CACHE_LINE):
        prefetch(first + offset, into_l1=False)


def _halves(kv_type: str, row: Value, start: Value, count: int, lanes: int) -> Value:
    """`count` of a head's elements as float16, with zeros after them."""
    if kv_type == "F16":
        return load(I16[count], row + 2 * start).resized(lanes)
    block = row + start // _Q8_WEIGHTS * _Q8_BYTES
    values = load(I8[count], block + 2 + start % _Q8_WEIGHTS).to(F32) * load(F16, block).to(F32)
    return values.to(F16).view(I16[count]).resized(lanes)


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps the off-diagonal squares of twice the size of the last."""
    lanes, rows, step = len(rows), list(rows), 1
    while step < lanes:
        firsts = [lanes + n - step if n & step else n for n in range(lanes)]
        seconds = [n + step for n in firsts]
        for upper in (index for index in range(lanes) if not index & step):
            top, bottom = rows[upper], rows[upper + step]
            rows[upper] = top.shuffle(firsts, bottom)
            rows[upper + step] = top.shuffle(seconds, bottom)
        step *= 2
    return rows
