"""Exponentials on vectors, to about the precision of a float32."""

from math import e, factorial, log, log2

from corral.backends.kernels.ir.types import F32, I32
from corral.backends.kernels.ir.values import Value, const, fma, math, select

LOG2_E = log2(e)
_DEGREE = 5


def exp2(x: Value) -> Value:
    """For x <= 0. It is exactly 1 at 0, and exactly 0 where the result is too small to matter."""
    whole = math("rint", x)
    part, power = x - whole, const(x.type, log(2) ** _DEGREE / factorial(_DEGREE))
    for degree in reversed(range(_DEGREE)):
        power = fma(power, part, log(2) ** degree / factorial(degree))
    return select(x < -100, 0, (power.view(I32) + (whole.to(I32) << 23)).view(F32))


def tanh(x: Value) -> Value:
    decay = exp2(math("fabs", x) * (-2 * LOG2_E))
    return math("copysign", (1 - decay) / (1 + decay), x)
