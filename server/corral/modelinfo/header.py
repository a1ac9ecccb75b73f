"""The one reader of GGUF headers. It needs neither numpy nor llama.cpp."""

import math
import mmap
import re
import struct
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from corral.errors import ModelError
from corral.modelinfo.ggml_types import FILE_TYPES, TENSOR_TYPES

SPLIT = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_LENGTH = struct.Struct("<Q")

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""struct's format for each type of value."""


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]
    """In numpy's order: rows, then columns."""
    ggml_type: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, object]
    """Every key but the tokenizer's large ones. Each value can be written as JSON."""
    tensors: dict[str, int]
    """The size of each tensor, in bytes."""
    stored: dict[str, StoredTensor] = field(default_factory=dict, repr=False)
    tokens: bytes = field(default=b"", repr=False)
    """The vocabulary, unparsed."""
    tokenizer_place: tuple[Path, int, int] | None = None
    """The file, offset and size of the original tokenizer, which is too large to keep here."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def weight_type(self) -> str:
        number = self.metadata.get("general.file_type")
        return FILE_TYPES.get(number, "unknown") if isinstance(number, int) else "unknown"

    @property
    def causal(self) -> bool:
        return bool(self.number("attention.causal", default=True))

    @property
    def size(self) -> int:
        """The bytes of all tensors."""
        return sum(self.tensors.values())

    @property
    def vocab_size(self) -> int:
        """The number of tokens, from the start of their array: its type of item, and its length."""
        return int(struct.unpack_from("<IQ", self.tokens)[1]) if self.tokens else 0

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.stored.items()}

    def own(self, key: str) -> object:
        """A value that is kept under the architecture's name."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, layer: int | None = None, default: int = 0) -> int:
        """An `own` integer. Of a list with one for each layer, the default is the largest."""
        value = self.own(key)
        if isinstance(value, list) and value:
            value = max(value) if layer is None else value[layer % len(value)]
        return value if isinstance(value, int) else default

    def chat_template(self, name: str = "") -> str | None:
        key = f"tokenizer.chat_template.{name}".removesuffix(".")
        return str(self.metadata.get(key, "")) or None

    def has_token(self, text: str) -> bool:
        encoded = text.encode()
        return _LENGTH.pack(len(encoded)) + encoded in self.tokens

    def read_tokenizer(self) -> str | None:
        """The model's Hugging Face `tokenizer.json`, if the file carries it."""
        if not self.tokenizer_place:
            return None
        path, offset, size = self.tokenizer_place
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size).decode(errors="replace")


def read_header(path: Path) -> Header:
    """The header of a whole model, given the path of any of its parts."""
    parts = [_read_part(path.with_name(name)) for name in part_names(path.name)]
    return replace(
        parts[0],
        tensors={name: size for part in parts for name, size in part.tensors.items()},
        stored={name: tensor for part in parts for name, tensor in part.stored.items()},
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
                return _Parser(path, data).header()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (EOFError, struct.error, LookupError, OverflowError) as error:
        raise ModelError(
            f"{path} is truncated or damaged. Delete it and download it again."
        ) from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._at = len(_MAGIC)
        self._tokens = b""
        self._tokenizer_place: tuple[Path, int, int] | None = None

    def header(self) -> Header:
        path, (version, tensor_count, key_count) = self._path, self._unpack("IQQ")
        if version not in _VERSIONS:
            raise ModelError(f"{path} is in GGUF version {version}, which llama.cpp cannot read.")
        metadata = self._metadata(key_count)
        listed = [(self._string(), self._tensor()) for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment") or _DEFAULT_ALIGNMENT
        if not isinstance(alignment, int):
            raise ModelError(f"{path} has a general.alignment that is not a whole number.")
        start = self._at + -self._at % alignment  # The listed offsets count from here.
        stored = {name: each._replace(offset=start + each.offset) for name, each in listed}
        sizes = _sizes(stored, len(self._data))
        return Header(metadata, sizes, stored, self._tokens, self._tokenizer_place)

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
                start = self._at + _LENGTH.size
                self._skip(kind, 1)
                self._tokenizer_place = self._path, start, self._at - start
            elif kind == _ARRAY:
                metadata[key] = self._values(*self._unpack("IQ"))
            else:
                metadata[key] = self._values(kind, 1)[0]
        return metadata

    def _tensor(self) -> StoredTensor:
        (dimensions,) = self._unpack("I")
        *shape, ggml_type, offset = self._unpack(f"{dimensions}QIQ")
        return StoredTensor(self._path, offset, tuple(reversed(shape)), ggml_type)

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
            # The loop uses only locals, since a vocabulary and its merges are 500,000 strings.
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


def _sizes(stored: dict[str, StoredTensor], end: int) -> dict[str, int]:
    """A tensor of an uncommon type counts as large as the room before the next one."""
    sizes = {}
    for name, tensor in sorted(stored.items(), key=lambda item: item[1].offset)[::-1]:
        room, kind = end - tensor.offset, TENSOR_TYPES.get(tensor.ggml_type)
        size = kind.size(math.prod(tensor.shape)) if kind else room
        if not 0 <= size <= room:
            raise EOFError
        sizes[name], end = size, tensor.offset
    return sizes
