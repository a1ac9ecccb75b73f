"""The devices that this build of llama.cpp can compute on."""

from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Final

from msgspec.structs import replace

from corral.backends.llama.runtime import declare, declare_for, start
from corral.errors import ModelError
from corral.protocol import Device
from corral.system import free_memory

HOST = "CPU"
"""The name of the CPU, whose memory is the host's."""

_KINDS: Final = ("cpu", "gpu", "igpu", "accel")
_COSTLY_TO_ASK = ("CUDA", "ROCm")
"""A process that asks such a device for its memory holds hundreds of MiB of it from then on."""

_asked: set[str] = set()

_count = declare("ggml_backend_dev_count", c_size_t)
_get = declare("ggml_backend_dev_get", c_void_p, c_size_t)
_name = declare("ggml_backend_dev_name", c_char_p, c_void_p)
_description = declare("ggml_backend_dev_description", c_char_p, c_void_p)
_kind = declare("ggml_backend_dev_type", c_int, c_void_p)
_memory = declare("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
_backend = declare("ggml_backend_dev_backend_reg", c_void_p, c_void_p)
_backend_name = declare("ggml_backend_reg_name", c_char_p, c_void_p)
_register = declare("ggml_backend_register", None, c_void_p)
_buffer_type = declare("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
_buffer_type_name = declare("ggml_backend_buft_name", c_char_p, c_void_p)


def add_rpc_servers(addresses: Sequence[str]) -> None:
    """Their devices are named RPC0, RPC1 and so on, in this order."""
    start()
    for address in addresses:
        if not (add := declare_for("RPC", "ggml_backend_rpc_add_server", c_void_p, c_char_p)):
            raise ModelError("rpc needs a llama.cpp that was built with it. Run scripts/setup.")
        if not (server := add(address.encode())):
            raise ModelError(f"rpc: no RPC server of this llama.cpp version answers at {address}.")
        _register(server)


def list_devices() -> list[Device]:
    return [measured(device) for device in find_devices()]


def list_in_worker() -> list[Device]:
    """The devices, with a memory of 0 for each CUDA device that this process does not use."""
    return [
        device
        if device.backend in _COSTLY_TO_ASK and device.name not in _asked
        else measured(device)
        for device in find_devices()
    ]


def find_devices() -> list[Device]:
    """The devices without their memory."""
    return [_describe(handle) for handle in _handles().values()]


def measured(device: Device) -> Device:
    _asked.add(device.name)
    free, total = c_size_t(), c_size_t()
    _memory(device_handle(device.name), byref(free), byref(total))
    is_host = device.kind == "cpu"  # ggml calls all RAM free.
    available = free_memory() if is_host else free.value
    return replace(device, total_memory=total.value, free_memory=available)


def device_handle(name: str) -> int:
    return _handles()[name]


def device_name(handle: int) -> str:
    return str(_name(handle).decode())


def buffer_types() -> dict[str, int]:
    """Each device's buffer type, under the device's name and under its own."""
    types = {name: _buffer_type(handle) for name, handle in _handles().items()}
    return {_buffer_type_name(each).decode(): each for each in types.values()} | types


def _handles() -> dict[str, int]:
    start()
    return {device_name(handle): handle for handle in map(_get, range(_count()))}


def _describe(handle: int) -> Device:
    backend = _backend_name(_backend(handle)).decode()
    description = _description(handle).decode().strip()
    # ggml says that every Metal device has memory of its own, but Apple's use the host's.
    is_unified = backend == "MTL" and description.startswith("Apple")
    kind: Final = "igpu" if is_unified else _KINDS[_kind(handle)]
    return Device(device_name(handle), description, backend, kind, total_memory=0, free_memory=0)
