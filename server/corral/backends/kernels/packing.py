"""Copying weights into the kernels' layout, and giving back the memory of the originals."""

import ctypes
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

import numpy as np
from numpy.typing import NDArray

from corral.backends.kernels.isa import Isa
from corral.backends.kernels.matmul.panels import pack, packed_size
from corral.backends.kernels.weight_types import WeightType
from corral.backends.llama.ggml import Tensor, type_name
from corral.backends.llama.graph import stored_as
from corral.backends.llama.tensors import Table
from corral.system import huge_pages

_ARENA_BYTES = 2**26
_PIECE_BYTES = 2**19
"""A thread packs about this much at a time, which its L2 cache holds."""
_ALIGNMENT = 64

_libc = ctypes.CDLL(None)


class Packer:
    """Weights are packed one after another as they are first used, which helps prefetching."""

    def __init__(self, isa: Isa, threads: int, *, locks: bool = False) -> None:
        """With `locks`, the packed weights are kept from being swapped out."""
        self.size = 0
        """The bytes of all that has been packed."""
        self.on_packed: Callable[[int], None] = lambda size: None
        self._isa = isa
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix="packer")
        self._locks = locks
        self._free = np.empty(0, np.uint8)

    def pack(self, weight: Tensor, kind: WeightType) -> NDArray[np.uint8]:
        """If the weight is not of this kind, it is rounded to it."""
        isa, matrices = self._isa, weight.rows()
        panel_size = packed_size(kind, isa, 1, weight.ne[0])
        panels = -(-weight.ne[1] // isa.panel_rows)
        packed = self._allocate(len(matrices) * panels * panel_size).reshape(-1, panels, panel_size)
        step = max(_PIECE_BYTES // panel_size, 1)

        def pack_piece(place: tuple[int, int]) -> None:
            matrix, first = place
            rows = matrices[matrix, first * isa.panel_rows : (first + step) * isa.panel_rows]
            if type_name(weight.type) != kind.name:
                exact = Table(rows, weight.type, weight.ne[0]).rows(np.arange(len(rows)))
                rows = stored_as(kind.name, exact)
            pack(kind, isa, rows, packed[matrix, first : first + step])

        places = [(m, first) for m in range(len(matrices)) for first in range(0, panels, step)]
        list(self._threads.map(pack_piece, places))
        if self._locks:
            _libc.mlock(c_void_p(packed.ctypes.data), c_size_t(packed.size))
        self.on_packed(self.size)
        return packed

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            self._free = np.frombuffer(huge_pages(max(size, _ARENA_BYTES)), np.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        self.size += size
        return taken


def release_pages(content: NDArray[np.uint8]) -> None:
    """Pages of a file are read again if they are touched. Any others lose their content."""
    start = content.ctypes.data + -content.ctypes.data % mmap.PAGESIZE
    size = (content.ctypes.data + content.size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        _libc.munlock(c_void_p(start), c_size_t(size))
        _libc.madvise(c_void_p(start), c_size_t(size), mmap.MADV_DONTNEED)
