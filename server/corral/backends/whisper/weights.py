"""The tensors of a GGUF file, as float32."""

import numpy as np
from gguf import GGMLQuantizationType, dequantize, quant_shape_to_byte_shape

from corral.backends.llama.batch import Floats
from corral.errors import ModelError
from corral.modelinfo.header import Header, StoredTensor


class Weights:
    def __init__(self, header: Header) -> None:
        self._stored = header.stored

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Floats:
        return self.table(name).rows(slice(None))

    def table(self, name: str) -> "Table":
        return Table(self._find(name))

    def is_quantized(self, name: str) -> bool:
        return self._find(name).ggml_type == GGMLQuantizationType.Q8_0

    def _find(self, name: str) -> StoredTensor:
        if name not in self._stored:
            raise ModelError(f"The file lacks the tensor {name}. Import the model again.")
        return self._stored[name]


class Table:
    """A tensor that is kept as it is stored, and widened a few rows at a time."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._type = GGMLQuantizationType(tensor.ggml_type)
        shape = quant_shape_to_byte_shape(tensor.shape, self._type)
        size = int(np.prod(shape))
        self._bytes = np.fromfile(tensor.path, np.uint8, size, offset=tensor.offset).reshape(shape)

    def rows(self, chosen: slice | list[int]) -> Floats:
        return dequantize(self._bytes[chosen], self._type)
