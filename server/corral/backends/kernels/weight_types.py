"""ggml's weight types, each as a reader of its blocks.

A reader gets one block of each of several rows, with a row in each lane, and so is written as if
for one row. It is asked for one run of weights that share a scale. `step` counts through the
block at run time, and `run` through the step as the code is emitted.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from corral.backends.kernels.ir.types import F32, I32
from corral.backends.kernels.ir.values import Operand, Value, select

EACH_BYTE = 0x01010101
_NIBBLES = 15 * EACH_BYTE


class Block(Protocol):
    """Offsets are in bytes, as in ggml's own struct."""

    def word(self, offset: Operand) -> Value:
        """Four bytes."""

    def integer(self, offset: int) -> Value:
        """A narrow field, as an unsigned number."""

    def half(self, offset: int) -> Value:
        """A narrow field that is a float16, as a float32."""

    def look_up(self, table: tuple[int, ...], indices: Value) -> Value:
        """Each byte, which must be below 16, replaced by its entry."""


class Run(NamedTuple):
    """A weight is `scale * (its byte - the type's zero) - minimum`.

    All three are lazy, since what is emitted early holds a register until it is used.
    """

    words: Iterable[Value]
    """The weights, four in each word."""
    scale: Callable[[], Value]
    minimum: Callable[[], Value] | None = None


@dataclass(frozen=True)
class Floating:
    name: str
    width: int
    """The bytes of one weight."""


@dataclass(frozen=True)
class Quantised:
    name: str
    block_weights: int
    block_bytes: int
    narrow_fields: tuple[tuple[int, int], ...]
    """The offset and size of each field of one or two bytes. All else is read in words."""
    read: Callable[[Block, Value, int], Run] = field(repr=False)
    largest: int
    """The greatest magnitude of a weight's byte."""
    zero: int = 0
    is_signed: bool = False
    has_minimum: bool = False
    run: int = 32
    """How many weights share a scale."""
    step: int = 32
    """How many weights it takes for the reader's pattern of shifts to repeat."""


WeightType: TypeAlias = Floating | Quantised


