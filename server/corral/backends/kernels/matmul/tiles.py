"""One panel of weights times a few tokens, for any weight type and instruction set.

Each output is summed in the same order however many tokens share its tile, which is why a
token's logits do not depend on its batch.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import product
from math import ceil
from typing import TypeAlias

from corral.backends.kernels.ir.control import Function, Variable, loop
from corral.backends.kernels.ir.memory import (
    CACHE_LINE,
    Fields,
    load_here,
    prefetch,
    store_first,
)
from corral.backends.kernels.ir.types import F32, Type
from corral.backends.kernels.ir.values import Value, const
from corral.backends.kernels.isa import VECTORS, Isa
from corral.backends.kernels.matmul.panels import GROUP, BlockShape, PanelBlock
from corral.backends.kernels.weight_types import WeightType

Totals: TypeAlias = dict[tuple[int, int], Variable]
"""A tile's running sums, by token and vector of rows."""
Fetch: TypeAlias = Callable[[], None]


class Row(ctypes.Structure):
    """One token's place in a product."""

    _fields_ = (("activations", ctypes.c_void_p), ("output", ctypes.c_void_p))


class Tiles(ABC):
    """It emits the code that depends on the weight type."""

    record_size: int
    """The bytes of one token's group of activations, in the form that the tiles read."""
    record_form: tuple[object, ...]
    """It is equal for two weight types that read activations in the same form."""
    step: int
    """The columns that one turn of a tile's loop takes."""

    def __init__(self, isa: Isa, weights: WeightType) -> None:
        self.isa = isa
        self.shape = BlockShape.of(weights)

    @abstractmethod
    def convert(self, source: Value, count: Value, record: Value) -> None:
        """Write the record of one group of activations, of which `count` exist."""

    @abstractmethod
    def _add_step(
        self, totals: Totals, block: Value, step: Value, records: list[Value], fetch: Fetch
    ) -> None:
        """Add one step's products. `fetch` is called once for every four columns."""

    def tile(self, tokens: int, fetched: BlockShape) -> Function:
        """While it works, it prefetches a panel in the layout `fetched`, or a share of one."""
        isa, quads = self.isa, self.step // 4
        step_bytes = fetched.size * self.step * isa.panel_rows / fetched.weights
        lines = ceil(step_bytes / CACHE_LINE)

        def body(
            panel: Value,
            rows: Value,
            groups: Value,
            first_output: Value,
            outputs: Value,
            upcoming: Value,
            sharers: Value,
        ) -> None:
            """So many `sharers`, this tile among them, each prefetch a part from `upcoming` on."""
            own = [Fields(Row, rows).next(token) for token in range(tokens)]
            activations = [row["activations"] for row in own]
            cells = list(product(range(tokens), range(VECTORS)))
            totals = {cell: Variable(const(F32[isa.lanes], 0)) for cell in cells}
            # The prefetches are spread evenly over the step, since a burst of them would stall.
            ahead, pace = Variable(upcoming), (sharers + ceil(step_bytes / lines) - 1) // sharers
            due = iter((quad + 1) * lines // quads - quad * lines // quads for quad in range(quads))

            def fetch() -> None:
                for _ in range(next(due)):
                    prefetch(ahead.value)
                    ahead.value += pace

            for index, block, step in self._steps(panel, groups):
                offset = index * (self.step // GROUP * self.record_size)
                self._add_step(totals, block, step, [each + offset for each in activations], fetch)
            for token, vector in cells:
                first, total = first_output + vector * isa.lanes, totals[token, vector].value
                store_first(own[token]["output"] + 4 * first, total, outputs - first)

        return Function(body)

    def _steps(self, panel: Value, groups: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop along a panel, giving each step's number, its block, and its number in that."""
        steps, block_size = self.shape.weights // self.step, self.shape.size * self.isa.panel_rows
        for index in loop(0, groups // (self.step // GROUP)):
            yield index, panel + index // steps * block_size, index % steps

    def _blocks(self, address: Value) -> list[PanelBlock]:
        return [PanelBlock(self.isa, self.shape, address, vector) for vector in range(VECTORS)]

    def _broadcast(self, scalar: Type, records: list[Value], offset: int) -> Iterator[Value]:
        """One field of each token's record, read only when it is needed."""
        return (load_here(scalar, record + offset).splat(self.isa.lanes) for record in records)
