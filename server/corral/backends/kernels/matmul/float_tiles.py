"""Tiles for weights in F32, F16 and BF16."""

from corral.backends.kernels.ir.memory import load_first, store
from corral.backends.kernels.ir.types import F32, I16, I32
from corral.backends.kernels.ir.values import Value, const, fma
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.matmul.panels import GROUP, PanelBlock
from corral.backends.kernels.matmul.tiles import Fetch, Tiles, Totals
from corral.backends.kernels.weight_types import Floating


class FloatTiles(Tiles):
    step = GROUP

    def __init__(self, isa: Isa, weights: Floating) -> None:
        super().__init__(isa, weights)
        self._name = weights.name
        self._pair_dot = isa.bf16_dot if weights.name == "BF16" else None
        self.record_size = GROUP * (2 if self._pair_dot else 4)
        self.record_form = (self.record_size,)

    def convert(self, source: Value, count: Value, record: Value) -> None:
        values = load_first(F32[GROUP], source, count)
        if self._pair_dot:
            bits = values.view(I32)
            values = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16)  # This rounds ties to even.
        store(record, values)

    def _add_step(
        self, totals: Totals, block: Value, step: Value, records: list[Value], fetch: Fetch
    ) -> None:
        blocks, dot = self._blocks(block), self._pair_dot
        # Each step has sums of its own, so that a lone token need not wait for the step before.
        sums = dict.fromkeys(totals, const(F32[self.isa.lanes], 0))
        for column in range(0, GROUP, 2 if dot else 1):
            if column % 4 == 0:
                fetch()
            weights = [self._column(block, column) for block in blocks]
            offset = column * self.record_size // GROUP
            activations = self._broadcast(I32 if dot else F32, records, offset)
            for token, activation in enumerate(activations):
                for vector, weight in enumerate(weights):
                    sums[token, vector] = (dot or fma)(weight, activation, sums[token, vector])
        for cell, total in totals.items():
            total.value += sums[cell]

    def _column(self, block: PanelBlock, column: int) -> Value:
        """One column's weights as float32 or, for the BF16 dot product, a pair of columns."""
        if self._pair_dot:
            return block.word(2 * column)
        if self._name == "F16":
            return block.half(2 * column)
        if self._name == "F32":
            return block.word(4 * column).view(F32)
        pair = block.word(column // 2 * 4)
        return (pair & 0xFFFF0000 if column % 2 else pair << 16).view(F32)
