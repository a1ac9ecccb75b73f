"""A model's settings as llama.cpp's parameters."""

from typing import Any

import llama_cpp

from corral.protocol import Load

_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
}


def context_parameters(spec: Load) -> dict[str, Any]:
    return {
        "type_k": _CACHE_TYPES[spec.cache_type_k],
        "type_v": _CACHE_TYPES[spec.cache_type_v],
        "flash_attn_type": _FLASH_ATTENTION[spec.flash_attn_type],
        "swa_full": True,
        "rope_freq_base": spec.rope_freq_base or 0,
        "rope_freq_scale": spec.rope_freq_scale or 0,
    }


def load_mode(spec: Load) -> int:
    if spec.use_mlock:
        mapped = spec.use_mmap is not False
        return llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK if mapped else llama_cpp.LLAMA_LOAD_MODE_MLOCK
    if spec.use_mmap is None:
        return llama_cpp.LLAMA_LOAD_MODE_AUTO
    return llama_cpp.LLAMA_LOAD_MODE_MMAP if spec.use_mmap else llama_cpp.LLAMA_LOAD_MODE_NONE
