"""What a GGUF file says about itself, read without its weights, numpy or llama.cpp."""

import math
import mmap
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from corral.errors import ModelError

SPLIT = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_LENGTH = struct.Struct("<Q")

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""struct's format for each type of value."""


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int

    def size(self, values: int) -> int:
        return values * self.block_bytes // self.block_values


TENSOR_TYPES = {
    0: TensorType("f32", 1, 4),
    1: TensorType("f16", 1, 2),
    2: TensorType("q4_0", 32, 18),
    3: TensorType("q4_1", 32, 20),
    6: TensorType("q5_0", 32, 22),
    7: TensorType("q5_1", 32, 24),
    8: TensorType("q8_0", 32, 34),
    10: TensorType("q2_k", 256, 84),
    11: TensorType("q3_k", 256, 110),
    12: TensorType("q4_k", 256, 144),
    13: TensorType("q5_k", 256, 176),
    14: TensorType("q6_k", 256, 210),
    20: TensorType("iq4_nl", 32, 18),
    23: TensorType("iq4_xs", 256, 136),
    30: TensorType("bf16", 1, 2),
    39: TensorType("mxfp4", 32, 17),
}
"""The usual ones, by ggml's number. A tensor of any other is as large as its place in the file."""
_FILE_TYPES: dict[int, str] = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4_MOE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
}
"""`general.file_type`."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]
    """All but the vocabulary. Every value can be written as JSON."""
    tensors: dict[str, int]
    """The bytes of each."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """In numpy's order: rows, then columns."""
    tokens: bytes = field(default=b"", repr=False)
    """The vocabulary, unparsed."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def own(self, key: str) -> object:
        """A value that is kept under the architecture's name."""
        return self.metadata.get(f"{self.architecture}.{key}")

    @property
    def weight_type(self) -> str:
        number = self.metadata.get("general.file_type")
        return _FILE_TYPES.get(number, "unknown") if isinstance(number, int) else "unknown"

    def has_token(self, text: str) -> bool:
        spelt = text.encode()
        return _LENGTH.pack(len(spelt)) + spelt in self.tokens


def read_header(path: Path) -> Header:
    """Of a whole model, given any of its parts."""
    parts = [_read_part(path.with_name(name)) for name in part_names(path.name)]
    return Header(
        parts[0].metadata,
        {name: size for part in parts for name, size in part.tensors.items()},
        {name: shape for part in parts for name, shape in part.shapes.items()},
        parts[0].tokens,
    )


def part_names(name: str) -> list[str]:
    """Every file of the model that `name` is a part of, in order."""
    if not (split := SPLIT.search(name)):
        return [name]
    count = max(int(split["count"]), 1)
    return [SPLIT.sub(f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)]


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise ModelError(f"{path} is not a GGUF file.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(data).header(path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (EOFError, struct.error, LookupError, OverflowError) as error:
        raise ModelError(
            f"{path} is truncated or damaged. Delete it and download it again."
        ) from error


class _Placement(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: TensorType | None
    offset: int


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = len(_MAGIC)
        self._tokens = b""

    def header(self, path: Path) -> Header:
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in _VERSIONS:
            raise ModelError(f"{path} is in GGUF version {version}, which llama.cpp cannot read.")
        metadata = self._metadata(key_count)
        placements = [self._placement() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment") or _DEFAULT_ALIGNMENT
        if not isinstance(alignment, int):
            raise ModelError(f"{path} has a general.alignment that is not a whole number.")
        self._at += -self._at % alignment
        shapes = {tensor.name: tensor.shape for tensor in placements}
        return Header(
            metadata, _sizes(placements, len(self._data) - self._at), shapes, self._tokens
        )

    def _metadata(self, count: int) -> dict[str, object]:
        metadata: dict[str, object] = {}
        for _ in range(count):
            key, (kind,) = self._string(), self._unpack("I")
            if kind == _ARRAY and key.startswith("tokenizer.ggml."):
                start = self._at
                self._skip(*self._unpack("IQ"))
                if key == "tokenizer.ggml.tokens":
                    self._tokens = self._data[start : self._at]
            elif kind == _STRING and key == "tokenizer.huggingface.json":
                self._skip(kind, 1)
            elif kind == _ARRAY:
                metadata[key] = self._values(*self._unpack("IQ"))
            else:
                metadata[key] = self._values(kind, 1)[0]
        return metadata

    def _placement(self) -> _Placement:
        name, (dimensions,) = self._string(), self._unpack("I")
        *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
        return _Placement(name, tuple(reversed(shape)), TENSOR_TYPES.get(kind), offset)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        values = self._unpack(f"{count}{_SCALARS[kind]}")
        return [value if math.isfinite(value) else None for value in values]

    def _string(self) -> str:
        (length,) = self._unpack("Q")
        text: bytes = self._unpack(f"{length}s")[0]
        return text.decode(errors="replace")

    def _skip(self, kind: int, count: int) -> None:
        if kind != _STRING:
            self._at += count * struct.calcsize(f"<{_SCALARS[kind]}")
        else:
            # All in locals, since a vocabulary and its merges come to half a million strings.
            data, at, length_at, prefix = self._data, self._at, _LENGTH.unpack_from, _LENGTH.size
            for _ in range(count):
                at += prefix + length_at(data, at)[0]
            self._at = at
        if self._at > len(self._data):
            raise EOFError

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return values


def _sizes(placements: list[_Placement], end: int) -> dict[str, int]:
    sizes = {}
    for tensor in sorted(placements, key=lambda tensor: tensor.offset)[::-1]:
        room = end - tensor.offset
        size = tensor.type.size(math.prod(tensor.shape)) if tensor.type else room
        if not 0 <= size <= room:
            raise EOFError
        sizes[tensor.name], end = size, tensor.offset
    return sizes
