"""The bytes that llama.cpp's buffers take on each device, or would take after a dry run.

Only its C++ interface tells, so this calls two functions by their symbols, and reads the `std::map`
that each returns. The exact pin of llama-cpp-python covers them.
"""

import ctypes
import os
from collections import defaultdict
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any, NamedTuple

from llama_cpp import mtmd_cpp

from corral.backends.llama.devices import HOST, device_name
from corral.backends.llama.runtime import declare

_WORDS_BEFORE_KEY = 4
"""A node of a map begins with three links and a colour."""
_MOST_ENTRIES = 4096
_FIXED_PICTURE_TOKENS = 256
"""mtmd states no limit for Gemma 3, whose pictures all take this many cells."""


class Buffers(NamedTuple):
    weights: int = 0
    state: int = 0
    """The KV memory and recurrent states."""
    compute: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.state + self.compute

    def plus(self, other: "Buffers") -> "Buffers":
        return Buffers(*map(sum, zip(self, other, strict=True)))


class ProjectorNeeds(NamedTuple):
    buffers: dict[str, int]
    whole_picture_tokens: int
    """The most cells of a picture that must be read in one call, or 0 if pictures can be cut."""


class _MapResult(ctypes.Structure):
    """A result that begins with a `std::map`, as libstdc++ or libc++ lays one out."""

    _fields_ = (("words", c_size_t * 8),)

    @property
    def _is_libcxx(self) -> bool:
        """libc++ keeps the number of entries in the place where libstdc++ keeps the root."""
        return bool(self.words[2] < _MOST_ENTRIES)

    @property
    def end(self) -> int:
        """The address of what follows the map."""
        return ctypes.addressof(self) + ctypes.sizeof(c_size_t) * (3 if self._is_libcxx else 6)

    def entries(self, words: int) -> Iterator[list[int]]:
        """Each entry's key and value, which are so many words together."""
        root, left = (1, 0) if self._is_libcxx else (2, 2)
        pending = [self.words[root]] if self.words[2] else []
        while pending:
            node = (c_size_t * (_WORDS_BEFORE_KEY + words)).from_address(pending.pop())
            pending += filter(None, node[left : left + 2])
            yield node[_WORDS_BEFORE_KEY:]


class _PictureLimits(ctypes.Structure):
    _fields_ = (("image_max_tokens", c_int32), ("use_non_causal", c_bool))


_is_host = declare("ggml_backend_buft_is_host", c_bool, c_void_p)
_device = declare("ggml_backend_buft_get_device", c_void_p, c_void_p)


def context_buffers(context: Any) -> dict[str, Buffers]:
    """The buffers of a context and of its model, by the name of their device."""
    breakdown = declare("_Z26llama_get_memory_breakdownPK13llama_context", _MapResult, c_void_p)
    found = defaultdict[str, Buffers](Buffers)
    for buffer_type, *sizes in breakdown(context).entries(4):
        # Pinned memory has a GPU for its device, though it is the host's.
        device = None if _is_host(buffer_type) else _device(buffer_type)
        name = device_name(device) if device else HOST
        found[name] = found[name].plus(Buffers(*sizes))
    return dict(found)


def projector_needs(path: str, parameters: Any) -> ProjectorNeeds:
    """What a projector would take for its trial input. A file that cannot be read takes none."""
    prototype = ctypes.CFUNCTYPE(_MapResult, c_char_p, mtmd_cpp.mtmd_context_params)
    measure = prototype(("_Z21mtmd_get_memory_usagePKc19mtmd_context_params", mtmd_cpp._libmtmd))
    usage = measure(os.fsencode(path), parameters)
    buffers = {device_name(device) if device else HOST: size for device, size in usage.entries(2)}
    if not buffers:  # An empty map does not show its layout, and so where the limits are.
        return ProjectorNeeds({}, 0)
    limits = _PictureLimits.from_address(usage.end)
    tokens = limits.image_max_tokens if limits.image_max_tokens > 0 else _FIXED_PICTURE_TOKENS
    return ProjectorNeeds(buffers, tokens if limits.use_non_causal else 0)
