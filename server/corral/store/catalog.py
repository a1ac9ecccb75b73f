"""Which models are ready on this machine, answered without the network."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from corral.errors import ModelError
from corral.gguf_header import part_names
from corral.store import gguf_names, weight_types
from corral.store.files import LocalFiles, ready_made, ready_made_adapter
from corral.store.locking import alone_in
from corral.store.sources import Folder, GgufFile, Repository, Source

# Raise it when a record changes shape, or when imports made before would now come out differently.
FORMAT_VERSION = 1

_RECORD = "record.json"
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


def locate_projector(source: Source, home: Path) -> Path | None:
    """The `mmproj` GGUF of a model that `locate` finds, if it has one."""
    if isinstance(source, GgufFile):
        return None
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        if parts := ready_made(files, source.tag):
            name = gguf_names.projector(files.names, parts[0])
            return files.get(name) if name else None
    return Entry(source, home).read_projector()


def locate_adapter(source: Source, base: Path, home: Path) -> Path | None:
    """The GGUF adapter to load onto the GGUF `base`, or None if the source must be fetched."""
    if isinstance(source, GgufFile):
        return locate(source, home)
    if isinstance(source, Folder):
        files = LocalFiles(source.path)
        try:
            if name := ready_made_adapter(files, source.tag):
                return files.get(name)
        except ModelError:
            return None  # Fetching it tells the user why.
    return Entry(source, home, base).read()


class _Record(msgspec.Struct):
    format: int
    source: str
    fingerprint: str
    parts: list[str]
    projector: str | None = None
    downloads: list[str] = []
    """The files that corral brought to the Hugging Face cache for it."""


class Entry:
    """One source's folder in the store: a record of its files and, if it is imported, the GGUF."""

    def __init__(self, source: Source, home: Path, base: Path | None = None) -> None:
        """An adapter has an entry for each `base`, since its import depends on the model."""
        self._source = source
        # Taken before any import, so that a folder which changes meanwhile is imported again.
        self._fingerprint = _fingerprint(source, base)
        self.folder = home.absolute() / "models" / _folder_name(source, base)
        self.imported = self.folder / "model.gguf"
        self.imported_projector = self.folder / "mmproj.gguf"
        self._record = self.folder / _RECORD

    def read(self) -> Path | None:
        """The recorded GGUF, if it is up to date and all of it is still there."""
        record = self._current()
        return self.folder / record.parts[0] if record else None

    def read_projector(self) -> Path | None:
        record = self._current()
        return self.folder / record.projector if record and record.projector else None

    def _current(self) -> _Record | None:
        record = _whole_record(self.folder)
        return record if record and record.fingerprint == self._fingerprint else None

    def write(
        self, parts: list[Path], projector: Path | None = None, downloads: Iterable[Path] = ()
    ) -> None:
        def name(path: Path) -> str:
            # An import is named relative to its record, so that the store can be moved.
            return path.name if path.parent == self.folder else str(path)

        names = [name(part) for part in parts]
        record = _Record(FORMAT_VERSION, str(self._source), self._fingerprint, names)
        record.projector = name(projector) if projector else None
        record.downloads = list(map(str, downloads))
        draft = self._record.with_suffix(".draft")
        try:
            draft.write_bytes(msgspec.json.encode(record))
            draft.replace(self._record)
        finally:
            draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Stored:
    """A model in the store. It can be served even if the folder that it came from has gone."""

    name: str
    source: str
    folder: Path
    parts: list[Path]
    projector: Path | None
    downloads: list[Path]
    modified: float

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def files(self) -> list[Path]:
        return [*self.parts, self.projector] if self.projector else self.parts


def stored_models(home: Path) -> list[Stored]:
    """In the order of their names, none of which is a path."""
    models: dict[str, Stored] = {}
    for folder in sorted(home.absolute().glob("models/*")):
        if (record := _whole_record(folder)) and (source := _model_source(record, folder)):
            name = source.default_name
            if isinstance(source, Folder) and source.tag:
                name += f":{source.tag}"
            if name in models:  # Two folders of one name, in different places.
                name += f"-{folder.name[-6:]}"
            parts = [folder / part for part in record.parts]
            projector = folder / record.projector if record.projector else None
            modified = (folder / _RECORD).stat().st_mtime
            downloads = list(map(Path, record.downloads))
            models[name] = Stored(
                name, record.source, folder, parts, projector, downloads, modified
            )
    return [models[name] for name in sorted(models, key=str.casefold)]


def find_stored(name: str, home: Path) -> Stored | None:
    """By its name, as Ollama's clients spell it too, or by its source."""
    spellings = {name, name.removesuffix(":latest")}
    return next((m for m in stored_models(home) if spellings & {m.name, m.source}), None)


def stored_model(name: str, home: Path) -> Stored:
    if model := find_stored(name, home):
        return model
    raise ModelError(f"The store has no model named {name}. `corral list` shows those that it has.")


def register(source: Source, path: Path, projector: Path | None, home: Path) -> Stored:
    """List a model that `locate` finds. Files that are served where they are stay there."""
    entry = Entry(source, home)
    with alone_in(entry.folder, home):
        if entry.read() != path:
            entry.write([path.with_name(name) for name in part_names(path.name)], projector)
    return next(model for model in stored_models(home) if model.folder == entry.folder)


def _whole_record(folder: Path) -> _Record | None:
    """If it is of this format, and all of its files are still there."""
    try:
        record = msgspec.json.decode((folder / _RECORD).read_bytes(), type=_Record)
    except (OSError, msgspec.DecodeError):
        return None
    paths = [folder / name for name in (*record.parts, record.projector) if name]
    whole = record.parts and all(path.is_file() for path in paths)
    return record if whole and record.format == FORMAT_VERSION else None


def _model_source(record: _Record, folder: Path) -> Source | None:
    """The reading of a record's source that gives its folder's name. An adapter's has none."""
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
    return f"{readable[:80].strip('.-')}-{_digest(identity)}"


def _fingerprint(source: Source, base: Path | None) -> str:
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
    if base:
        inputs.append((base.stat().st_size, base.stat().st_mtime_ns))
    return _digest(inputs)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
