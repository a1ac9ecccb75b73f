"""A model's LoRA adapters."""

import os
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_size_t, c_void_p, cast

import llama_cpp

from corral.backends.llama.context import DecoderContext
from corral.backends.llama.runtime import create, declare
from corral.protocol import Adapters

_set_adapters = declare("llama_set_adapters_lora", c_int32, c_void_p, c_void_p, c_size_t, c_void_p)


class AdapterSwitch:
    """Adapters apply to a whole context. The model frees them."""

    def __init__(self, context: DecoderContext, paths: Sequence[str]) -> None:
        self.active: Adapters = ()
        self._context = context
        load, model = llama_cpp.llama_adapter_lora_init, context.model.handle
        self._handles = [
            create(f"The adapter {path} does not fit this model", load, model, os.fsencode(path))
            for path in paths
        ]

    def use(self, adapters: Adapters) -> None:
        """A change makes the next call rebuild its graph and buffers."""
        size = len(adapters)
        handles = (c_void_p * size)(*(cast(self._handles[at], c_void_p) for at, _ in adapters))
        scales = (c_float * size)(*(scale for _, scale in adapters))
        _set_adapters(self._context.handle, handles, size, scales)
        self.active = adapters
