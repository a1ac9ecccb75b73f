"""Reading a GGUF file's tensors from Python."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.backends.llama.runtime import declare, forget_errors, last_error
from corral.errors import ModelError
from corral.modelinfo.header import part_names

_F32 = 0
_ALIGNMENT = 64
_VALUES_IN_CACHE = 2**16


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


_open = declare("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
_free = declare("gguf_free", None, c_void_p)
_find = declare("gguf_find_tensor", c_int64, c_void_p, c_char_p)
_data_offset = declare("gguf_get_data_offset", c_size_t, c_void_p)
_offset = declare("gguf_get_tensor_offset", c_size_t, c_void_p, c_int64)
_size = declare("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_type = declare("gguf_get_tensor_type", c_int, c_void_p, c_int64)
_row_size = declare("ggml_row_size", c_size_t, c_int, c_int64)
_to_bf16 = declare("ggml_fp32_to_bf16_row", None, c_void_p, c_void_p, c_int64)
_traits = declare("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), c_int)


class Table:
    """A matrix that stays on disk, in its stored type, until rows are asked for."""

    def __init__(self, stored: NDArray[np.uint8], ggml_type: int, width: int) -> None:
        self.stored = stored.reshape(-1, _row_size(ggml_type, width))
        self._type = ggml_type
        self.width = width

    def __len__(self) -> int:
        return len(self.stored)

    def rows(self, indices: Sequence[int] | NDArray[np.intp]) -> Floats:
        stored = self.stored.take(indices, axis=0)
        if self._type == _F32:
            return stored.view(np.float32)
        rows = np.empty((len(indices), self.width), np.float32)
        _traits(self._type).contents.to_float(stored.ctypes.data, rows.ctypes.data, rows.size)
        return rows

    def as_bf16(self) -> NDArray[np.uint16]:
        """A copy in memory, aligned as vector loads like it."""
        size = len(self) * self.width
        padded = np.empty(size + _ALIGNMENT, np.uint16)
        start = -padded.ctypes.data % _ALIGNMENT // padded.itemsize
        copy = padded[start : start + size].reshape(len(self), self.width)
        block = max(_VALUES_IN_CACHE // self.width, 1)
        for first in range(0, len(self), block):
            rows = self.rows(np.arange(first, min(first + block, len(self))))
            _to_bf16(rows.ctypes.data, copy[first:].ctypes.data, rows.size)
        return copy


class TensorFile:
    """All parts of a split file too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parts: list[tuple[int, NDArray[np.uint8]]] = []
        for part in map(path.with_name, part_names(path.name)):
            forget_errors()
            handle = _open(os.fsencode(part), _InitParams(no_alloc=True))
            if not handle:
                raise ModelError(f"{part} cannot be read: {last_error()}")
            weakref.finalize(self, _free, handle)
            self._parts.append((handle, np.asarray(np.memmap(part, np.uint8, "r"))))

    def table(self, name: str, width: int) -> Table:
        for handle, content in self._parts:
            if (index := _find(handle, name.encode())) >= 0:
                start = _data_offset(handle) + _offset(handle, index)
                return Table(
                    content[start : start + _size(handle, index)], _type(handle, index), width
                )
        raise ModelError(f"{self._path} has no tensor {name}.")
