"""The devices that this build of llama.cpp can compute on."""

from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Final

from corral.backends.llama.runtime import declare, start
from corral.protocol import Device
from corral.system import free_memory

_KINDS: Final = ("cpu", "gpu", "igpu", "accel")

_count = declare("ggml_backend_dev_count", c_size_t)
_get = declare("ggml_backend_dev_get", c_void_p, c_size_t)
_name = declare("ggml_backend_dev_name", c_char_p, c_void_p)
_description = declare("ggml_backend_dev_description", c_char_p, c_void_p)
_kind = declare("ggml_backend_dev_type", c_int, c_void_p)
_memory = declare("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_backend = declare("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_backend_name = declare("ggml_backend_reg_name", c_char_p, c_void_p)


def list_devices() -> list[Device]:
    start()
    return [_describe(_get(index)) for index in range(_count())]


def device_handles(names: Sequence[str]) -> list[int]:
    handles = {_name(handle).decode(): handle for handle in map(_get, range(_count()))}
    return [handles[name] for name in names]


def _describe(handle: int) -> Device:
    free, total = c_size_t(), c_size_t()
    _memory(handle, byref(free), byref(total))
    return Device(
        name=_name(handle).decode(),
        description=_description(handle).decode().strip(),
        backend=_backend_name(_backend(handle)).decode(),
        kind=(kind := _KINDS[_kind(handle)]),
        total_memory=total.value,
        free_memory=free_memory() if kind == "cpu" else free.value,  # ggml calls all RAM free.
    )
