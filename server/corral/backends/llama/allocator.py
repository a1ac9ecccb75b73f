"""Setting up the C library's allocator for a worker that reads pictures and sounds."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2 * 2**20
"""A picture's tile is larger than this, and the row of logits that each step needs is smaller."""


def return_large_blocks() -> None:
    """glibc would keep freed pixels in each thread's own heap, where no other could use them."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 4 * _LARGE_BYTES)
