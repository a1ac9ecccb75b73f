"""Showing the attention kernel which position each KV cell holds.

llama.cpp's C interface does not tell, so this calls a few of its C++ methods by their symbols.
The exact pin of llama-cpp-python covers them, and what they give is checked before it is used.
"""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_char_p, c_int32, c_size_t, c_void_p

from corral.backends.llama.ggml import Tensor
from corral.backends.llama.runtime import declare

_CACHE = "llama_kv_cache"
_PARTS = {
    "llama_kv_cache_iswa": ("get_base", "get_swa"),
    "llama_memory_hybrid": ("get_mem_attn",),
    "llama_memory_hybrid_iswa": ("get_mem_attn",),
}
"""For each class of memory that is made of others, the methods that return those."""
_WORD = ctypes.sizeof(c_void_p)
_WORDS_BEFORE_POSITIONS = (7, 4)
"""In `llama_kv_cells`, a flag and a `std::set`, as libstdc++ and libc++ lay them out."""
_EMPTY = -1


class _Vector(ctypes.Structure):
    """A `std::vector`."""

    _fields_ = (("begin", c_size_t), ("end", c_size_t), ("capacity_end", c_size_t))

    def int32s(self) -> list[int]:
        return list((c_int32 * ((self.end - self.begin) // 4)).from_address(self.begin))


def expose_positions(memory: int) -> bool:
    """Attach their cells' positions to each layer's keys. The memory must be empty.

    Returns whether that succeeded for all of the memory's attention.
    """
    with suppress(AttributeError, KeyError):  # The build hides a symbol, or the class is unknown.
        return all(map(_expose, _kv_caches(memory)))
    return False


def window_cache(memory: int) -> int | None:
    """The part of a memory that holds its sliding-window layers alone, which is a memory too."""
    with suppress(AttributeError, KeyError):
        caches = list(_kv_caches(memory))
        return caches[1] if len(caches) > 1 else None
    return None


def _kv_caches(memory: int) -> Iterator[int]:
    if (name := _class_name(memory)) == _CACHE:
        yield memory
    elif name != "llama_memory_recurrent":
        for method in _PARTS[name]:
            yield from _kv_caches(declare(_symbol(name, method, "v"), c_void_p, c_void_p)(memory))


def _expose(cache: int) -> bool:
    layers = declare(_symbol(_CACHE, "get_layer_ids", "v"), _Vector, c_void_p)(cache).int32s()
    keys_of = declare(_symbol(_CACHE, "get_k_storage", "i"), c_void_p, c_void_p, c_int32)
    cells = declare(_symbol(_CACHE, "get_cells", "i"), c_void_p, c_void_p, c_int32)(cache, 0)
    keys = [Tensor.from_address(keys_of(cache, layer)) for layer in layers]
    for words in _WORDS_BEFORE_POSITIONS if keys else ():
        positions, count = _Vector.from_address(cells + words * _WORD), keys[0].ne[1]
        if positions.end - positions.begin == 4 * count and set(positions.int32s()) == {_EMPTY}:
            for each in keys:
                each.attachment = ctypes.addressof(positions)
            return True
    return not keys


def _class_name(instance: int) -> str:
    """From the `type_info` that precedes the table of a C++ object's virtual methods."""
    type_info = c_size_t.from_address(c_size_t.from_address(instance).value - _WORD).value
    # Apple's Arm ABI keeps a flag in the top bit of the name's address.
    name = c_char_p(c_size_t.from_address(type_info + _WORD).value & ~(1 << 63)).value or b""
    return name.decode().lstrip("0123456789")


def _symbol(owner: str, method: str, parameters: str) -> str:
    """Of a const method, as the Itanium ABI spells it."""
    return f"_ZNK{len(owner)}{owner}{len(method)}{method}E{parameters}"
