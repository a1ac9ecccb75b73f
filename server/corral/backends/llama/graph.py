"""Looking into the graph that llama.cpp builds for a call."""

import ctypes
from collections.abc import Callable
from ctypes import c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

import llama_cpp

from corral.backends.llama.runtime import declare

_WEIGHTS = 1

buffer_usage = declare("ggml_backend_buffer_get_usage", c_int, c_void_p)
_operation_name = declare("ggml_op_name", c_char_p, c_int)
_buffer_name = declare("ggml_backend_buffer_name", c_char_p, c_void_p)


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`."""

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
        ("padding", c_char * 8),
    )

    @property
    def operation(self) -> str:
        return str(_operation_name(self.op).decode())

    @property
    def buffer_name(self) -> str:
        return str(_buffer_name(self.buffer).decode())


def multiplied_weights(run: Callable[..., object]) -> list[Tensor]:
    """The weights that a model uses whole, as matrices. They live as long as it does.

    llama.cpp has no call that lists them, so `run(cb_eval=...)` makes a context and one call.
    """
    found: dict[int, Tensor] = {}
    unfit: set[int] = set()

    def see(address: int, _asking: bool, _data: object) -> bool:
        node = Tensor.from_address(address)
        for place, source in enumerate(node.src):
            if source and place == 0 and node.operation == "MUL_MAT":
                factor = Tensor.from_address(source)
                if (
                    factor.buffer
                    and buffer_usage(factor.buffer) == _WEIGHTS
                    and not factor.view_src
                ):
                    found[source] = factor
            elif source and node.operation != "GET_ROWS":
                unfit.add(source)  # A view, say, keeps the type and address that it was made with.
        return False

    run(cb_eval=llama_cpp.ggml_backend_sched_eval_callback(see))
    return [t for address, t in found.items() if address not in unfit and t.ne[2:] == [1, 1]]
