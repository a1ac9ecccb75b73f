"""A model's weights, loaded onto their devices."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from corral.backends.llama.devices import device_handle
from corral.backends.llama.overrides import metadata_overrides, tensor_overrides
from corral.backends.llama.runtime import create, start
from corral.backends.llama.vocab import Vocab
from corral.modelinfo.header import Header, read_header
from corral.protocol import Load, MetadataValue

_PROBE_TOKENS = 32


def _load_mode(spec: Load) -> int:
    if spec.use_mlock:
        mapped = spec.use_mmap is not False
        return llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped else llama_cpp.LLAMA_LOAD_MODE_MLOCK
    if spec.use_mmap is None:
        return llama_cpp.LLAMA_LOAD_MODE_AUTO
    return llama_cpp.LLAMA_LOAD_MODE_MMAP if spec.use_mmap else llama_cpp.LLAMA_LOAD_MODE_NONE


def _without_vocabulary(header: Header) -> dict[str, MetadataValue]:
    """Building a vocabulary is most of a dry run's time, and only its size bears on a buffer."""
    if not (header.causal and header.vocab_size):
        return {}
    return {"tokenizer.ggml.model": "none", f"{header.architecture}.vocab_size": header.vocab_size}


class Model:
    def __init__(
        self,
        spec: Load,
        gpus: Sequence[str] = (),
        gpu_layers: int = 0,
        *,
        header: Header | None = None,
        mtp_head: bool = False,
        dry_run: bool = False,
        progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`header` saves reading it again. `progress` is told the share of the weights read.

        In a `dry_run` nothing is allocated, for the model or its contexts, and nothing can be run.
        """
        start()
        self.path = path = Path(spec.path)
        self.header = header = header or read_header(path)
        metadata = spec.override_kv | (_without_vocabulary(header) if dry_run else {})
        params: Any = llama_cpp.llama_model_default_params()
        # The arrays must live as long as the model.
        self._devices = (ctypes.c_void_p * (len(gpus) + 1))(*map(device_handle, gpus))
        self._tensor_overrides = tensor_overrides(spec, has_gpus=bool(gpus))
        self._split = (ctypes.c_float * llama_cpp.llama_max_devices())(*spec.tensor_split)
        self._metadata = metadata_overrides(metadata)
        params.devices = ctypes.addressof(self._devices)
        params.tensor_buft_overrides = ctypes.addressof(self._tensor_overrides)
        params.tensor_split, params.kv_overrides = self._split, self._metadata
        params.n_gpu_layers = gpu_layers
        if len(gpus) > 1:
            params.split_mode = getattr(llama_cpp, f"LLAMA_SPLIT_MODE_{spec.split_mode.upper()}")
        params.no_alloc = dry_run
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE if dry_run else _load_mode(spec)
        params.use_extra_bufts = not spec.no_extra_bufts
        params.load_mtp = mtp_head

        def on_progress(share: float, _: object) -> bool:
            progress(share)
            return True

        params.progress_callback = llama_cpp.llama_progress_callback(on_progress)
        load = llama_cpp.llama_model_load_from_file
        handle = create(f"{path} cannot be loaded", load, os.fsencode(path), params)
        weakref.finalize(self, llama_cpp.llama_model_free, handle)

        self.handle = handle
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(handle)
        )
        self.architecture = self.header.architecture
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
    def vocab(self) -> Vocab:
        return Vocab(self.handle, owner=self)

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
