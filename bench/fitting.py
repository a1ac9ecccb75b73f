"""What corral and llama-server would choose on Macs and NVIDIA cards, computed without either.

`python -m bench.fitting` prints the table of docs/devices.md. llama.cpp's own dry run measures each
plan, on an RPC device that is made to size its tensors as Metal's or CUDA's source does.
"""

import ctypes
import socket
import tempfile
import threading
import time
from bisect import bisect_left
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_size_t, c_void_p
from functools import partial
from pathlib import Path

from bench import model_shapes
from corral.backends.llama import devices
from corral.backends.llama.context import Context
from corral.backends.llama.ggml import Tensor, operation_number, row_size
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.projector import measure_projector
from corral.backends.llama.runtime import declare, start
from corral.errors import ModelError
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Device, Load
from corral.worker.load.dry_run import DryRun, placed
from corral.worker.load.fit import fit
from corral.worker.load.plan import Placement
from corral.worker.load.rooms import find_rooms

GIB, GPU = 2**30, "RPC0"
MACHINES = {
    # A Mac lets its GPU have two thirds of 16 GB, and three quarters of 64. The system takes 4 GiB.
    "16 GB Mac": ("Metal", 32 / 3, 12),
    "64 GB Mac": ("Metal", 48, 60),
    # The driver and a desktop take 1 GiB of a card, and its host has 32 GB.
    "12 GB card": ("CUDA", 11, 28),
    "24 GB card": ("CUDA", 23, 28),
}
"""Each machine's back end, and the GiB that are free on its GPU and on its host."""

_ALLOCATION_SIZE, _OFFLOADS = 5, 11
"""These are places in ggml's tables of functions for a buffer type and for a device."""
_bytes_of = declare("ggml_nbytes", c_size_t, c_void_p)
_is_quantized = declare("ggml_is_quantized", c_bool, ctypes.c_int)


def _is(node, *operations):
    return node.op in map(operation_number, operations)