def _nibbles(block: Block, offset: Operand) -> Iterable[Value]:
    """32 weights in 16 bytes: the low halves, then the high halves."""
    return (block.word(offset + 4 * (i % 4)) >> 4 * (i // 4) & _NIBBLES for i in range(8))


def _five_bits(block: Block, offset: int) -> Iterable[Value]:
    """A word of fifth bits, then the nibbles. The product spreads four bits over four bytes."""
    for i, low in enumerate(_nibbles(block, offset + 4)):
        yield low | (block.word(offset) >> 4 * i & 15) * 0x02040810 & 16 * EACH_BYTE


def _q4_0(block: Block, step: Value, run: int) -> Run:
    return Run(_nibbles(block, 2), lambda: block.half(0))


def _q4_1(block: Block, step: Value, run: int) -> Run:
    return Run(_nibbles(block, 4), lambda: block.half(0), lambda: 0 - block.half(2))


def _q5_0(block: Block, step: Value, run: int) -> Run:
    return Run(_five_bits(block, 2), lambda: block.half(0))


def _q5_1(block: Block, step: Value, run: int) -> Run:
    return Run(_five_bits(block, 4), lambda: block.half(0), lambda: 0 - block.half(2))


def _q8_0(block: Block, step: Value, run: int) -> Run:
    return Run((block.word(2 + 4 * i) for i in range(8)), lambda: block.half(0))


def _two_bits(block: Block, offset: Value, run: int) -> Iterable[Value]:
    """128 weights in 32 bytes, of which each pair of runs has two bits."""
    words = (block.word(offset + 16 * (run % 2) + 4 * i) for i in range(4))
    return (word >> 2 * (run // 2) & 3 * EACH_BYTE for word in words)


def _q2_k(block: Block, step: Value, run: int) -> Run:
    def nibble(which: int) -> Value:
        return (block.word(8 * step + run // 4 * 4) >> 8 * (run % 4) + 4 * which & 15).to(F32)

    words = _two_bits(block, 16 + 32 * step, run)
    return Run(words, lambda: block.half(80) * nibble(0), lambda: block.half(82) * nibble(1))


def _q3_k(block: Block, step: Value, run: int) -> Run:
    def third_bit(i: int) -> Value:
        bits = block.word(16 * (run % 2) + 4 * i) >> (4 * step + run // 2).to(I32)
        return (bits & EACH_BYTE) << 2

    def scale() -> Value:
        shift = (4 * step + 8 * (run % 4)).to(I32)
        low = block.word(96 + run // 4 * 4) >> shift & 15
        high = block.word(104) >> shift + 2 * (run // 4) & 3
        return block.half(108) * ((low | high << 4) - 32).to(F32)

    lows = _two_bits(block, 32 + 32 * step, run)
    return Run((low | third_bit(i) for i, low in enumerate(lows)), scale)


def _with_six_bit_scales(block: Block, step: Value, run: int, words: Iterable[Value]) -> Run:
    """The first four runs have their six bits together. The others' are split over two bytes."""
    early, shift = step < 2, (step % 2 * 16 + 8 * run).to(I32)

    def six_bits(which: int) -> Value:
        low = block.word(select(early, 4 + 4 * which, 12))
        low >>= select(early, shift, shift + 4 * which)
        high = block.word(4 + 4 * which) >> select(early, shift, shift + 2)
        return (low & 15 | high & 48).to(F32)

    return Run(words, lambda: block.half(0) * six_bits(0), lambda: block.half(2) * six_bits(1))


def _wide_nibbles(block: Block, offset: Value, run: int) -> Iterable[Value]:
    """64 weights in 32 bytes: a run in the low halves, and a run in the high halves."""
    return (block.word(offset + 4 * i) >> 4 * run & _NIBBLES for i in range(8))


def _q4_k(block: Block, step: Value, run: int) -> Run:
    return _with_six_bit_scales(block, step, run, _wide_nibbles(block, 16 + 32 * step, run))


def _q5_k(block: Block, step: Value, run: int) -> Run:
    lows, bit = _wide_nibbles(block, 48 + 32 * step, run), (2 * step + run).to(I32)
    words = (low | (block.word(16 + 4 * i) >> bit & EACH_BYTE) << 4 for i, low in enumerate(lows))
    return _with_six_bit_scales(block, step, run, words)


def _q6_k(block: Block, step: Value, run: int) -> Run:
    quarter, first = run // 2, run % 2 * 16

    def word(at: int) -> Value:
        low = block.word(64 * step + (32 * (quarter % 2) + at)) >> 4 * (quarter // 2) & _NIBBLES
        high = block.word(32 * step + (128 + at))
        return low | (high >> 2 if quarter == 3 else high << 4 - 2 * quarter) & 48 * EACH_BYTE

    def scale() -> Value:
        topmost = block.word(8 * step + (192 + run // 4 * 4)) << 24 - 8 * (run % 4)
        return block.half(208) * topmost.signed_shift(24).to(F32)

    return Run((word(first + 4 * i) for i in range(4)), scale)


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_ZERO = 12
_FP4_LEVELS = tuple(_FP4_ZERO + sign * n for sign in (1, -1) for n in (0, 1, 2, 3, 4, 6, 8, 12))
"""Twice the values of E2M1, so that they are whole."""


def _iq4_nl(block: Block, step: Value, run: int) -> Run:
    return Run((block.look_up(_IQ4_LEVELS, w) for w in _nibbles(block, 2)), lambda: block.half(0))


def _iq4_xs(block: Block, step: Value, run: int) -> Run:
    def scale() -> Value:
        low = block.word(4) >> (4 * step).to(I32) & 15
        high = block.integer(2) >> (2 * step).to(I32) & 3
        return block.half(0) * ((low | high << 4) - 32).to(F32)

    return Run((block.look_up(_IQ4_LEVELS, w) for w in _nibbles(block, 8 + 16 * step)), scale)


def _mxfp4(block: Block, step: Value, run: int) -> Run:
    words = (block.look_up(_FP4_LEVELS, word) for word in _nibbles(block, 1))
    return Run(words, lambda: (block.integer(0) << 23).view(F32) * 0.5)


_SCALE, _SCALE_AND_MINIMUM = ((0, 2),), ((0, 2), (2, 2))

WEIGHT_TYPES: dict[str, WeightType] = {
    each.name: each
    for each in (
        Floating("F32", 4),
        Floating("F16", 2),
        Floating("BF16", 2),
        Quantised("Q4_0", 32, 18, _SCALE, _q4_0, largest=15, zero=8),
        Quantised("Q4_1", 32, 20, _SCALE_AND_MINIMUM, _q4_1, largest=15, has_minimum=True),
        Quantised("Q5_0", 32, 22, _SCALE, _q5_0, largest=31, zero=16),
        Quantised("Q5_1", 32, 24, _SCALE_AND_MINIMUM, _q5_1, largest=31, has_minimum=True),
        Quantised("Q8_0", 32, 34, _SCALE, _q8_0, largest=128, is_signed=True),
        Quantised(
            "Q2_K", 256, 84, ((80, 2), (82, 2)), _q2_k, 3, has_minimum=True, run=16, step=128
        ),
        Quantised("Q3_K", 256, 110, ((108, 2),), _q3_k, largest=7, zero=4, run=16, step=128),
        Quantised("Q4_K", 256, 144, _SCALE_AND_MINIMUM, _q4_k, 15, has_minimum=True, step=64),
        Quantised("Q5_K", 256, 176, _SCALE_AND_MINIMUM, _q5_k, 31, has_minimum=True, step=64),
        Quantised("Q6_K", 256, 210, ((208, 2),), _q6_k, largest=63, zero=32, run=16, step=128),
        Quantised("IQ4_NL", 32, 18, _SCALE, _iq4_nl, largest=127, is_signed=True),
        Quantised("IQ4_XS", 256, 136, _SCALE_AND_MINIMUM, _iq4_xs, largest=127, is_signed=True),
        Quantised("MXFP4", 32, 17, ((0, 1),), _mxfp4, largest=24, zero=_FP4_ZERO),
    )
}
"""The keys are ggml's names."""
