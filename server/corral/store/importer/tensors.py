"""Reading safetensors a tensor at a time. Their own library cannot give BF16 to numpy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from corral.errors import ModelError
from corral.store.importer.checkpoint import Checkpoint, Unsupported

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_LENGTH_BYTES = 8
_VALUES_PER_BLOCK = 1 << 20
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_STORAGE = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], NDArray[Any]]
    """Reads the values as they are stored. BF16 values come as 16-bit integers."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        return cls(values.shape, "F32", lambda: values.astype(np.float32))

    def take_rows(self, rows: NDArray[np.integer]) -> Self:
        return replace(self, shape=(len(rows), *self.shape[1:]), load=lambda: self.load()[rows])

    def values(self) -> NDArray[np.float32]:
        return np.concatenate(list(self.blocks())).reshape(self.shape)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """Runs of whole rows, so that a large tensor is never widened all at once."""
        rows = self.load().reshape(-1, self.shape[-1])
        step = max(_VALUES_PER_BLOCK // self.shape[-1], 1)
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            if self.dtype == "BF16":
                yield (block.astype(np.uint32) << 16).view(np.float32)
            else:
                yield block.astype(np.float32)


class Weights:
    """A checkpoint's tensors, by name, for a recipe to take what it needs."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str) -> None:
        self._tensors = {_plain_name(name, prefix): tensor for name, tensor in tensors.items()}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._tensors:
            raise ModelError(f"The weights lack {name}, which config.json calls for.")
        tensor = self._tensors[name]
        if tensor.dtype not in _STORAGE:
            raise Unsupported(f"weights stored as {tensor.dtype}")
        return tensor

    def modules(self, targets: dict[str, str]) -> dict[str, Tensor]:
        """Each module's weight, and its bias if it has one, under the module's GGUF name."""
        tensors = {}
        for module, target in targets.items():
            tensors[f"{target}.weight"] = self[f"{module}.weight"]
            if f"{module}.bias" in self._tensors:
                tensors[f"{target}.bias"] = self[f"{module}.bias"]
        return tensors


def in_each_layer(
    modules: dict[str, str], layers: int, source: str, target: str = "blk"
) -> dict[str, str]:
    """One layer's module names, numbered for all layers under the two prefixes."""
    return {
        f"{source}.{layer}.{module}": f"{target}.{layer}.{name}"
        for layer in range(layers)
        for module, name in modules.items()
    }


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Header(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Fetches the files that transformers would load, and no other copy of the weights."""
    shards = [_SINGLE_FILE]
    if _SINGLE_FILE not in checkpoint.files.names and _INDEX in checkpoint.files.names:
        shards = sorted(set(checkpoint.read(_INDEX, _Index).weight_map.values()))
    return {
        name: tensor
        for shard in shards
        for name, tensor in read_safetensors(checkpoint.path(shard)).items()
    }


def read_safetensors(path: Path) -> dict[str, Tensor]:
    damaged = ModelError(f"{path} is truncated or damaged. Delete it and download it again.")
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + length
        if data_start > size:
            raise damaged
        try:
            entries = msgspec.json.decode(file.read(length), type=dict[str, Any])
            entries.pop("__metadata__", None)
            headers = msgspec.convert(entries, dict[str, _Header])
        except msgspec.DecodeError as error:
            raise damaged from error

    if any(data_start + header.data_offsets[1] > size for header in headers.values()):
        raise damaged
    return {
        name: Tensor(header.shape, header.dtype, partial(_load, path, data_start, header))
        for name, header in headers.items()
    }


def _load(path: Path, data_start: int, header: _Header) -> NDArray[Any]:
    offset = data_start + header.data_offsets[0]
    values = np.fromfile(path, _STORAGE[header.dtype], math.prod(header.shape), offset=offset)
    return values.reshape(header.shape)


def _plain_name(name: str, prefix: str) -> str:
    """Drop the prefix that a model with a head adds, and respell old models' gamma and beta."""
    module, _, parameter = name.removeprefix(prefix).rpartition(".")
    return f"{module}.{_OLD_NAMES.get(parameter, parameter)}"