def _metal_attention(node):
    """The sum of the `ggml_metal_op_flash_attn_ext_extra_*` functions."""
    queries, keys, values = map(Tensor.from_address, node.src[:3])
    mask = Tensor.from_address(node.src[3]).ne[:] if node.src[3] else [0] * 4
    lists = Tensor.from_address(node.src[5]).ne[:] if node.src[5] else [0] * 4
    heads, masks = keys.ne[2] * keys.ne[3], mask[2] * mask[3]
    padding = 64 * ((keys.nb[1] + values.nb[1]) * heads + 2 * mask[1] * masks)
    rows, columns = (1, 32) if queries.ne[1] < 20 else (8, 64)
    blocks = -(-queries.ne[1] // rows) * -(-mask[0] // columns) * masks
    partial_sums = 4 * min(queries.ne[1], 32) * queries.ne[2] * queries.ne[3] * 32
    copies = 2 * (keys.ne[0] + values.ne[0]) * heads * (keys.ne[1] + lists[0] * lists[1])
    return padding + blocks + partial_sums * (values.ne[0] + 2) + copies


def _metal_extra(node, size):
    """What `ggml_backend_metal_buffer_type_get_alloc_size` adds, for the graphs of these models."""
    if _is(node, "FLASH_ATTN_EXT"):
        return _metal_attention(node)
    if _is(
        node, "MUL_MAT_ID"
    ):  # Its map of tiles is counted at an upper bound, a tile for each id.
        experts, ids = Tensor.from_address(node.src[0]).ne[2], Tensor.from_address(node.src[2]).ne
        return 4 + 16 * (ids[0] * ids[1] + experts)
    if _is(node, "TOP_K"):
        return 2 * _bytes_of(node.src[0]) - size
    return size if _is(node, "ARGSORT", "CUMSUM") else 0


def _cuda_extra(node, _size):
    """CUDA pads a quantised row, and converts keys and values only if they are not F16."""
    return row_size(node.type, -node.ne[0] % 512) if _is_quantized(node.type) else 0


class Imitation:
    """An RPC device in this process, which sizes its buffers as `backend` would."""

    def __init__(self):
        self.backend = "CUDA"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        start()
        parameters = c_char_p, c_char_p, c_size_t, c_size_t, c_void_p
        serve = declare("ggml_backend_rpc_start_server", None, *parameters)
        cpu = ctypes.pointer(c_void_p(devices.device_handle(devices.HOST)))
        threading.Thread(
            target=serve, args=(address.encode(), None, 1, 1, cpu), daemon=True
        ).start()
        for _ in range(100):
            with suppress(ModelError):
                devices.add_rpc_servers([address])
                break
            time.sleep(0.05)
        self._size = CFUNCTYPE(c_size_t, c_void_p, c_void_p)(self._allocation_size)
        self._offloads = CFUNCTYPE(c_bool, c_void_p, c_void_p)(self._takes_from_the_host)
        _replace(devices.buffer_types()[GPU], _ALLOCATION_SIZE, self._size)
        _replace(devices.device_handle(GPU), _OFFLOADS, self._offloads)

    def _allocation_size(self, _, address):
        extra, size = _metal_extra if self.backend == "Metal" else _cuda_extra, _bytes_of(address)
        return size + extra(Tensor.from_address(address), size)

    def _takes_from_the_host(self, _, address):
        """For a large batch, both copy the host's weights over and compute on the GPU."""
        node = Tensor.from_address(address)
        if _is(node, "MUL_MAT", "MUL_MAT_ID"):
            return node.ne[2 if _is(node, "MUL_MAT_ID") else 1] >= 32
        rows = node.ne[1] * node.ne[2] * node.ne[3]
        return self.backend == "CUDA" and not _is(node, "GET_ROWS") and rows >= 32


def _replace(table, place, function):
    ctypes.cast(table, POINTER(c_void_p))[place] = ctypes.cast(function, c_void_p)


def _where(file, placement):
    if placement.host_experts:
        return f"experts of {placement.host_experts} layers on the CPU"
    whole = placement.gpu_layers == file.layers
    return "all on the GPU" if whole else f"{placement.gpu_layers} of {file.layers} layers"


def corral_choice(file, backend, on_gpu, on_host):
    gpu = Device(GPU, "", backend, "igpu" if backend == "Metal" else "gpu", on_gpu, on_gpu)
    rooms = find_rooms(file.spec, [Device("CPU", "", "CPU", "cpu", on_host, on_host), gpu], _same)
    oracle = DryRun(file)
    plan, usage, is_paged = fit(file.spec, oracle.demand(), rooms, oracle)
    assert usage[GPU].total <= on_gpu - rooms[GPU].margin
    assert is_paged or rooms.taken(usage)["CPU"] <= on_host
    is_refused = summarize(file).least_memory > on_host + on_gpu * (backend != "Metal")
    where = _where(file, plan.placement) + " ¹" * (is_refused or is_paged)
    return where, plan.ctx_size, plan.parallel, usage[GPU].total


def _same(device):
    return device


def peer_choice(file, on_gpu):
    """`common/fit.cpp`, with llama-server's defaults. It also splits a layer, unlike this."""
    spec, trained, least = file.spec, file.header.number("context_length"), 4096
    room = on_gpu - GIB - (measure_projector(spec, GPU).buffers[GPU] if spec.projector else 0)

    def taken(placement, cells):
        where = placement.gpus, placement.gpu_layers
        model = Model(placed(spec, placement), *where, header=file.header, dry_run=True)
        options = ContextOptions(n_ubatch=512, most_outputs=4, swa_full=False)
        return Context(model, options, cells=cells, slots=4, batch_size=2048).buffers()[GPU].total

    on = partial(Placement, (GPU,), split=(1,))
    smallest, largest = (taken(on(file.layers), cells) for cells in (least, trained))
    if smallest < room:
        cells = least + (trained - least) * (room - smallest) // (largest - smallest)
        return _where(file, on(file.layers)), min(cells // 256 * 256, trained)
    counts = range(1, file.layers)
    has_experts = file.header.number("expert_count")
    tried = [
        on(file.layers, host_experts=n) if has_experts else on(file.layers - n) for n in counts
    ]
    return _where(
        file, tried[bisect_left(tried, True, key=lambda p: taken(p, least) <= room)]
    ), least


def main():
    imitation = Imitation()
    print("| Model | Machine | corral | Context | Parallel | GPU GiB | llama-server | Context |")
    print("| --- | --- | --- | ---: | ---: | ---: | --- | ---: |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gemma, projector = model_shapes.gemma3_27b(folder), model_shapes.gemma3_projector(folder)
        models = {
            "Qwen3-8B": Load(str(model_shapes.qwen3_8b(folder))),
            "Qwen3-30B-A3B": Load(str(model_shapes.qwen3_30b_a3b(folder))),
            "Gemma-3-27B": Load(str(gemma), str(projector)),
        }
        for model, spec in models.items():
            for machine, (imitation.backend, *free) in MACHINES.items():
                file, (on_gpu, on_host) = ModelFile(spec), (int(each * GIB) for each in free)
                where, context, parallel, size = corral_choice(
                    file, imitation.backend, on_gpu, on_host
                )
                theirs, their_context = peer_choice(file, on_gpu)
                ours = f"{where} | {context:,} | {parallel} | {size / GIB:.1f}"
                print(
                    f"| {model} | {machine} | {ours} | {theirs} | {their_context:,} |", flush=True
                )


if __name__ == "__main__":
    main()
