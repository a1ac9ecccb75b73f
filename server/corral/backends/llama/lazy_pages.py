"""Keeping a large CPU buffer out of RAM until it is written.

llama.cpp clears a KV memory when it makes one, which makes all of it resident. Here ggml's CPU
buffers are given another way to be cleared: their pages are replaced with fresh ones, which read
as zeros and take no memory. The exact pin of llama-cpp-python covers the two tables of functions.
"""

import ctypes
import functools
import mmap
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_size_t, c_uint8, c_void_p

from corral.backends.llama.runtime import declare

_ALLOCATE, _CLEAR = 1, 9
"""These are places in `ggml_backend_buffer_type_i` and in `ggml_backend_buffer_i`."""
_LEAST_BYTES = 2**22
"""A smaller buffer is not worth a mapping of its own."""
_MAP_FIXED = 0x10

_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_base = declare("ggml_backend_buffer_get_base", c_void_p, c_void_p)
_size = declare("ggml_backend_buffer_get_size", c_size_t, c_void_p)
_Map = CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_map = _Map(("mmap", ctypes.CDLL(None)))


@functools.cache
def clear_lazily() -> object:
    """This holds for all later buffers. The result is the callback, which the cache keeps alive."""
    buffer_type = _table(declare("ggml_backend_cpu_buffer_type", c_void_p)())
    allocate = _Allocate(buffer_type[_ALLOCATE])

    def allocate_lazy(kind: int, size: int) -> int | None:
        buffer: int | None = allocate(kind, size)
        if buffer and size >= _LEAST_BYTES:
            _table(buffer)[_CLEAR] = ctypes.cast(_clear_callback, c_void_p)
        return buffer

    callback = _Allocate(allocate_lazy)
    buffer_type[_ALLOCATE] = ctypes.cast(callback, c_void_p)
    return callback


def _table(handle: int) -> "ctypes._Pointer[c_void_p]":
    return ctypes.cast(handle, POINTER(c_void_p))


def _clear(buffer: int, value: int) -> None:
    start, size = _base(buffer), _size(buffer)
    head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    if not value and _map(start + head, size - head - tail, access, flags, -1, 0) == start + head:
        ctypes.memset(start, 0, head)
        ctypes.memset(start + size - tail, 0, tail)
    else:
        ctypes.memset(start, value, size)


_clear_callback = CFUNCTYPE(None, c_void_p, c_uint8)(_clear)
