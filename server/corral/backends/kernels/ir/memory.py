"""Reading and writing memory. An address is a plain 64-bit integer."""

import ctypes
from typing import Any

from llvmlite import ir

from corral.backends.kernels.ir.types import I8, I32, I64, Type
from corral.backends.kernels.ir.values import (
    Operand,
    Value,
    as_value,
    call_named,
    const,
    emitting,
    vector,
)

CACHE_LINE = 64


class Fields:
    """A C struct at a run-time address. Its integers and pointers are read as 64-bit integers."""

    def __init__(self, layout: type[ctypes.Structure], address: Value) -> None:
        self.layout = layout
        self.address = address

    def __getitem__(self, key: str | tuple[str, Operand]) -> Value:
        value = load(*self._locate(key))
        return value if value.type.is_float else value.to(I64)

    def __setitem__(self, key: str | tuple[str, Operand], new: Operand) -> None:
        kind, address = self._locate(key)
        store(address, as_value(new, kind).to(kind))

    def address_of(self, key: str | tuple[str, Operand]) -> Value:
        return self._locate(key)[1]

    def next(self, count: Operand = 1) -> "Fields":
        """The struct that lies so many further on in an array."""
        return Fields(self.layout, self.address + count * ctypes.sizeof(self.layout))

    def _locate(self, key: str | tuple[str, Operand]) -> tuple[Type, Value]:
        name, index = (key, 0) if isinstance(key, str) else key
        c_type: Any = {field[0]: field[1] for field in self.layout._fields_}[name]
        c_type = c_type._type_ if issubclass(c_type, ctypes.Array) else c_type
        kind = Type(8 * ctypes.sizeof(c_type), is_float=c_type is ctypes.c_float)
        return kind, self.address + getattr(self.layout, name).offset + index * kind.size


def stack(size: int) -> Value:
    """The address of so many bytes, which last until the function returns."""
    with emitting.builder.goto_entry_block():
        slot = emitting.builder.alloca(I8.llvm, size)
        slot.align = 64
        return Value(emitting.builder.ptrtoint(slot, I64.llvm), I64)


def _pointer(address: Value) -> Any:
    return emitting.builder.inttoptr(address.raw, ir.PointerType())


def load(kind: Type, address: Value) -> Value:
    return Value(emitting.builder.load(_pointer(address), typ=kind.llvm, align=1), kind)


def load_here(kind: Type, address: Value) -> Value:
    """A load that stays where it is written. LLVM would move it up, and run out of registers."""
    value = load(kind, address)
    source = value.raw.operands[0].get_reference()
    instruction = f"load volatile {kind.llvm}, ptr {source}, align 1\n"
    # llvmlite cannot mark a load as volatile, so the text that it prints for this one is replaced.
    value.raw.descr = lambda text: text.append(instruction)
    return value


def store(address: Value, value: Operand, kind: Type = I64) -> None:
    emitting.builder.store(as_value(value, kind).raw, _pointer(address), align=1)


def _first_lanes(count: Value, lanes: int) -> Value:
    return vector(I32, range(lanes)) < count.to(I32)


def load_first(kind: Type, address: Value, count: Value) -> Value:
    """Only the first `count` lanes are read, and the others are zero."""
    mask, zeros = _first_lanes(count, kind.lanes).raw, const(kind, 0).raw
    name = f"llvm.masked.load.{kind.suffix}.p0"
    return Value(call_named(name, kind.llvm, _pointer(address), mask, zeros), kind)


def store_first(address: Value, value: Value, count: Value) -> None:
    name, mask = f"llvm.masked.store.{value.type.suffix}.p0", _first_lanes(count, value.type.lanes)
    call_named(name, ir.VoidType(), value.raw, _pointer(address), mask.raw)


def prefetch(address: Value, *, into_l1: bool = True) -> None:
    for_writing, closeness, is_data = 0, 3 if into_l1 else 2, 1
    flags = (const(I32, each).raw for each in (for_writing, closeness, is_data))
    call_named("llvm.prefetch.p0", ir.VoidType(), _pointer(address), *flags)


def atomic_add(address: Value, amount: Operand) -> Value:
    """Returns what was there before."""
    before = emitting.builder.atomic_rmw("add", _pointer(address), as_value(amount).raw, "seq_cst")
    return Value(before, I64)


def atomic_load(address: Value) -> Value:
    return Value(emitting.builder.load_atomic(_pointer(address), "acquire", 8, typ=I64.llvm), I64)
