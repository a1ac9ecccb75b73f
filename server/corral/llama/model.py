"""A model's weights and metadata."""

import ctypes
import os
import weakref
from pathlib import Path

import llama_cpp

from corral.errors import ModelError
from corral.llama.runtime import last_error, start
from corral.llama.vocab import Vocab

_WEIGHT_TYPES = {
    str(number): name.removeprefix("LLAMA_FTYPE_").partition("_")[2]
    for name, number in vars(llama_cpp).items()
    if name.startswith("LLAMA_FTYPE_")
}


class Model:
    def __init__(self, path: Path) -> None:
        start()
        params = llama_cpp.llama_model_default_params()
        handle = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if not handle:
            raise ModelError(f"{path} cannot be loaded: {last_error()}")
        weakref.finalize(self, llama_cpp.llama_model_free, handle)

        self.path = path
        self.handle = handle
        self.vocab = Vocab(self)
        self.architecture = self.metadata("general.architecture") or ""
        self.parameters: int = llama_cpp.llama_model_n_params(handle)
        self.weight_type = _WEIGHT_TYPES.get(self.metadata("general.file_type") or "", "unknown")
        self.size: int = llama_cpp.llama_model_size(handle)
        self.trained_ctx_size: int = llama_cpp.llama_model_n_ctx_train(handle)
        self.dimensions: int = llama_cpp.llama_model_n_embd_out(handle)
        self.label_count: int = llama_cpp.llama_model_n_cls_out(handle)
        self.window: int = llama_cpp.llama_model_n_swa(handle)
        """How far back sliding-window layers look, or 0 without them."""
        self.recurrent: bool = llama_cpp.llama_model_is_recurrent(
            handle
        ) or llama_cpp.llama_model_is_hybrid(handle)
        self.autoregressive: bool = not (
            self.metadata(f"{self.architecture}.attention.causal") == "false"
            or llama_cpp.llama_model_has_encoder(handle)
            or llama_cpp.llama_model_is_diffusion(handle)
        )

    def metadata(self, key: str) -> str | None:
        """A scalar from the GGUF header, as llama.cpp prints it."""

        def read(size: int) -> tuple[int, bytes]:
            buffer = ctypes.create_string_buffer(size + 1)
            length = llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), buffer, size + 1)
            return length, buffer.value

        length, _ = read(0)
        return None if length < 0 else read(length)[1].decode(errors="replace")
