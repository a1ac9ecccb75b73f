"""Tiles for quantised weights, which multiply them as bytes by activations rounded to bytes."""

from dataclasses import replace
from functools import reduce
from itertools import product
from typing import TypeAlias

from corral.backends.kernels.ir.control import Function
from corral.backends.kernels.ir.memory import load, store
from corral.backends.kernels.ir.types import F32, I8, I32
from corral.backends.kernels.ir.values import Value, const, fma, math, maximum, select
from corral.backends.kernels.isa import VECTORS, Isa
from corral.backends.kernels.matmul.panels import GROUP
from corral.backends.kernels.matmul.tiles import Fetch, Tiles, Totals
from corral.backends.kernels.weight_types import Block, Quantised, Run

_Cells: TypeAlias = dict[tuple[int, int], Value]
"""A value for each token and vector of rows."""
_SMALLEST_SCALE = 2.0**-60
"""The product of two such scales is still a normal float."""
_EXPONENT_BITS, _MANTISSA_BITS, _BITS_OF_ONE = 0x7F800000, 0x007FFFFF, 0x3F800000


class QuantisedTiles(Tiles):
    """A record is a group's activations as bytes, a sum for each run of them, and their scale.

    ggml gives K-quants one scale for 256 activations, which errs several times as much.
    """

    def __init__(self, isa: Isa, weights: Quantised) -> None:
        super().__init__(isa, weights)
        self._weights = weights
        self._runs = GROUP // weights.run
        self._zero = isa.byte_dot.zero(weights)
        self._scale_at = GROUP + 4 * self._runs
        self.step = weights.step
        self.record_size = self._scale_at + 4
        self.record_form = (weights.run, self._zero, weights.has_minimum, type(self))

    def convert(self, source: Value, count: Value, record: Value) -> None:
        size = self._weights.run
        runs = [load(F32[size], source + 4 * at) for at in range(0, GROUP, size)]
        peak = reduce(maximum, (math("fabs", run) for run in runs)).fold(maximum)
        # Adding zero times each value makes the scale NaN if any of them is not finite.
        scale = self._scale_for(peak) + (reduce(Value.__add__, runs) * 0).fold()
        store(record + self._scale_at, self._stored_scale(scale))
        inverse = select(scale > 1e-32, 1 / scale, 0)
        for index, run in enumerate(runs):
            whole = math("rint", run * inverse).to(I32)
            store(record + index * size, whole.to(I8))
            # A run's sum lets the tile apply the weights' minimum, or their zero, to it at once.
            total = whole.fold()
            store(record + (GROUP + 4 * index), self._stored_sum(total, scale))

    def _scale_for(self, peak: Value) -> Value:
        return peak / 127

    def _stored_scale(self, scale: Value) -> Value:
        return scale

    def _stored_sum(self, total: Value, scale: Value) -> Value:
        return (0 - total).to(F32) if self._weights.has_minimum else total * -self._zero

    def _add_step(
        self, totals: Totals, block: Value, step: Value, records: list[Value], fetch: Fetch
    ) -> None:
        weights, partial = self._weights, _Cells()
        for index in range(weights.step // weights.run):
            group, place = divmod(index, self._runs)
            own = [record + group * self.record_size for record in records]
            runs = [weights.read(each, step, index) for each in self._blocks(block)]
            self._add_run(totals, partial, runs, own, place, self._dots(runs, own, place, fetch))

    def _add_run(
        self,
        totals: Totals,
        partial: _Cells,
        runs: list[Run],
        records: list[Value],
        place: int,
        dots: _Cells,
    ) -> None:
        """`partial` holds the sums over a group's runs so far, before the activations' scale."""
        scales = [run.scale() for run in runs]
        minimums = [run.minimum() for run in runs if run.minimum]
        sums = self._broadcast(F32, records, GROUP + 4 * place)
        own_scales = self._broadcast(F32, records, self._scale_at)
        for token in range(len(records)):
            cells = [(token, vector) for vector in range(VECTORS)]
            for cell, scale in zip(cells, scales, strict=True):
                dot = dots[cell].to(F32)
                partial[cell] = fma(dot, scale, partial[cell]) if place else dot * scale
            if minimums:
                own_sum = next(sums)
                for cell, least in zip(cells, minimums, strict=True):
                    partial[cell] = fma(least, own_sum, partial[cell])
            if place == self._runs - 1:
                own_scale = next(own_scales)
                for cell in cells:
                    totals[cell].value = fma(partial[cell], own_scale, totals[cell].value)

    def _dots(self, runs: list[Run], records: list[Value], place: int, fetch: Fetch) -> _Cells:
        """Each token's integer product with one run of each vector, less the weights' zero."""
        weights, byte_dot = self._weights, self.isa.byte_dot
        starts = [const(I32[self.isa.lanes], 0)] * len(records)
        if self._zero:
            starts = list(self._broadcast(I32, records, GROUP + 4 * place))
        cells = product(range(len(records)), range(VECTORS))
        dots = {(token, vector): byte_dot(weights, starts[token]) for token, vector in cells}
        for quad, words in enumerate(zip(*(run.words for run in runs), strict=True)):
            fetch()
            prepared = [byte_dot.prepare(weights, word) for word in words]
            activations = self._broadcast(I32, records, place * weights.run + 4 * quad)
            for token, four in enumerate(activations):
                for vector in range(VECTORS):
                    dots[token, vector].add(prepared[vector], four)
        return {cell: dot.total for cell, dot in dots.items()}

    def unpacked(self) -> "tuple[QuantisedTiles, Function]":
        """Tiles for a panel with a byte for each weight and float scales, and what makes one.

        Where many tiles will read a panel, it is cheaper to unpack it once for them all.
        """
        isa, weights = self.isa, self._weights
        run_bytes = weights.run + 4 + 4 * weights.has_minimum

        def read(block: Block, step: Value, run: int) -> Run:
            start, scale_at = run * run_bytes, run * run_bytes + weights.run
            minimum = (lambda: block.word(scale_at + 4).view(F32)) if weights.has_minimum else None
            words = (block.word(at) for at in range(start, scale_at, 4))
            return Run(words, lambda: block.word(scale_at).view(F32), minimum)

        def unpack(panel: Value, target: Value, groups: Value) -> None:
            runs = weights.step // weights.run
            for index, block, step in self._steps(panel, groups):
                start = target + index * (runs * run_bytes * isa.panel_rows)
                for number, (vector, own) in product(range(runs), enumerate(self._blocks(block))):
                    run = weights.read(own, step, number)
                    fields = [*run.words, run.scale(), *([run.minimum()] if run.minimum else [])]
                    for at, value in enumerate(fields):
                        field = start + (number * run_bytes + 4 * at) * isa.panel_rows
                        store(field + 4 * isa.lanes * vector, value)

        size = run_bytes * self._runs
        plain = replace(weights, block_weights=GROUP, block_bytes=size, step=GROUP, read=read)
        return type(self)(isa, plain), Function(unpack)


class PowerOfTwoTiles(QuantisedTiles):
    """For K-quants with a minimum. A group's scale is a power of two, which saves a multiplication.

    It is applied by adding to the exponent of the weights' scale, on a unit that would be idle.
    That costs the activations half a bit, and they still err far less than ggml's.
    """

    def _scale_for(self, peak: Value) -> Value:
        """It is rounded up, so that no activation overflows its byte."""
        bits = maximum(peak / 127, const(F32, _SMALLEST_SCALE)).view(I32)
        return ((bits + _MANTISSA_BITS) & _EXPONENT_BITS).view(F32)

    def _stored_scale(self, scale: Value) -> Value:
        return scale.view(I32) - _BITS_OF_ONE

    def _stored_sum(self, total: Value, scale: Value) -> Value:
        """It is scaled already, and so carries a NaN, which an exponent cannot."""
        return (0 - total).to(F32) * scale

    def _add_run(
        self,
        totals: Totals,
        partial: _Cells,
        runs: list[Run],
        records: list[Value],
        place: int,
        dots: _Cells,
    ) -> None:
        # Zero has no exponent to add to.
        scales = [(run.scale() + _SMALLEST_SCALE).view(I32) for run in runs]
        minimums = [run.minimum() for run in runs if run.minimum]
        sums = self._broadcast(F32, records, GROUP + 4 * place)
        exponents = self._broadcast(I32, records, self._scale_at)
        for token, (own_sum, exponent) in enumerate(zip(sums, exponents, strict=True)):
            for vector, (scale, least) in enumerate(zip(scales, minimums, strict=True)):
                total, dot = totals[token, vector], dots[token, vector].to(F32)
                total.value = fma(dot, (scale + exponent).view(F32), total.value)
                total.value = fma(least, own_sum, total.value)
