"""llama.cpp's quantizer, for the weight types that numpy does not write."""

import ctypes
import os
from pathlib import Path

import llama_cpp

from corral.backends.llama import runtime
from corral.errors import ModelError

_SCORING_HEAD = rb"^cls\."
_BUFFER_BYTES = 256 << 20


def quantize(source: Path, target: Path, weight_type: str) -> None:
    """Writes the GGUF `source` again in a type such as Q4_K_M. A scoring head stays F32."""
    runtime.start()
    override = llama_cpp.llama_model_tensor_override
    # llama.cpp reads the array up to its second entry, which is all zeroes.
    overrides = (override * 2)(override(_SCORING_HEAD, llama_cpp.GGML_TYPE_F32))
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{weight_type}")
    params.tt_overrides = overrides
    params.max_buf_size = _BUFFER_BYTES
    runtime.forget_errors()
    if llama_cpp.llama_model_quantize(
        os.fsencode(source), os.fsencode(target), ctypes.byref(params)
    ):
        raise ModelError(f"Cannot quantize to {weight_type}: {runtime.last_error()}")
