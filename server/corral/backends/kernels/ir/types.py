"""The types of the values that emitted code works on."""

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir


@dataclass(frozen=True)
class Type:
    """A scalar or, with `lanes`, a vector of them. `I32[16]` is a vector of sixteen."""

    bits: int
    is_float: bool = False
    lanes: int = 0

    def __getitem__(self, lanes: int) -> "Type":
        return replace(self, lanes=lanes)

    @property
    def size(self) -> int:
        return self.bits // 8 * (self.lanes or 1)

    @property
    def llvm(self) -> Any:
        floats = {16: ir.HalfType(), 32: ir.FloatType()}
        scalar = floats[self.bits] if self.is_float else ir.IntType(self.bits)
        return ir.VectorType(scalar, self.lanes) if self.lanes else scalar

    @property
    def suffix(self) -> str:
        """The type as it is spelt in the names of LLVM's intrinsics."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.is_float else 'i'}{self.bits}"


BOOL, I8, I16, I32, I64 = map(Type, (1, 8, 16, 32, 64))
F16, F32 = Type(16, is_float=True), Type(32, is_float=True)
