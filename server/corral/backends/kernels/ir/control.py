"""Variables, branches, loops and functions."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from llvmlite import ir

from corral.backends.kernels.ir.types import I64, Type
from corral.backends.kernels.ir.values import Operand, Value, as_value, emitting


class Variable:
    """A value that a loop or a branch may change."""

    def __init__(self, first: Operand) -> None:
        first = as_value(first)
        # LLVM keeps a stack slot in a register if the function's first block declares it.
        with emitting.builder.goto_entry_block():
            self._slot = emitting.builder.alloca(first.type.llvm)
        self._type = first.type
        self.value = first

    @property
    def value(self) -> Value:
        return Value(emitting.builder.load(self._slot, typ=self._type.llvm), self._type)

    @value.setter
    def value(self, new: Operand) -> None:
        emitting.builder.store(as_value(new, self._type).raw, self._slot)


def when(condition: Value) -> AbstractContextManager[object]:
    branch: AbstractContextManager[object] = emitting.builder.if_then(condition.raw)
    return branch


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """`while condition():`"""
    builder = emitting.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """`range` at run time. The body of the `for` is emitted once."""
    counter = Variable(start)
    with repeat(lambda: counter.value < stop):
        yield (now := counter.value)
        counter.value = now + step


class Function:
    """A function of 64-bit integers that returns one, emitted as soon as it is defined."""

    def __init__(self, body: Callable[..., "Operand | None"], name: str = "") -> None:
        """A function with a `name` can be looked up once it is compiled."""
        signature = ir.FunctionType(I64.llvm, [I64.llvm] * len(inspect.signature(body).parameters))
        symbol = name or emitting.module.get_unique_name("f")
        self._raw = ir.Function(emitting.module, signature, symbol)
        self._raw.linkage = "external" if name else "internal"
        self._raw.attributes.add("noinline")
        self._raw.attributes.add("nounwind")  # It throws no C++ exception, and needs no tables.
        outer, emitting.builder = emitting.builder, ir.IRBuilder(self._raw.append_basic_block())
        # The first block is kept for declaring variables, and only jumps to the body.
        start = emitting.builder.append_basic_block()
        emitting.builder.branch(start)
        emitting.builder.position_at_end(start)
        result = body(*(Value(each, I64) for each in self._raw.args))
        emitting.builder.ret(as_value(0 if result is None else result).to(I64).raw)
        emitting.builder = outer

    def __call__(self, *arguments: Operand) -> Value:
        raw = [as_value(each).raw for each in arguments]
        return Value(emitting.builder.call(self._raw, raw), I64)


def module_text(emit: Callable[[], object]) -> str:
    """The functions that `emit` defines, in LLVM's own language."""
    emitting.module, emitting.builder = ir.Module(), None
    emit()
    return str(emitting.module)


def call_at(address: Value, *arguments: Operand, result: Type = I64) -> Value:
    """The C function at a run-time address."""
    raw = [as_value(each).raw for each in arguments]
    signature = ir.FunctionType(result.llvm, [each.type for each in raw])
    function = emitting.builder.inttoptr(address.raw, signature.as_pointer())
    return Value(emitting.builder.call(function, raw), result)
