"""Small graphs of ggml's operations, computed on the CPU outside any model."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.backends.llama.ggml import WEIGHTS_USAGE, Tensor, row_size, type_number
from corral.backends.llama.runtime import declare, declare_for_cpu, start

_CPU, _ACCELERATOR = 0, 3

_DESCRIPTORS_SIZE = 1 << 22
_C_TYPES = {int: c_int64, float: c_float}

_declared = cache(declare)


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name: str, *arguments: Any, result: type = c_void_p) -> Any:
    """Call a function of ggml that takes tensors, pointers, whole numbers and floats."""
    values = [ctypes.addressof(each) if isinstance(each, Tensor) else each for each in arguments]
    types = (_C_TYPES.get(type(each), c_void_p) for each in values)
    return _declared(f"ggml_{name}", result, *types)(*values)


def accelerator() -> int:
    """The device, such as BLAS, that takes some of the CPU's nodes, or 0 if there is none."""
    start()
    return ggml("backend_dev_by_type", _ACCELERATOR) or 0


def stored_as(kind: str, rows: Floats) -> NDArray[np.uint8]:
    """Rows of numbers as rows of bytes, in one of ggml's types that needs no importance matrix."""
    number, width = type_number(kind), rows.shape[-1]
    stored = np.empty((*rows.shape[:-1], row_size(number, width)), np.uint8)
    places = rows.ctypes.data, stored.ctypes.data
    ggml("quantize_chunk", number, *places, 0, rows.size // width, width, None)
    return stored


class Graph:
    """Its tensors last until the `with` block ends."""

    def __init__(self, threads: int = 1) -> None:
        start()
        initialise = declare("ggml_init", c_void_p, _InitParams)
        self._context = initialise(_InitParams(_DESCRIPTORS_SIZE, None, True))
        self._backend = ggml("backend_init_by_type", _CPU, None)
        self._cleanup = ExitStack()
        self._cleanup.callback(ggml, "free", self._context)
        self._cleanup.callback(ggml, "backend_free", self._backend)
        declare_for_cpu("ggml_backend_set_n_threads", None, c_void_p, c_int)(self._backend, threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def node(self, operation: str, *arguments: Any) -> Tensor:
        """`node("mul_mat", a, b)` is `ggml_mul_mat(context, a, b)`."""
        return Tensor.from_address(ggml(operation, self._context, *arguments))

    def leaf(self, kind: str, content: NDArray[Any], width: int, buffer_type: int = 0) -> Tensor:
        """A tensor that holds these rows, each of which stands for `width` numbers."""
        tensor = self._empty(kind, (*content.shape[:-1], width), buffer_type)
        ggml("backend_tensor_set", tensor, content.ctypes.data, 0, content.nbytes)
        return tensor

    def repacking_buffer_type(self, kind: str) -> int:
        """Where ggml would lay such weights out anew for its faster kernels, or 0 if nowhere."""
        cpu, shape = ggml("backend_dev_by_type", _CPU), (64, 256)
        find = declare_for_cpu(
            "ggml_backend_dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p
        )
        for buffer_type in itertools.takewhile(bool, find(cpu)):
            weights, inputs = self._empty(kind, shape, buffer_type), self._empty("F32", shape)
            product = self.node("mul_mat", weights, inputs)
            if ggml("backend_dev_supports_op", cpu, product, result=c_bool):
                return int(buffer_type)
        return 0

    def runner(self, node: Tensor, hook: Callable[[int], object] = id) -> Callable[[], Floats]:
        """What computes a node of leaves. `hook` is shown the node first, as `cb_eval` is."""
        graph = ggml("new_graph_custom", self._context, 16, 0)
        ggml("build_forward_expand", graph, node)
        self._allocate(node)
        output = ctypes.cast(node.data, ctypes.POINTER(c_float))

        def run() -> Floats:
            hook(ctypes.addressof(node))
            ggml("backend_graph_compute", self._backend, graph)
            return np.ctypeslib.as_array(output, node.ne[::-1])

        return run

    def _empty(self, kind: str, shape: Sequence[int], buffer_type: int = 0) -> Tensor:
        tensor = self.node("new_tensor_4d", type_number(kind), *[*shape[::-1], 1, 1, 1][:4])
        self._allocate(tensor, buffer_type)
        ggml("backend_buffer_set_usage", tensor.buffer, WEIGHTS_USAGE)
        return tensor

    def _allocate(self, tensor: Tensor, buffer_type: int = 0) -> None:
        buffer_type = buffer_type or ggml("backend_cpu_buffer_type")
        size = ggml("backend_buft_get_alloc_size", buffer_type, tensor)
        buffer = ggml("backend_buft_alloc_buffer", buffer_type, size)
        self._cleanup.callback(ggml, "backend_buffer_free", buffer)
        ggml("backend_tensor_alloc", buffer, tensor, ggml("backend_buffer_get_base", buffer))
