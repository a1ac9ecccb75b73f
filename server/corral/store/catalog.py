"""Which models are ready on this machine, answered without the network."""

import hashlib
import re
from pathlib import Path

import msgspec

from corral.errors import ModelError
from corral.store import weight_types
from corral.store.files import LocalFiles, ready_made
from corral.store.sources import Folder, GgufFile, Repository, Source

# Raise it when a record changes shape, or when imports made before would now come out differently.
FORMAT_VERSION = 1

_IMPORT_INPUTS = (".safetensors", ".json", ".jinja")


def locate(source: Source, home: Path) -> Path | None:
    """The GGUF to load (its first part, if split), or None if the source must be fetched."""
    if isinstance(source, GgufFile):
        return source.path if source.path.is_file() else None
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        try:
            if parts := ready_made(files, source.tag):
                return files.get(parts[0])
        except ModelError:
            return None  # Fetching it tells the user why.
    return Entry(source, home).read()


class _Record(msgspec.Struct):
    format: int
    source: str
    fingerprint: str
    parts: list[str]


class Entry:
    """One source's folder in the store: a record of its files and, if it is imported, the GGUF."""

    def __init__(self, source: Folder | Repository, home: Path) -> None:
        self._source = source
        # Taken before any import, so that a folder which changes meanwhile is imported again.
        self._fingerprint = _fingerprint(source)
        self.folder = home.absolute() / "models" / _folder_name(source)
        self.imported = self.folder / "model.gguf"
        self._record = self.folder / "record.json"

    def read(self) -> Path | None:
        """The recorded GGUF, if it is up to date and all of it is still there."""
        try:
            record = msgspec.json.decode(self._record.read_bytes(), type=_Record)
        except (OSError, msgspec.DecodeError):
            return None
        if (record.format, record.fingerprint) != (FORMAT_VERSION, self._fingerprint):
            return None
        parts = [self.folder / part for part in record.parts]
        return parts[0] if parts and all(part.is_file() for part in parts) else None

    def write(self, parts: list[Path]) -> None:
        # An import is named relative to its record, so that the store can be moved.
        names = [part.name if part == self.imported else str(part) for part in parts]
        record = _Record(FORMAT_VERSION, str(self._source), self._fingerprint, names)
        draft = self._record.with_suffix(".draft")
        try:
            draft.write_bytes(msgspec.json.encode(record))
            draft.replace(self._record)
        finally:
            draft.unlink(missing_ok=True)


def _folder_name(source: Folder | Repository) -> str:
    location = source.id if isinstance(source, Repository) else str(source.path)
    tag = (source.tag or "").upper()
    readable = re.sub(r"[^\w.-]", "_", f"{Path(location).name}-{tag}", flags=re.ASCII)
    return f"{readable[:80].strip('.-')}-{_digest((location, tag))}"


def _fingerprint(source: Folder | Repository) -> str:
    """Changes when the same source would give another import."""
    inputs: list[object] = []
    if source.tag is None:
        inputs += [weight_types.GENERATOR_DEFAULT, weight_types.ENCODER_DEFAULT]
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        for name in sorted(files.names):
            if name.endswith(_IMPORT_INPUTS):
                status = files.get(name).stat()
                inputs.append((name, status.st_size, status.st_mtime_ns))
    return _digest(inputs)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
