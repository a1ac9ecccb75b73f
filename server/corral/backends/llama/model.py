"""A model's weights, loaded onto their devices."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from corral.backends.llama.devices import device_handles
from corral.backends.llama.runtime import create, declare, start
from corral.backends.llama.vocab import Vocab
from corral.modelinfo.footprint import EXPERT_TENSORS
from corral.modelinfo.header import Header, read_header
from corral.protocol import Load

_PROBE_TOKENS = 32


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_on_cpu(layers: int) -> list[_Override]:
    numbers = "|".join(map(str, range(layers)))
    pattern = rf"^blk\.({numbers})\.{EXPERT_TENSORS}".encode()
    on_cpu = declare("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    return [_Override(pattern, on_cpu)] if layers else []


def _load_mode(spec: Load) -> int:
    if spec.use_mlock:
        mapped = spec.use_mmap is not False
        return llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped else llama_cpp.LLAMA_LOAD_MODE_MLOCK
    if spec.use_mmap is None:
        return llama_cpp.LLAMA_LOAD_MODE_AUTO
    return llama_cpp.LLAMA_LOAD_MODE_MMAP if spec.use_mmap else llama_cpp.LLAMA_LOAD_MODE_NONE


class Model:
    def __init__(
        self,
        spec: Load,
        gpus: Sequence[str] = (),
        gpu_layers: int = 0,
        *,
        header: Header | None = None,
        mtp_head: bool = False,
        progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`header` saves reading it again. `progress` is told the share of the weights read."""
        start()
        path = Path(spec.path)
        params: Any = llama_cpp.llama_model_default_params()
        # Both arrays end in NULL, and must live as long as the model.
        self._devices = (ctypes.c_void_p * (len(gpus) + 1))(*device_handles(gpus))
        self._overrides = (_Override * 2)(*_experts_on_cpu(spec.n_cpu_moe if gpus else 0))
        params.devices = ctypes.addressof(self._devices)
        params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        params.n_gpu_layers = gpu_layers
        params.load_mode = _load_mode(spec)
        params.use_extra_bufts = not spec.no_extra_bufts
        params.load_mtp = mtp_head

        def on_progress(share: float, _: object) -> bool:
            progress(share)
            return True

        params.progress_callback = llama_cpp.llama_progress_callback(on_progress)
        load = llama_cpp.llama_model_load_from_file
        handle = create(f"{path} cannot be loaded", load, os.fsencode(path), params)
        weakref.finalize(self, llama_cpp.llama_model_free, handle)

        self.path = path
        self.handle = handle
        self.header = header or read_header(path)
        self.has_mtp_head = mtp_head
        self.vocab = Vocab(handle, owner=self)
        self.architecture = self.header.architecture
        self.parameters: int = llama_cpp.llama_model_n_params(handle)
        self.size: int = llama_cpp.llama_model_size(handle)
        self.trained_ctx_size: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.dimensions: int = llama_cpp.llama_model_n_embd_out(handle)
        self.label_count: int = llama_cpp.llama_model_n_cls_out(handle)
        self.window: int = llama_cpp.llama_model_n_swa(handle)
        """How far back sliding-window layers look, or 0 without them."""
        self.attends = not llama_cpp.llama_model_is_recurrent(handle)
        self.recurrent: bool = not self.attends or llama_cpp.llama_model_is_hybrid(handle)
        linear = llama_cpp.LLAMA_ROPE_TYPE_NORM, llama_cpp.LLAMA_ROPE_TYPE_NEOX
        self.positions_are_linear = llama_cpp.llama_model_rope_type(handle) in linear
        """Whether moving a token is one rotation of its key."""

    @cached_property
    def autoregressive(self) -> bool:
        """Whether tokens attend only to earlier ones, which it remembers from call to call.

        llama.cpp decides this by architecture as well as by `attention.causal`, and shows its
        decision only in a context.
        """
        # llama.cpp gives T5's encoder and llama-embed a memory, which their graphs never read.
        if llama_cpp.llama_model_has_encoder(self.handle) or self.architecture == "llama-embed":
            return False
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = _PROBE_TOKENS
        failure = f"{self.path} cannot be run"
        context = create(failure, llama_cpp.llama_init_from_model, self.handle, params)
        remembers = bool(llama_cpp.llama_get_memory(context))
        causal: bool = llama_cpp.llama_get_causal_attn(context)
        llama_cpp.llama_free(context)
        return remembers and causal
