"""Finding each kernel's machine code: in this process, in the cache, or by compiling it."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from corral.backends.kernels import callback, gelu
from corral.backends.kernels.attention import kernel as attention
from corral.backends.kernels.attention.tiles import HeadShape
from corral.backends.kernels.code_cache import cached_code
from corral.backends.kernels.compiler import Library, compile_object
from corral.backends.kernels.isa import Isa
from corral.backends.kernels.matmul import kernel as matmul
from corral.backends.kernels.weight_types import WeightType
from corral.backends.kernels.workspace import Kernel


class MachineCode:
    """The addresses that it gives are valid for as long as it lives."""

    def __init__(self, isa: Isa, cache_folder: Path | None) -> None:
        self.isa = isa
        self._cache_folder = cache_folder
        self._libraries: dict[str, Library] = {}

    def callback(self) -> int:
        return self._library("callback", callback.emit).address("cb_eval")

    def matmul(self, weights: WeightType) -> Kernel:
        form = zlib.crc32(repr(matmul.tiles_for(self.isa, weights).record_form).encode())
        return self._kernel(weights.name, partial(matmul.emit, self.isa, weights), form)

    def attention(self, shape: HeadShape) -> Kernel:
        return self._kernel(repr(shape), partial(attention.emit, self.isa, shape), form=0)

    def gelu(self) -> Kernel:
        return self._kernel("GELU", partial(gelu.emit, self.isa), form=0)

    def _kernel(self, name: str, emit: Callable[[], None], form: int) -> Kernel:
        library = self._library(name, emit)
        return Kernel(library.address("run"), library.address("scratch_size"), form)

    def _library(self, name: str, emit: Callable[[], None]) -> Library:
        if name not in self._libraries:
            compile_code = partial(compile_object, emit, self.isa)
            code = cached_code(self._cache_folder, f"{self.isa.name} {name}", compile_code)
            self._libraries[name] = Library(code, self.isa)
        return self._libraries[name]
