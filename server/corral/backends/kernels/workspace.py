"""The structs that Python, the callback and the kernels share."""

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from corral.backends.kernels.ir.memory import Fields
from corral.backends.kernels.ir.types import I64
from corral.backends.kernels.ir.values import Operand, Value, const
from corral.backends.llama.ggml import Tensor

MOST_THREADS = 512
MOST_MASKS = 4
"""A graph may have this many masks. Sliding-window layers have one of their own."""
MOST_KERNELS = 8
"""A context may ask for this many kernels other than matrix products."""

LIBC_FUNCTIONS = ("aligned_alloc", "free", "sched_yield")
GGML_FUNCTIONS = ("ggml_backend_buffer_is_host", "ggml_backend_dev_supports_op")

LINE_WORDS = 16
"""Counters lie this many words apart, since many CPUs fetch cache lines in pairs."""


class Workspace(ctypes.Structure):
    """Python fills in the fields before `memory`. The callback and the kernels keep the others."""

    _fields_ = (
        ("threads", c_int64),
        ("accelerator", c_void_p),
        ("adopt_weight", c_void_p),
        ("find_kernel", c_void_p),
        *((name, c_void_p) for name in (*LIBC_FUNCTIONS, *GGML_FUNCTIONS)),
        ("memory", c_void_p * (1 + MOST_MASKS)),  # The scratch memory, and then each mask's plan.
        ("memory_sizes", c_int64 * (1 + MOST_MASKS)),
        ("planned", c_void_p * MOST_MASKS),  # The first node that used each plan.
        ("plan_count", c_int64),
        ("kernel_keys", c_int64 * MOST_KERNELS),
        ("kernels", c_void_p * MOST_KERNELS),
        ("converted", c_void_p),  # The activations that the latest node leaves in the scratch.
        ("converted_form", c_int64),
        ("declined_nodes", c_int64),  # The products and attention that were left to ggml.
        ("has_run", c_int64),  # Whether a kernel has run since the callback last saw a node.
        ("padding", c_int64 * LINE_WORDS),
        ("arrived", c_int64 * LINE_WORDS),
        ("passed", c_int64 * LINE_WORDS),
        ("next_units", c_int64 * (LINE_WORDS * MOST_THREADS)),
    )


class Diversion(ctypes.Structure):
    """A node's `op_params` once it is ours. It begins as `ggml_custom_op_params` does."""

    _fields_ = (
        ("function", c_void_p),
        ("tasks", c_int32),
        ("original_op", c_int32),
        ("workspace", c_void_p),
        ("original_params", ctypes.c_float * 4),
        ("plan", c_void_p),
        ("is_converted", c_int64),
    )


class Kernel(ctypes.Structure):
    """The compiled functions for one kind of node. Kernels of one `form` share activations."""

    _fields_ = (("run", c_void_p), ("scratch_size", c_void_p), ("form", c_int64))


class PackedWeight(ctypes.Structure):
    """A weight's `attachment`. One that is left to ggml has no kernel."""

    _fields_ = (("kernel", c_void_p), ("panels", c_void_p))


class Node:
    """A `ggml_tensor` at run time."""

    def __init__(self, address: Value) -> None:
        self.address = address
        self.fields = Fields(Tensor, address)
        self.diversion = Fields(Diversion, self.fields.address_of("op_params"))

    @property
    def data(self) -> Value:
        return self.fields["data"]

    @property
    def count(self) -> Value:
        return self.size(0) * self.size(1) * self.size(2) * self.size(3)

    def size(self, axis: int) -> Value:
        return self.fields["ne", axis]

    def stride(self, axis: int) -> Value:
        return self.fields["nb", axis]

    def source(self, place: int) -> "Node":
        return Node(self.fields["src", place])

    def at(self, *indices: Operand) -> Value:
        """The address of a row, by its indices along the axes after the first."""
        return sum((self.stride(axis) * i for axis, i in enumerate(indices, 1)), self.data)


def areas(start: Operand, *sizes: Operand) -> list[Value]:
    """The addresses of consecutive areas, each on a cache line of its own, and then their end."""
    addresses = [const(I64, 0) + start]
    for size in sizes:
        addresses.append(addresses[-1] + size + 63 & -64)
    return addresses
