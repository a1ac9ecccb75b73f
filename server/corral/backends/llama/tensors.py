"""Reading a GGUF file's tensors from Python."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.backends.llama.ggml import row_size
from corral.backends.llama.runtime import declare
from corral.errors import ModelError
from corral.modelinfo.ggml_types import TYPE_NUMBERS
from corral.modelinfo.header import read_header


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


_traits = declare("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), c_int)


class Table:
    """A matrix that stays on disk, in its stored type, until rows are asked for."""

    def __init__(self, stored: NDArray[np.uint8], ggml_type: int, width: int) -> None:
        self.stored = stored.reshape(-1, row_size(ggml_type, width))
        self._type = ggml_type
        self.width = width

    def __len__(self) -> int:
        return len(self.stored)

    def rows(self, indices: Sequence[int] | NDArray[np.intp]) -> Floats:
        stored = self.stored.take(indices, axis=0)
        if self._type == TYPE_NUMBERS["f32"]:
            return stored.view(np.float32)
        rows = np.empty((len(indices), self.width), np.float32)
        _traits(self._type).contents.to_float(stored.ctypes.data, rows.ctypes.data, rows.size)
        return rows


class TensorFile:
    """The tensors of a GGUF file, or of all parts of a split one, mapped into memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tensors = read_header(path).stored
        parts = {tensor.path for tensor in self._tensors.values()}
        self._contents = {part: np.asarray(np.memmap(part, np.uint8, "r")) for part in parts}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def table(self, name: str, width: int) -> Table:
        if name not in self._tensors:
            raise ModelError(f"{self._path} has no tensor {name}.")
        part, start, shape, ggml_type = self._tensors[name]
        end = start + row_size(ggml_type, math.prod(shape))
        return Table(self._contents[part][start:end], ggml_type, width)
