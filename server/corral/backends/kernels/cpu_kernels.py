"""The kernels of one worker: which ones passed their trials, and the weights that they hold."""

import ctypes
import logging
import threading
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corral.backends.kernels.attention.tiles import KV_TYPES, HeadShape
from corral.backends.kernels.hook import Hook
from corral.backends.kernels.machine_code import MachineCode
from corral.backends.kernels.matmul.panels import GROUP
from corral.backends.kernels.packing import Packer, release_pages
from corral.backends.kernels.trials import try_attention, try_gelu, try_matmul
from corral.backends.kernels.weight_types import WEIGHT_TYPES
from corral.backends.kernels.workspace import Kernel, PackedWeight
from corral.backends.llama.ggml import Tensor, operation_number, type_name
from corral.backends.llama.graph import Graph, accelerator
from corral.backends.llama.tensors import TensorFile

_LEFT_TO_GGML = PackedWeight()
_WIDE_TYPES, _NARROW_TYPE = ("F32", "F16", "BF16", "Q8_0"), "Q5_0"

_log = logging.getLogger(__name__)


class _Adopted(NamedTuple):
    kind: str
    packed: PackedWeight
    panels: NDArray[np.uint8]


@dataclass(eq=False)
class CpuKernels:
    """A kernel is compiled and tried, and a weight is packed, when a graph first needs it.

    This must outlive every context that has one of its hooks.
    """

    code: MachineCode
    packer: Packer | None
    """Without a packer, only attention is taken from ggml."""
    keeps_originals: bool = False
    """Whether the file's weights stay in memory, because another back end reads them too."""
    released_size: int = 0
    """The bytes of the mapped weights that packed ones have taken the place of."""
    _kernels: dict[Hashable, Kernel | None] = field(default_factory=dict)
    _adopted: list[_Adopted] = field(default_factory=list)
    _unreleased: list[Tensor] = field(default_factory=list)
    """The packed weights whose originals were read into memory, and not mapped."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def hook(self, threads: int, *, for_projector: bool = False, rounds: bool = False) -> Hook:
        """llama.cpp gives some nodes to an accelerator such as BLAS, which mtmd never does.

        With `rounds`, wide weights are packed in a narrower type. That suits a draft model, whose
        speed is that of reading them, and whose errors change no reply.
        """
        answers = partial(self._adopt_weight, rounds=rounds), self._find_kernel
        return Hook(self.code.callback(), threads, *answers, 0 if for_projector else accelerator())

    @property
    def in_use(self) -> list[str]:
        """The weight types that have been packed, and then `attention` if it has been taken."""
        types = sorted({each.kind for each in self._adopted})
        attends = any(self._kernels[key] for key in self._kernels if isinstance(key, HeadShape))
        return types + ["attention"] * attends

    @property
    def copied_size(self) -> int:
        """The bytes by which packing has added to the weights' memory."""
        return self.packer.size - self.released_size if self.packer else 0

    def replaces_repacking(self, weight_types: Iterable[int]) -> bool:
        """Whether they take each of these types that ggml would repack for faster kernels.

        ggml's repacking is on or off for a whole model, and what it has repacked stays its own.
        """
        with Graph() as graph, self._lock:
            repacked = filter(graph.repacking_buffer_type, map(type_name, set(weight_types)))
            return all(map(self._matmul, repacked))

    def release_originals(self, file: TensorFile) -> None:
        """Free the originals that were read from `file` into memory. No graph may be in use.

        They are pointed into `file` instead, in case another operation reads them. So that must
        live as long as they do.
        """
        weights, self._unreleased = self._unreleased, []
        for weight in (each for each in weights if each.name.decode() in file):
            loaded, stored = weight.rows(), file.table(weight.name.decode(), weight.ne[0]).stored
            if np.array_equal(loaded.ravel(), stored.ravel()):
                weight.data = stored.ctypes.data
                release_pages(loaded)
                release_pages(stored)

    def _adopt_weight(self, weight: Tensor, *, rounds: bool) -> None:
        with self._lock:  # Several contexts may run the same model at once.
            if weight.is_weight and not weight.attachment:
                weight.attachment = ctypes.addressof(self._pack(weight, rounds=rounds))

    def _pack(self, weight: Tensor, *, rounds: bool) -> PackedWeight:
        name = type_name(weight.type)
        if rounds and name in _WIDE_TYPES and weight.ne[0] % GROUP == 0:
            name = _NARROW_TYPE
        if self.packer and weight.ne[3] == 1 and (kernel := self._matmul(name)):
            with suppress(MemoryError, OSError):
                panels = self.packer.pack(weight, WEIGHT_TYPES[name])
                packed = PackedWeight(ctypes.addressof(kernel), panels.ctypes.data)
                self._adopted.append(_Adopted(name, packed, panels))
                if not weight.is_mapped_from_file:
                    self._unreleased.append(weight)
                elif not self.keeps_originals:
                    release_pages(weight.rows())
                    self.released_size += weight.rows().size
                return packed
        return _LEFT_TO_GGML

    def _matmul(self, name: str) -> Kernel | None:
        if not (kind := WEIGHT_TYPES.get(name)):
            return None
        return self._tried(kind, name, partial(try_matmul, self.code, kind))

    def _find_kernel(self, node: Tensor) -> Kernel | None:
        with self._lock:
            if node.op == operation_number("UNARY"):
                return self._tried("GELU", "GELU", partial(try_gelu, self.code))
            keys, values = map(Tensor.from_address, node.src[1:3])
            types = type_name(keys.type), type_name(values.type)
            if not set(types) <= set(KV_TYPES):
                return None
            shape = HeadShape(keys.ne[0], values.ne[0], *types)
            return self._tried(shape, "attention", partial(try_attention, self.code, shape))

    def _tried(self, key: Hashable, name: str, trial: Callable[[], Kernel]) -> Kernel | None:
        if key not in self._kernels:
            try:
                self._kernels[key] = trial()
            except Exception as fault:  # This may run in a callback from C, which none can leave.
                _log.warning(
                    "llama.cpp's %s kernel is used here, and not corral's: %s.", name, fault
                )
                self._kernels[key] = None
        return self._kernels[key]
