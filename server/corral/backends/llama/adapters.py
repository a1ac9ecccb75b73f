"""A model's LoRA adapters."""

import ctypes
import os
from collections.abc import Sequence

import llama_cpp

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.runtime import declare, forget_errors, last_error
from corral.errors import ModelError
from corral.protocol import Adapters

_set_adapters = declare(
    "llama_set_adapters_lora",
    ctypes.c_int32,
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_void_p,
)


class AdapterSwitch:
    """Adapters apply to a whole context. The model frees them."""

    def __init__(self, context: DecoderContext, paths: Sequence[str]) -> None:
        self.active: Adapters = ()
        self._context = context
        self._handles = []
        for path in paths:
            forget_errors()
            handle = llama_cpp.llama_adapter_lora_init(context.model.handle, os.fsencode(path))
            if not handle:
                raise ModelError(f"The adapter {path} does not fit this model: {last_error()}")
            self._handles.append(handle)

    def use(self, adapters: Adapters) -> None:
        """A change makes the next call rebuild its graph and buffers."""
        size = len(adapters)
        handles = (ctypes.c_void_p * size)(
            *(ctypes.cast(self._handles[i], ctypes.c_void_p) for i, _ in adapters)
        )
        scales = (ctypes.c_float * size)(*(scale for _, scale in adapters))
        _set_adapters(self._context.handle, handles, size, scales)
        self.active = adapters
