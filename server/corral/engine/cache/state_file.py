"""The file that holds one saved state.

After `MAGIC` come the header's length and a CRC-32 of all that follows (four bytes each), a
MessagePack header, and llama.cpp's own bytes, which may be left out.
"""

import os
import struct
import tempfile
import zlib
from array import array
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from corral.engine.cache.state_store import Prefix
from corral.protocol import Adapters

MAGIC = b"corralKV"
FORMAT_VERSION = 1

_LEAD = struct.Struct(f"<{len(MAGIC)}sII")


class Unusable(Exception):
    """The file must not be loaded. The message says why."""


class Origin(NamedTuple):
    """Hashes of what a worker computes its states with."""

    fingerprint: str
    """The hash of the model, the llama.cpp and the settings. A state loads only if it matches."""
    model: str
    """The hash of the model alone. If it matches, a state can be computed from its tokens."""
    first_fingerprint: str = ""
    """The oldest files have no model hash, so they are recognised by this older fingerprint."""


class StateFile(NamedTuple):
    entry: Prefix
    state: bytearray
    """llama.cpp's bytes, or none if the file has only tokens or this worker cannot load them."""
    adapters: Adapters | None = None
    """The adapters that the state was computed with, or None if they are not known."""


class _Header(msgspec.Struct):
    format: int
    fingerprint: str
    scope: str
    tokens: list[int]
    model: str = ""
    adapters: Adapters | None = None


def write(path: Path, origin: Origin, file: StateFile) -> None:
    """The file appears whole or not at all, and only this user can read it."""
    scope, tokens = file.entry.scope, file.entry.tokens.tolist()
    header = _Header(FORMAT_VERSION, origin.fingerprint, scope, tokens, origin.model, file.adapters)
    _write(path, msgspec.msgpack.encode(header), file.state)


def describe(path: Path, origin: Origin) -> Prefix:
    """Read only the header, so the state may yet prove damaged."""
    with path.open("rb") as file:
        return _decode(_read_header(file)[0], origin)[1]


def read(path: Path, origin: Origin) -> StateFile:
    with path.open("rb") as file:
        encoded, expected = _read_header(file)
        header, entry = _decode(encoded, origin)
        state = bytearray(os.fstat(file.fileno()).st_size - file.tell())
        file.readinto(state)
    if zlib.crc32(state, zlib.crc32(encoded)) != expected:
        raise Unusable("it is damaged")
    loadable = header.fingerprint == origin.fingerprint
    return StateFile(entry, state if loadable else bytearray(), header.adapters)


def size_without_state(path: Path) -> int:
    """The size that `drop_state` leaves. A file that cannot be read stays as it is."""
    with path.open("rb") as file:
        try:
            return _LEAD.size + len(_read_header(file)[0])
        except Unusable:
            return os.fstat(file.fileno()).st_size


def drop_state(path: Path) -> None:
    """Keep only the header, from whose tokens the state can be computed again."""
    with path.open("rb") as file:
        encoded, _ = _read_header(file)
    _write(path, encoded, bytearray())


def _write(path: Path, header: bytes, state: bytearray) -> None:
    descriptor, partial = tempfile.mkstemp(suffix=".draft", dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            checksum = zlib.crc32(state, zlib.crc32(header))
            file.writelines([_LEAD.pack(MAGIC, len(header), checksum), header, state])
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _read_header(file: BinaryIO) -> tuple[bytes, int]:
    """The encoded header, and the checksum of the whole."""
    lead = file.read(_LEAD.size)
    if len(lead) == _LEAD.size and lead.startswith(MAGIC):
        _, size, expected = _LEAD.unpack(lead)
        if _LEAD.size + size <= os.fstat(file.fileno()).st_size:
            return file.read(size), expected
    raise Unusable("it is damaged, or is no saved state")


def _decode(encoded: bytes, origin: Origin) -> tuple[_Header, Prefix]:
    try:
        header = msgspec.msgpack.decode(encoded, type=_Header)
        entry = Prefix(header.scope, array("i", header.tokens))
    except (ValueError, OverflowError) as error:
        raise Unusable("it is damaged") from error
    if header.format != FORMAT_VERSION:
        raise Unusable("it was saved by a later corral")
    known = header.fingerprint in (origin.fingerprint, origin.first_fingerprint)
    if not known and header.model != origin.model:
        raise Unusable("it was saved by another model")
    return header, entry
