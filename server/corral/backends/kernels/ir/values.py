"""Values, and arithmetic on them."""

import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from corral.backends.kernels.ir.types import BOOL, I32, I64, Type

Operand: TypeAlias = "Value | int | float"


class _Emitting(threading.local):
    module: Any
    builder: Any


emitting = _Emitting()


def _arithmetic(
    on_ints: str, on_floats: str = "", *, reflected: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        operands = self.raw, as_value(other, self.type).raw
        emit = getattr(emitting.builder, on_floats if self.type.is_float else on_ints)
        return Value(emit(*(operands[::-1] if reflected else operands)), self.type)

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        builder = emitting.builder
        compare = builder.fcmp_ordered if self.type.is_float else builder.icmp_signed
        return Value(compare(sign, self.raw, as_value(other, self.type).raw), BOOL[self.type.lanes])

    return apply


class Value:
    """What a register will hold. A number or a scalar beside a vector is broadcast to it.

    On integers, `//`, `%` and `>>` are unsigned, and comparisons are signed.
    """

    def __init__(self, raw: Any, kind: Type) -> None:
        self.raw = raw
        self.type = kind

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", reflected=True)
    __mod__, __xor__ = _arithmetic("urem"), _arithmetic("xor")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", reflected=True)
    __rshift__, signed_shift = _arithmetic("lshr"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]

    def __invert__(self) -> "Value":
        return Value(emitting.builder.not_(self.raw), self.type)

    def __bool__(self) -> bool:
        raise TypeError("A value is not known until run time. Use `when` or `select`.")

    def view(self, kind: Type) -> "Value":
        """The same bits as another type. A vector keeps its width, and a scalar its size."""
        if self.type.lanes and not kind.lanes and kind.bits != self.type.bits * self.type.lanes:
            kind = kind[self.type.bits * self.type.lanes // kind.bits]
        return Value(emitting.builder.bitcast(self.raw, kind.llvm), kind)

    def to(self, scalar: Type, *, signed: bool = True) -> "Value":
        """Each lane converted. Truth becomes 1."""
        old, kind = self.type, scalar[self.type.lanes]
        if old == kind:
            return self
        if old.is_float:
            name = ("fpext" if kind.bits > old.bits else "fptrunc") if kind.is_float else "fptosi"
        elif kind.is_float:
            name = "sitofp"
        elif kind.bits < old.bits:
            name = "trunc"
        else:
            name = "sext" if signed and old.bits > 1 else "zext"
        return Value(getattr(emitting.builder, name)(self.raw, kind.llvm), kind)

    def splat(self, lanes: int) -> "Value":
        empty = ir.Constant(self.type[1].llvm, ir.Undefined)
        one = emitting.builder.insert_element(empty, self.raw, const(I32, 0).raw)
        return Value(one, self.type[1]).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Those of its lanes, which are numbered on through `other`'s."""
        places, second = vector(I32, list(lanes)), self if other is None else other
        raw = emitting.builder.shuffle_vector(self.raw, second.raw, places.raw)
        return Value(raw, self.type[places.type.lanes])

    def resized(self, lanes: int) -> "Value":
        """Cut, or filled up with zeros."""
        own = self.type.lanes
        return self.shuffle((min(lane, own) for lane in range(lanes)), const(self.type, 0))

    def fold(self, combine: Callable[["Value", "Value"], "Value"] = operator.add) -> "Value":
        """All lanes combined into one scalar, always in the same order."""
        value = self
        while half := value.type.lanes // 2:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return Value(emitting.builder.extract_element(value.raw, const(I32, 0).raw), self.type[0])

    def bitmask(self) -> "Value":
        """A vector of truths as the low bits of an integer."""
        packed = Type(self.type.lanes)
        return Value(emitting.builder.bitcast(self.raw, packed.llvm), packed).to(I64, signed=False)


def const(kind: Type, number: float) -> Value:
    number = float(number) if kind.is_float else number
    return Value(ir.Constant(kind.llvm, [number] * kind.lanes if kind.lanes else number), kind)


def vector(scalar: Type, numbers: Sequence[float]) -> Value:
    kind = scalar[len(numbers)]
    return Value(ir.Constant(kind.llvm, list(numbers)), kind)


def as_value(operand: Operand, kind: Type = I64) -> Value:
    if not isinstance(operand, Value):
        return const(kind, operand)
    return operand.splat(kind.lanes) if kind.lanes and not operand.type.lanes else operand


def lanes_of(bitmask: Value, lanes: int) -> Value:
    """The low bits of an integer as a vector of truths."""
    return bitmask.to(Type(lanes)).view(BOOL[lanes])


def call_named(name: str, result: Any, *arguments: Any) -> Any:
    if name not in emitting.module.globals:
        signature = ir.FunctionType(result, [each.type for each in arguments])
        ir.Function(emitting.module, signature, name)
    return emitting.builder.call(emitting.module.globals[name], arguments)


def intrinsic(name: str, result: Type | None, *arguments: Operand) -> Value:
    """One of LLVM's built-in functions, most of which are one instruction."""
    raw = (as_value(each).raw for each in arguments)
    return Value(call_named(name, result.llvm if result else ir.VoidType(), *raw), result or I64)


def math(name: str, first: Value, *rest: Operand) -> Value:
    """`fabs`, `rint`, `sqrt` or the like, on each lane."""
    others = (as_value(each, first.type) for each in rest)
    return intrinsic(f"llvm.{name}.{first.type.suffix}", first.type, first, *others)


def fma(x: Value, y: Operand, z: Operand) -> Value:
    return math("fma", x, y, z)


def lowest_bit(bits: Value) -> Value:
    """The intrinsic's flag says whether it may assume that a bit is set."""
    return intrinsic("llvm.cttz.i64", I64, bits, const(BOOL, 0))


def highest_bit(bits: Value) -> Value:
    return 63 - intrinsic("llvm.ctlz.i64", I64, bits, const(BOOL, 0))


def select(condition: Value, yes: Operand, no: Operand) -> Value:
    kind = next((each.type for each in (yes, no) if isinstance(each, Value)), I64)
    kind = kind[max(kind.lanes, condition.type.lanes)]
    raw = emitting.builder.select(condition.raw, as_value(yes, kind).raw, as_value(no, kind).raw)
    return Value(raw, kind)


def minimum(x: Value, y: Operand) -> Value:
    return select(x < y, x, y)


def maximum(x: Value, y: Operand) -> Value:
    return select(x > y, x, y)


def ceiling_division(x: Value, y: Operand) -> Value:
    return (x + y - 1) // y
