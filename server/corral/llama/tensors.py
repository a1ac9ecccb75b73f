"""Reading a GGUF file's tensors from Python."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from corral.errors import ModelError
from corral.llama.batch import Floats
from corral.llama.runtime import declare, last_error

_F32 = 0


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
_traits = declare("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), c_int)


class Table:
    """A matrix that stays on disk, in its stored type, until rows are asked for."""

    def __init__(self, path: Path, offset: int, size: int, ggml_type: int, width: int) -> None:
        stored = np.memmap(path, np.uint8, "r", offset, size)
        self._stored = stored.reshape(-1, _row_size(ggml_type, width))
        self._type = ggml_type
        self._width = width

    def __len__(self) -> int:
        return len(self._stored)

    def rows(self, indices: Sequence[int]) -> Floats:
        stored = self._stored.take(indices, axis=0)
        if self._type == _F32:
            return stored.view(np.float32)
        rows = np.empty((len(indices), self._width), np.float32)
        _traits(self._type).contents.to_float(stored.ctypes.data, rows.ctypes.data, rows.size)
        return rows


class TensorFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._handle = _open(os.fsencode(path), _InitParams(no_alloc=True))
        if not self._handle:
            raise ModelError(f"{path} cannot be read: {last_error()}")
        weakref.finalize(self, _free, self._handle)

    def table(self, name: str, width: int) -> Table:
        index = _find(self._handle, name.encode())
        if index < 0:
            raise ModelError(f"{self._path} has no tensor {name}.")
        offset = _data_offset(self._handle) + _offset(self._handle, index)
        size, ggml_type = _size(self._handle, index), _type(self._handle, index)
        return Table(self._path, offset, size, ggml_type, width)
