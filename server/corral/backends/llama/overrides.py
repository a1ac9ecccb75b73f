"""llama.cpp's arrays that say where tensors go, and what a file's metadata is taken to be.

Each ends in an entry of zeros, and must live as long as the model that it is given to.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

import llama_cpp

from corral.backends.llama.devices import HOST, buffer_types
from corral.errors import ModelError
from corral.modelinfo.footprint import EXPERT_TENSORS
from corral.protocol import Load, MetadataValue

_VALUE_FIELDS = {
    bool: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
    int: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
    float: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "val_f64"),
    str: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
}


class _TensorOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def tensor_overrides(spec: Load, *, has_gpus: bool) -> Any:
    """A tensor follows the first pattern that matches it, so the operator's come first."""
    places = dict(spec.override_tensor)
    if has_gpus and spec.n_cpu_moe:
        layers = "|".join(map(str, range(spec.n_cpu_moe)))
        places[rf"^blk\.({layers})\.{EXPERT_TENSORS}"] = HOST
    # Finding an RPC device's buffer type connects to its server, which most loads need not do.
    types = buffer_types() if places else {}
    if unknown := set(places.values()) - types.keys():
        known = ", ".join(types)
        raise ModelError(f"override_tensor names {min(unknown)}. The buffer types are: {known}.")
    entries = [_TensorOverride(pattern.encode(), types[name]) for pattern, name in places.items()]
    return (_TensorOverride * (len(entries) + 1))(*entries)


def metadata_overrides(values: Mapping[str, MetadataValue]) -> Any:
    entries = (llama_cpp.llama_model_kv_override * (len(values) + 1))()
    for entry, (key, value) in zip(entries, values.items(), strict=False):
        entry.key = key.encode()
        entry.tag, field = _VALUE_FIELDS[type(value)]
        setattr(entry.value, field, value.encode() if isinstance(value, str) else value)
    return entries
