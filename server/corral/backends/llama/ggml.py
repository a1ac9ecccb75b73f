"""ggml's tensors as they lie in memory, and its numbers for types and operations."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import AnyStr

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.runtime import declare

INPUT_FLAG, COMPUTE_FLAG = 1, 16
WEIGHTS_USAGE = 1
_ADAPTER_SUFFIXES = (b".lora_a", b".lora_b")

row_size = declare("ggml_row_size", c_size_t, c_int, c_int64)
_operation_name = declare("ggml_op_name", c_char_p, c_int)
_unary_name = declare("ggml_unary_op_name", c_char_p, c_int)
_type_name = declare("ggml_type_name", c_char_p, c_int)
_buffer_name = declare("ggml_backend_buffer_name", c_char_p, c_void_p)
_buffer_usage = declare("ggml_backend_buffer_get_usage", c_int, c_void_p)


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`. `ne` holds its sizes and `nb` its strides, with the columns first.

    `attachment` is ggml's unused padding, in which corral points to what its kernels need of the
    tensor. `extra` would not do, since ggml takes any tensor with one for a repacked one.
    """

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("attachment", c_void_p),
    )

    @property
    def is_mapped_from_file(self) -> bool:
        return bool(_buffer_name(self.buffer) == b"CPU_Mapped")

    @property
    def is_weight(self) -> bool:
        """Whether its content never changes. llama.cpp does not mark an adapter's buffer so."""
        is_marked = _buffer_usage(self.buffer) == WEIGHTS_USAGE
        return bool(is_marked or self.name.endswith(_ADAPTER_SUFFIXES))

    def rows(self) -> NDArray[np.uint8]:
        """A view of a contiguous tensor's bytes, as a stack of matrices."""
        content = (ctypes.c_uint8 * (self.nb[3] * self.ne[3])).from_address(self.data)
        return np.ctypeslib.as_array(content).reshape(-1, self.ne[1], self.nb[1])


def type_name(number: int) -> str:
    return str((_type_name(number) or b"").decode().upper())


@cache
def type_number(name: str) -> int:
    return _number(name, type_name)


@cache
def operation_number(name: str) -> int:
    return _number(name.encode(), _operation_name)


@cache
def unary_number(name: str) -> int:
    return _number(name.encode(), _unary_name)


def _number(name: AnyStr, name_of: Callable[[int], AnyStr]) -> int:
    return next(number for number in itertools.count() if name_of(number) == name)
