"""Which models are ready on this machine, answered without the network."""

import errno
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from corral.config.sources import Folder, GgufFile, Repository, Source
from corral.errors import ModelError
from corral.store import gguf_names, weight_types
from corral.store.files import LocalFiles, ready_made, ready_made_adapter
from corral.store.locking import replace_file

# Raise this when a record changes its meaning. A new field with a default needs no new version.
# Format 1 served every entry, pulled or not.
FORMAT_VERSION = 2
RECORD = "record.json"

IMPORT_INPUTS = (".safetensors", ".json", ".jinja")


def locate(source: Source, home: Path, base: Path | None = None) -> Path | None:
    """The GGUF to load (its first part, if split), or None if the source must be fetched.

    With `base`, the source is a LoRA adapter for that GGUF.
    """
    if isinstance(source, GgufFile):
        return source.path if source.path.is_file() else None
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        try:
            if parts := (ready_made_adapter if base else ready_made)(files, source.tag):
                return files.get(parts[0])
        except ModelError:
            return None  # `fetch` raises the same error, where the user sees it.
    return Entry(source, home, base).read()


def locate_projector(source: Source, home: Path) -> Path | None:
    """The `mmproj` GGUF of a model that `locate` finds, if it has one."""
    return _locate_side_file(source, home, gguf_names.projector, Entry.read_projector)


def locate_draft_head(source: Source, home: Path) -> Path | None:
    """The `mtp-` GGUF of a model that `locate` finds, if it has one."""
    return _locate_side_file(source, home, gguf_names.draft_head, Entry.read_draft_head)


def _locate_side_file(
    source: Source,
    home: Path,
    choose: Callable[[Iterable[str], str], str | None],
    read: Callable[["Entry"], Path | None],
) -> Path | None:
    if isinstance(source, GgufFile):
        return None
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        if parts := ready_made(files, source.tag):
            name = choose(files.names, parts[0])
            return files.get(name) if name else None
    return read(Entry(source, home))


class Record(msgspec.Struct):
    format: int
    source: str
    fingerprint: str
    parts: list[str]
    projector: str | None = None
    downloads: list[str] = []
    """The files that corral downloaded to the Hugging Face cache for this entry."""
    draft_head: str | None = None
    """The model works without it, so the entry is whole even if this file has gone."""
    version: str | None = None
    """A digest of the hub's ids for the files that the entry was made from, if they were known."""

    def is_whole(self, folder: Path) -> bool:
        """Whether all of its files are still there."""
        return all((folder / name).is_file() for name in (*self.parts, self.projector) if name)


class Entry:
    """One source's folder in the store: a record of its files and, if it is imported, the GGUF."""

    def __init__(self, source: Source, home: Path, base: Path | None = None) -> None:
        """An adapter has an entry for each `base`, since its import depends on the model."""
        self._source = source
        # The fingerprint precedes the import, so a folder that changes meanwhile is imported again.
        self._fingerprint = _fingerprint(source, base)
        self.folder = home.absolute() / "models" / _folder_name(source, base)
        self.imported = self.folder / "model.gguf"
        self.imported_projector = self.folder / "mmproj.gguf"

    def read(self) -> Path | None:
        """The recorded GGUF, if it is up to date and all of it is still there."""
        record = self.current()
        return self.folder / record.parts[0] if record else None

    def read_projector(self) -> Path | None:
        record = self.current()
        return self.folder / record.projector if record and record.projector else None

    def read_draft_head(self) -> Path | None:
        record = self.current()
        path = self.folder / record.draft_head if record and record.draft_head else None
        return path if path and path.is_file() else None

    def current(self) -> Record | None:
        record = _read_record(self.folder)
        if record and record.fingerprint == self._fingerprint and record.is_whole(self.folder):
            return record
        return None

    def write(
        self,
        parts: list[Path],
        projector: Path | None = None,
        downloads: Iterable[Path] = (),
        draft_head: Path | None = None,
        version: str | None = None,
    ) -> None:
        def name(path: Path) -> str:
            # An import is named relative to its record, so that the store can be moved.
            return path.name if path.parent == self.folder else str(path)

        names = [name(part) for part in parts]
        record = Record(FORMAT_VERSION, str(self._source), self._fingerprint, names)
        record.projector = name(projector) if projector else None
        record.draft_head = name(draft_head) if draft_head else None
        record.version = version
        # Earlier downloads stay listed for as long as they exist, so that none is ever left behind.
        earlier = _read_record(self.folder)
        kept = filter(os.path.lexists, earlier.downloads if earlier else ())
        record.downloads = list(dict.fromkeys([*kept, *map(str, downloads)]))
        replace_file(self.folder / RECORD, msgspec.json.encode(record))


class ModelRecord(NamedTuple):
    folder: Path
    record: Record
    source: Source


def model_records(home: Path) -> Iterator[ModelRecord]:
    """The record of each entry that holds a model and not an adapter, in the order of folders."""
    models = home.absolute() / "models"
    for folder in sorted(models.iterdir()) if models.is_dir() else ():
        if (record := _read_record(folder)) and (source := _model_source(record, folder)):
            yield ModelRecord(folder, record, source)


def _read_record(folder: Path) -> Record | None:
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise  # Running out of file descriptors says nothing about the entry.
        return None
    return record if record.parts and record.format <= FORMAT_VERSION else None


def _model_source(record: Record, folder: Path) -> Source | None:
    """Parse a record's source without the disk, or return None if the entry is an adapter's.

    A colon may start a tag or be part of a path. The right reading gives the folder's name.
    """
    location, _, tag = record.source.rpartition(":")
    for place, its_tag in ((record.source, None), (location, tag)):
        repository = place.removeprefix("hf.co/")
        source = (
            Folder(Path(place), its_tag) if place == repository else Repository(repository, its_tag)
        )
        if _folder_name(source, None) == folder.name:
            return GgufFile(Path(place)) if record.parts[0] == record.source else source
    return None


def _folder_name(source: Source, base: Path | None) -> str:
    location = source.id if isinstance(source, Repository) else str(source.path)
    tag = (source.tag or "").upper()
    readable = re.sub(r"[^\w.-]", "_", f"{Path(location).name}-{tag}", flags=re.ASCII)
    identity = (location, tag, str(base.resolve())) if base else (location, tag)
    return f"{readable[:80].strip('.-')}-{digest(identity)}"


def _fingerprint(source: Source, base: Path | None) -> str:
    """A digest that changes whenever importing the same source would give another file."""
    inputs: list[object] = []
    if source.tag is None:
        inputs += [weight_types.GENERATOR_DEFAULT, weight_types.ENCODER_DEFAULT]
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        for name in sorted(files.names):
            if name.endswith(IMPORT_INPUTS):
                status = files.get(name).stat()
                inputs.append((name, status.st_size, status.st_mtime_ns))
    if base:
        inputs.append((base.stat().st_size, base.stat().st_mtime_ns))
    return digest(inputs)


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
