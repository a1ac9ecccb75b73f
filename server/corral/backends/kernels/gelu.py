"""GELU, which ggml looks up in a table one value at a time, at an eighth of an encoder's cost."""

from math import pi, sqrt

from corral.backends.kernels.ir.control import Function, loop
from corral.backends.kernels.ir.elementary import tanh
from corral.backends.kernels.ir.memory import load_first, store_first
from corral.backends.kernels.ir.types import F32
from corral.backends.kernels.ir.values import Value, ceiling_division, fma, minimum
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.team import Team
from corral.backends.kernels.workspace import Node

_CUBIC = 0.044715


def emit(isa: Isa) -> None:
    def run(address: Value, thread: Value, threads: Value, workspace: Value) -> None:
        team, node = Team(isa, thread, threads, workspace), Node(address)
        source, target, count = node.source(0).data, node.data, node.count
        for vector in loop(*team.share(ceiling_division(count, isa.lanes))):
            first = vector * isa.lanes
            left = minimum(count - first, isa.lanes)
            x = load_first(F32[isa.lanes], source + 4 * first, left)
            gate = fma(tanh(fma(x * x, _CUBIC, 1) * x * sqrt(2 / pi)), 0.5, 0.5)
            store_first(target + 4 * first, x * gate, left)

    Function(run, "run")
    Function(lambda node, threads: 0, "scratch_size")
