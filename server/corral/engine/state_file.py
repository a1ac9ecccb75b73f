"""The file that holds one saved state.

After `MAGIC` come the header's length and a CRC-32 of all that follows (four bytes each), a
MessagePack header, and llama.cpp's own bytes.
"""

import os
import struct
import tempfile
import zlib
from array import array
from pathlib import Path
from typing import BinaryIO

import msgspec

from corral.engine.shelf import Saved

MAGIC = b"corralKV"
FORMAT_VERSION = 1

_LEAD = struct.Struct(f"<{len(MAGIC)}sII")


class Unusable(Exception):
    """The file must not be loaded. The message says why."""


class _Header(msgspec.Struct):
    format: int
    fingerprint: str
    """Of the model, the llama.cpp and the settings that computed the state."""
    scope: str
    tokens: list[int]


def write(path: Path, fingerprint: str, entry: Saved, state: bytearray) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    header = _Header(FORMAT_VERSION, fingerprint, entry.scope, entry.tokens.tolist())
    encoded = msgspec.msgpack.encode(header)
    descriptor, draft = tempfile.mkstemp(suffix=".draft", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            checksum = zlib.crc32(state, zlib.crc32(encoded))
            file.writelines([_LEAD.pack(MAGIC, len(encoded), checksum), encoded, state])
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def describe(path: Path, fingerprint: str) -> Saved:
    """Reads only the header, so the state may yet prove damaged."""
    with path.open("rb") as file:
        return _read_header(file, fingerprint)[0]


def read(path: Path, fingerprint: str) -> tuple[Saved, bytearray]:
    with path.open("rb") as file:
        entry, so_far, expected = _read_header(file, fingerprint)
        state = bytearray(os.fstat(file.fileno()).st_size - file.tell())
        file.readinto(state)
    if zlib.crc32(state, so_far) != expected:
        raise Unusable("it is damaged")
    return entry, state


def _read_header(file: BinaryIO, fingerprint: str) -> tuple[Saved, int, int]:
    """The entry, the checksum so far, and the checksum of the whole."""
    try:
        magic, size, expected = _LEAD.unpack(file.read(_LEAD.size))
        encoded = file.read(size if magic == MAGIC else 0)
        header = msgspec.msgpack.decode(encoded, type=_Header)
        entry = Saved(header.scope, array("i", header.tokens))
    except (struct.error, ValueError, OverflowError) as error:
        raise Unusable("it is damaged, or is no saved state") from error
    if (header.format, header.fingerprint) != (FORMAT_VERSION, fingerprint):
        raise Unusable("it was saved by another model, with other settings or by another llama.cpp")
    return entry, zlib.crc32(encoded), expected
