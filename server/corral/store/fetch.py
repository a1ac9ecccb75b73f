"""Makes a source ready to load: downloads and imports whatever is not here yet."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from corral.config.sources import Folder, GgufFile, Repository, Source
from corral.errors import ModelError
from corral.store import gguf_names
from corral.store.catalog import Entry, locate, locate_adapter
from corral.store.files import Files, LocalFiles, ready_made, ready_made_adapter
from corral.store.hub import open_repository
from corral.store.importer.adapter import convert_adapter
from corral.store.importer.convert import convert
from corral.store.locking import alone_in, move_durably
from corral.store.names import upgrade


def fetch(source: Source, home: Path) -> Path:
    """The GGUF to load. From then on `locate` finds it too."""
    if found := locate(source, home):
        return found
    if isinstance(source, GgufFile):
        raise ModelError(f"{source} is not a file.")

    upgrade(home)  # An entry of format 1 must keep its name when it is made again.
    with _open(source) as files:
        names = ready_made(files, source.tag)
        entry = Entry(source, home)
        with alone_in(entry.folder, home):
            if found := entry.read():
                return found
            if names is None:
                return _import(files, source, entry)
            parts = [files.get(name) for name in names]
            projector = gguf_names.projector(files.names, names[0])
            entry.write(parts, files.get(projector) if projector else None, files.downloads)
            return parts[0]


def fetch_adapter(source: Source, base: Path, home: Path) -> Path:
    """The GGUF adapter to load onto the GGUF `base`. From then on `locate_adapter` finds it too."""
    if found := locate_adapter(source, base, home):
        return found
    if isinstance(source, GgufFile):
        raise ModelError(f"{source} is not a file.")

    with _open(source) as files:
        name = ready_made_adapter(files, source.tag)
        entry = Entry(source, home, base)
        with alone_in(entry.folder, home):
            if found := entry.read():
                return found
            path = files.get(name) if name else _import_adapter(files, source, base, entry)
            entry.write([path])
            return path


def _open(source: Folder | Repository) -> AbstractContextManager[Files]:
    if isinstance(source, Repository):
        return open_repository(source.id)
    return nullcontext(LocalFiles(source.path))


def _import(files: Files, source: Folder | Repository, entry: Entry) -> Path:
    with _scratch(entry) as scratch:
        model, projector = convert(files, _name(source), source.tag, scratch)
        entry.write(
            [move_durably(model, entry.imported)],
            move_durably(projector, entry.imported_projector) if projector else None,
            files.downloads,
        )
    return entry.imported


def _import_adapter(files: Files, source: Folder | Repository, base: Path, entry: Entry) -> Path:
    with _scratch(entry) as scratch:
        return move_durably(convert_adapter(files, _name(source), base, scratch), entry.imported)


def _name(source: Folder | Repository) -> str:
    return Path(source.id).name if isinstance(source, Repository) else source.path.name


@contextmanager
def _scratch(entry: Entry) -> Iterator[Path]:
    # Always the same place, so that what a killed import left is cleared by the next.
    scratch = entry.folder / "unfinished"
    scratch.mkdir(exist_ok=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)
