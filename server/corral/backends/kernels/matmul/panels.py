"""The layout in which the kernels keep a weight matrix.

A panel is a few rows. It holds the file's own blocks, but with each field of all its rows side
by side, so that one vector load gives that field with a row in each lane. Activations are then
broadcast, nothing is summed across lanes, and one unpacking of the weights serves many tokens.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corral.backends.kernels.ir.memory import load_here
from corral.backends.kernels.ir.types import F16, F32, I32, Type
from corral.backends.kernels.ir.values import Operand, Value
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.weight_types import Floating, Quantised, WeightType

GROUP = 32
"""Columns are taken in groups of this many. A matrix of floats is padded to a whole number."""


class BlockShape(NamedTuple):
    weights: int
    size: int
    narrow_fields: dict[int, int]
    """The size of the field at each offset that is not read in words."""

    @classmethod
    def of(cls, weights: WeightType) -> "BlockShape":
        if isinstance(weights, Quantised):
            return cls(weights.block_weights, weights.block_bytes, dict(weights.narrow_fields))
        return cls(GROUP, GROUP * weights.width, _float_fields(weights))

    def row_bytes(self, columns: int) -> int:
        return -(-columns // self.weights) * self.size


def _float_fields(weights: Floating) -> dict[int, int]:
    """BF16 stays in pairs, as its dot product takes them. F16 is converted a field at a time."""
    return dict.fromkeys(range(0, 2 * GROUP, 2), 2) if weights.name == "F16" else {}


class PanelBlock:
    """One vector's rows of the block at `address`, as `weight_types.Block`."""

    def __init__(self, isa: Isa, shape: BlockShape, address: Value, vector: int) -> None:
        self._isa = isa
        self._shape = shape
        self._address = address
        self._first_row = vector * isa.lanes
        self.look_up = isa.look_up

    def word(self, offset: Operand) -> Value:
        return self._field(I32, offset)

    def integer(self, offset: int) -> Value:
        narrow = Type(8 * self._shape.narrow_fields[offset])
        return self._field(narrow, offset).to(I32, signed=False)

    def half(self, offset: int) -> Value:
        return self._field(F16, offset).to(F32)

    def _field(self, scalar: Type, offset: Operand) -> Value:
        place = offset * self._isa.panel_rows + self._first_row * scalar.size
        return load_here(scalar[self._isa.lanes], self._address + place)


def packed_size(weights: WeightType, isa: Isa, rows: int, columns: int) -> int:
    return -(-rows // isa.panel_rows) * isa.panel_rows * BlockShape.of(weights).row_bytes(columns)


def pack(weights: WeightType, isa: Isa, rows: NDArray[np.uint8], target: NDArray[np.uint8]) -> None:
    """Lay a matrix's rows of bytes out as panels, with rows and columns of zeros to fill up."""
    shape, height = BlockShape.of(weights), isa.panel_rows
    if any(padding := (-len(rows) % height, -rows.shape[1] % shape.size)):
        rows = np.pad(rows, [(0, each) for each in padding])
    blocks = rows.reshape(-1, height, rows.shape[1] // shape.size, shape.size).swapaxes(1, 2)
    target = target.reshape(*blocks.shape[:2], shape.size * height)
    for start, stop, width in _spans(shape):
        fields = target[..., start * height : stop * height].view(f"u{width}")
        fields.shape = (*blocks.shape[:2], -1, height)
        fields[...] = blocks[..., start:stop].view(f"u{width}").swapaxes(2, 3)


def _spans(shape: BlockShape) -> list[tuple[int, int, int]]:
    """Where each stretch of fields of one width starts and stops, and that width."""
    starts, offset = list[tuple[int, int]](), 0
    while offset < shape.size:
        width = shape.narrow_fields.get(offset, 4)
        starts += [] if starts and starts[-1][1] == width else [(offset, width)]
        offset += width
    return [(start, stop, width) for (start, width), (stop, _) in pairwise([*starts, (offset, 0)])]
