"""A model's weights and metadata."""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from corral.backends.llama.devices import device_handles
from corral.backends.llama.options import load_mode
from corral.backends.llama.runtime import declare, last_error, start
from corral.backends.llama.vocab import Vocab
from corral.errors import ModelError
from corral.protocol import Load

_PROBE_TOKENS = 32


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_on_cpu(layers: int) -> list[_Override]:
    numbers = "|".join(map(str, range(layers)))
    pattern = rf"^blk\.({numbers})\.ffn_(up|down|gate|gate_up)_(ch)?exps".encode()
    on_cpu = declare("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    return [_Override(pattern, on_cpu)] if layers else []


class Model:
    def __init__(
        self,
        spec: Load,
        gpus: Sequence[str] = (),
        gpu_layers: int = 0,
        *,
        head: bool = False,
        progress: Callable[[float], None] = lambda _: None,
    ) -> None:
        """`head` loads the file's MTP head too. `progress` is told the share of weights read."""
        start()
        path = Path(spec.path)
        params: Any = llama_cpp.llama_model_default_params()
        # Both arrays end in NULL, and must live as long as the model.
        self._devices = (ctypes.c_void_p * (len(gpus) + 1))(*device_handles(gpus))
        self._overrides = (_Override * 2)(*_experts_on_cpu(spec.n_cpu_moe if gpus else 0))
        params.devices = ctypes.addressof(self._devices)
        params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        params.n_gpu_layers = gpu_layers
        params.load_mode = load_mode(spec)
        params.use_extra_bufts = not spec.no_extra_bufts
        params.load_mtp = head

        def go_on(share: float, _: object) -> bool:
            progress(share)
            return True

        params.progress_callback = llama_cpp.llama_progress_callback(go_on)
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise ModelError(f"{path} cannot be loaded: {last_error()}")
        weakref.finalize(self, llama_cpp.llama_model_free, handle)

        self.path = path
        self.handle = handle
        self.has_head = head
        self.vocab = Vocab(handle, owner=self)
        self.architecture = self.metadata("general.architecture") or ""
        self.parameters: int = llama_cpp.llama_model_n_params(handle)
        self.size: int = llama_cpp.llama_model_size(handle)
        self.trained_ctx_size: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.dimensions: int = llama_cpp.llama_model_n_embd_out(handle)
        self.label_count: int = llama_cpp.llama_model_n_cls_out(handle)
        self.window: int = llama_cpp.llama_model_n_swa(handle)
        """How far back sliding-window layers look, or 0 without them."""
        self.recurrent: bool = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        self.attends = not llama_cpp.llama_model_is_recurrent(handle)
        rope = llama_cpp.llama_model_rope_type(handle)
        self.positions_are_linear = rope in (
            llama_cpp.LLAMA_ROPE_TYPE_NORM,
            llama_cpp.LLAMA_ROPE_TYPE_NEOX,
        )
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
        if not (context := llama_cpp.llama_init_from_model(self.handle, params)):
            raise ModelError(f"{self.path} cannot be run: {last_error()}")
        remembers = bool(llama_cpp.llama_get_memory(context))
        causal: bool = llama_cpp.llama_get_causal_attn(context)
        llama_cpp.llama_free(context)
        return remembers and causal

    @property
    def attention(self) -> dict[str, int]:
        """The context parameter that lets a bidirectional model's tokens see later ones."""
        bidirectional = {"attention_type": llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL}
        return {} if self.autoregressive else bidirectional

    def metadata(self, key: str) -> str | None:
        """A scalar from the GGUF header, as llama.cpp prints it."""

        def read(size: int) -> tuple[int, bytes]:
            buffer = ctypes.create_string_buffer(size + 1)
            length = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
            return length, buffer.value

        length, _ = read(0)
        return None if length < 0 else read(length)[1].decode(errors="replace")
