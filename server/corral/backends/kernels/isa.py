"""Instruction sets: a vector width, the tiles that fit the registers, and a few instructions."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import llvmlite.binding as llvm

from corral.backends.kernels.ir.types import F32, I8, I16, I32
from corral.backends.kernels.ir.values import Value, const, intrinsic, vector
from corral.backends.kernels.weight_types import Quantised


class ByteDot(ABC):
    """It adds up products of bytes, four at a time in each 32-bit lane. Activations are signed."""

    def __init__(self, weights: Quantised, start: Value) -> None:
        self.total = start

    @staticmethod
    def zero(weights: Quantised) -> int:
        """The prepared byte that stands for a weight of 0."""
        return weights.zero

    @staticmethod
    def prepare(weights: Quantised, stored: Value) -> list[Value]:
        """What `add` takes for these weights. It is worked out once for all tokens."""
        return [stored]

    @abstractmethod
    def add(self, prepared: list[Value], activations: Value) -> None: ...


class Vnni(ByteDot):
    """`vpdpbusd` takes unsigned weights, so signed ones are raised by 128.

    LLVM has one name for it, with `avx512` in it, that serves AVX-VNNI too.
    """

    @staticmethod
    def zero(weights: Quantised) -> int:
        return 128 if weights.is_signed else weights.zero

    @staticmethod
    def prepare(weights: Quantised, stored: Value) -> list[Value]:
        return [stored ^ 0x80808080 if weights.is_signed else stored]

    def add(self, prepared: list[Value], activations: Value) -> None:
        kind = self.total.type
        name = f"llvm.x86.avx512.vpdpbusd.{8 * kind.size}"
        self.total = intrinsic(name, kind, self.total, prepared[0].view(I8), activations.view(I8))


class Maddubs(ByteDot):
    """AVX2 sums pairs in 16 bits, where they stay for as long as they cannot overflow."""

    def __init__(self, weights: Quantised, start: Value) -> None:
        super().__init__(weights, start)
        self._pairs: list[Value] = []
        most = min(32767 // (2 * 127 * weights.largest), weights.run // 4)
        self._pairs_per_sum = 2 ** (most.bit_length() - 1)

    @staticmethod
    def prepare(weights: Quantised, stored: Value) -> list[Value]:
        """It takes unsigned weights, so a signed one passes its sign to the activation."""
        stored = stored.view(I8)
        return [_with_sign(stored, stored), stored] if weights.is_signed else [stored]

    def add(self, prepared: list[Value], activations: Value) -> None:
        activations = activations.view(I8)
        for signs in prepared[1:]:
            activations = _with_sign(activations, signs)
        pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", I16[16], prepared[0], activations)
        self._pairs.append(self._pairs[-1] + pairs if self._pairs else pairs)
        if len(self._pairs) == self._pairs_per_sum:
            ones = const(I16[16], 1)
            self.total += intrinsic("llvm.x86.avx2.pmadd.wd", I32[8], self._pairs[-1], ones)
            self._pairs = []


class Sdot(ByteDot):
    def add(self, prepared: list[Value], activations: Value) -> None:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        self.total = intrinsic(name, I32[4], self.total, prepared[0].view(I8), activations.view(I8))


def _with_sign(values: Value, signs: Value) -> Value:
    return intrinsic("llvm.x86.avx2.psign.b", values.type, values, signs)


def _bf16_dot(weights: Value, activations: Value, total: Value) -> Value:
    return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", F32[16], total, weights, activations)


@dataclass(frozen=True)
class Isa:
    name: str
    machine: str
    cpu: str
    """LLVM's name for the least CPU that has this set, to which `features` are added."""
    features: tuple[str, ...]
    lanes: int
    """A vector has this many 32-bit lanes."""
    tokens: int
    """A tile of a matrix product has up to this many tokens, by two vectors of rows."""
    queries: int
    """A tile of attention has up to this many queries, by four vectors."""
    byte_dot: type[ByteDot]
    byte_lookup: str
    """The intrinsic that replaces each byte by its entry in a table of sixteen."""
    pause: tuple[str | int, ...]
    """The intrinsic for a thread that spins, with its arguments. Arm's hint 1 is `YIELD`."""
    bf16_dot: Callable[[Value, Value, Value], Value] | None = field(default=None, repr=False)

    @property
    def panel_rows(self) -> int:
        return VECTORS * self.lanes

    def look_up(self, table: tuple[int, ...], indices: Value) -> Value:
        entries = vector(I8, table * (self.lanes // 4))
        return intrinsic(self.byte_lookup, entries.type, entries, indices.view(I8)).view(I32)


VECTORS = 2
_AVX2 = Isa(
    "avx2", "x86_64", "x86-64-v3", ("avx2", "fma", "f16c", "bmi", "bmi2"),
    lanes=8, tokens=4, queries=2,
    byte_dot=Maddubs, byte_lookup="llvm.x86.avx2.pshuf.b", pause=("llvm.x86.sse2.pause",),
)  # fmt: skip
_AVX512 = replace(
    _AVX2,
    name="avx512",
    cpu="x86-64-v4",
    features=("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"),
    lanes=16,
    tokens=6,
    queries=6,
    byte_dot=Vnni,
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
)
_NEON = Isa(
    "neon", "aarch64", "generic", ("neon", "dotprod"),
    lanes=4, tokens=6, queries=6,
    byte_dot=Sdot, byte_lookup="llvm.aarch64.neon.tbl1.v16i8", pause=("llvm.aarch64.hint", 1),
)  # fmt: skip

ISAS = (
    replace(
        _AVX512, name="avx512-bf16", features=(*_AVX512.features, "avx512bf16"), bf16_dot=_bf16_dot
    ),
    _AVX512,
    replace(_AVX2, name="avx-vnni", features=(*_AVX2.features, "avxvnni"), byte_dot=Vnni),
    _AVX2,
    _NEON,
)
"""The fastest comes first."""


def supported() -> list[Isa]:
    """Those that this CPU has, and that its operating system lets a program use."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return [_NEON]  # LLVM does not list a Mac's features, and every Apple CPU has these.
    try:
        present = llvm.get_host_cpu_features()
    except RuntimeError:
        return []
    return [isa for isa in ISAS if all(map(present.get, isa.features))]
