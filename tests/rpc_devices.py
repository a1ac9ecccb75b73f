"""Devices that are not the CPU, on any machine: llama.cpp's RPC servers, on loopback.

To llama.cpp each is a GPU with memory of its own. A server has one client at a time, so each
worker needs its own. The protocol has no authentication, and they listen on nothing but loopback.
"""

import ctypes
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_void_p
from pathlib import Path

import psutil

from corral.backends.llama.runtime import declare, start

GIB = 2**30
_GET_MEMORY, _ALLOCATE = 2, 1
"""These are places in ggml's tables of functions for a device and for a buffer type."""


@contextmanager
def rpc_devices(*free_bytes, largest_buffer=0):
    """Yields an address for each size, which is what that device says it has free.

    With `largest_buffer`, an allocation of more bytes fails, whatever the device has said.
    """
    with ExitStack() as stack:
        servers = {}
        for free in free_bytes:
            address = free_address()
            command = [sys.executable, "-m", __name__, address, str(free), str(largest_buffer)]
            server = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parents[1]))
            stack.callback(server.kill)
            servers[address] = server
        for server in servers.values():
            _wait_until_listening(server)
        yield list(servers)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def _wait_until_listening(server):
    from tests.support import wait_for  # A device's own process has no use for its imports.

    def listens():
        assert server.poll() is None, "llama.cpp must be built with RPC: run scripts/setup"
        return any(c.status == "LISTEN" for c in psutil.Process(server.pid).net_connections())

    wait_for(listens)


def _table(handle):
    return ctypes.cast(handle, POINTER(c_void_p))


def _serve(address, free, largest_buffer):
    start()
    device = declare("ggml_backend_dev_by_name", c_void_p, c_char_p)(b"CPU")
    buffer_type = declare("ggml_backend_cpu_buffer_type", c_void_p)()
    Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)  # noqa: N806
    allocate = Allocate(_table(buffer_type)[_ALLOCATE])

    @CFUNCTYPE(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    def get_memory(_, free_bytes, total_bytes):
        free_bytes[0] = total_bytes[0] = free

    @Allocate
    def allocate_if_small(kind, size):
        return None if 0 < largest_buffer < size else allocate(kind, size)

    _table(device)[_GET_MEMORY] = ctypes.cast(get_memory, c_void_p)
    _table(buffer_type)[_ALLOCATE] = ctypes.cast(allocate_if_small, c_void_p)
    parameters = c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
    run = declare("ggml_backend_rpc_start_server", None, *parameters)
    run(address.encode(), None, 1, 1, ctypes.byref(c_void_p(device)))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
