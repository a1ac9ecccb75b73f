"""One context's connection to the kernels."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_void_p

from corral.backends.kernels.workspace import GGML_FUNCTIONS, LIBC_FUNCTIONS, Kernel, Workspace
from corral.backends.llama.ggml import Tensor
from corral.backends.llama.runtime import declare

_libc = ctypes.CDLL(None)
_Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)


class Hook:
    """It owns the workspace of the compiled `cb_eval`, and answers that callback's questions."""

    def __init__(
        self,
        callback: int,
        threads: int,
        adopt_weight: Callable[[Tensor], None],
        find_kernel: Callable[[Tensor], Kernel | None],
        accelerator: int = 0,
    ) -> None:
        """`adopt_weight` attaches a `PackedWeight` to a weight, unless that may change.

        The nodes that the device `accelerator` could take are left alone.
        """

        def adopt(address: int) -> None:
            adopt_weight(Tensor.from_address(address))

        def find(address: int) -> int:
            kernel = find_kernel(Tensor.from_address(address))
            return ctypes.addressof(kernel) if kernel else 0

        self._functions = {
            "adopt_weight": ctypes.CFUNCTYPE(None, c_void_p)(adopt),
            "find_kernel": ctypes.CFUNCTYPE(c_void_p, c_void_p)(find),
            **{name: getattr(_libc, name) for name in LIBC_FUNCTIONS},
            **{name: declare(name, None) for name in GGML_FUNCTIONS},
        }
        addresses = {name: ctypes.cast(each, c_void_p) for name, each in self._functions.items()}
        self._workspace = Workspace(threads=threads, accelerator=accelerator, **addresses)
        self._callback = _Callback(callback)
        weakref.finalize(self, _free_memory, self._workspace).atexit = False
        self.callback = callback
        self.user_data = ctypes.addressof(self._workspace)

    def __call__(self, node: int) -> None:
        """Do what the callback would, for a graph whose `cb_eval` has other work too."""
        self._callback(node, True, self.user_data)

    def begin_call(self) -> None:
        """Forget the plans of a call that failed before any kernel ran."""
        self._workspace.has_run = 1

    @property
    def is_batch_invariant(self) -> bool:
        """Whether the kernels have computed every product and all attention so far.

        An accelerator takes only large batches, so small ones do not show what it will do.
        """
        return not (self._workspace.declined_nodes or self._workspace.accelerator)


def _free_memory(workspace: Workspace) -> None:
    for address in workspace.memory:
        _libc.free(c_void_p(address))
