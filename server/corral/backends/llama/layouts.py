"""A second layout of the weights, for calls that hold many tokens.

On a CPU, one token is computed fastest from the smallest weights, and many from those with the
best matrix kernel. ggml reads a tensor's type and address afresh in every call, so both layouts
can serve one context and one KV memory: switching rewrites the tensors' descriptors.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.graph import Tensor, buffer_usage, multiplied_weights
from corral.backends.llama.model import Model
from corral.backends.llama.runtime import declare
from corral.backends.llama.tensors import Table, TensorFile

_BF16 = 30
_WITHOUT_KERNEL = (llama_cpp.GGML_TYPE_Q8_0, llama_cpp.GGML_TYPE_Q5_0, llama_cpp.GGML_TYPE_Q5_1)
"""These are multiplied 1.5 to 2 times as fast in BF16, which rounds them less than their own
kernels round the activations."""
_TILED = (llama_cpp.GGML_TYPE_Q4_K, llama_cpp.GGML_TYPE_Q2_K)
"""llama.cpp repacks these at load, but its kernel for prompts takes them as the file has them."""
_TILED_FROM = 32
_PLAIN_BUFFERS = ("CPU", "CPU_Mapped")

_wrap = declare("ggml_backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
_set_usage = declare("ggml_backend_buffer_set_usage", None, c_void_p, c_int)
_bytes = declare("ggml_nbytes", c_size_t, ctypes.POINTER(Tensor))


def cpu_has(feature: str) -> bool:
    """Whether this build uses an instruction set, such as AVX512_BF16, on this CPU."""
    return f" {feature} = 1 ".encode() in llama_cpp.llama_print_system_info()


@dataclass(frozen=True, slots=True)
class _Switch:
    descriptor: memoryview
    narrow: bytes
    wide: bytes
    content: NDArray[Any]
    """What `wide` points to."""


class Layouts:
    """Until `add` finds something to gain, there is only the model's own layout."""

    def __init__(self, model: Model) -> None:
        self.size = 0
        """The bytes that the second layout takes."""
        self._model = model
        self._switches: dict[int, list[_Switch]] = {}
        """By the fewest tokens from which they pay."""
        self._thrown: set[int] = set()

    def add(self, probe: Callable[..., object], threads: int, room: float) -> None:
        """`probe` makes a context with the parameters that it is given, and one call."""
        if not cpu_has("AVX512_BF16"):
            return
        weights = multiplied_weights(probe)
        rounded = [
            w for w in weights if w.type in _WITHOUT_KERNEL and w.buffer_name in _PLAIN_BUFFERS
        ]
        unpacked = [w for w in weights if w.type in _TILED and w.buffer_name == "CPU_REPACK"]
        size = sum(2 * w.ne[0] * w.ne[1] for w in rounded) + sum(map(_bytes, unpacked))
        if not 0 < size <= room:
            return
        self.size, file = size, TensorFile(self._model.path)

        def stored(weight: Tensor) -> Table:
            return file.table(weight.name.decode(), weight.ne[0])

        with ThreadPoolExecutor(threads) as converters:
            copies = converters.map(Table.as_bf16, map(_in_memory, rounded))
            # Twice the bytes must be read, which costs more than it saves until every thread
            # has about a token to compute.
            self._switches[min(max(threads, 2), _TILED_FROM - 1)] = [
                _switch(weight, copy, _BF16) for weight, copy in zip(rounded, copies, strict=True)
            ]
        self._switches[_TILED_FROM] = [_switch(w, stored(w).stored, w.type) for w in unpacked]

    def fit(self, tokens: int) -> None:
        """Lay the weights out for a call of so many tokens. No call may be under way."""
        for least, switches in self._switches.items():
            wide = tokens >= least
            if wide != (least in self._thrown):
                self._thrown ^= {least}
                for switch in switches:
                    switch.descriptor[:] = switch.wide if wide else switch.narrow


def _in_memory(weight: Tensor) -> Table:
    content = (ctypes.c_uint8 * _bytes(weight)).from_address(weight.data)
    return Table(np.ctypeslib.as_array(content), weight.type, weight.ne[0])


def _switch(weight: Tensor, content: NDArray[Any], ggml_type: int) -> _Switch:
    wide = Tensor.from_buffer_copy(weight)
    wide.type, wide.data, wide.extra = ggml_type, content.ctypes.data, None
    wide.buffer = _wrap(wide.data, content.nbytes)
    _set_usage(wide.buffer, buffer_usage(weight.buffer))
    if ggml_type != weight.type:
        wide.nb[:] = content.itemsize, content.strides[0], content.nbytes, content.nbytes
    return _Switch(memoryview(weight).cast("B"), bytes(weight), bytes(wide), content)
