"""Makes a source ready to load: downloads and imports whatever is not here yet."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from corral.config.sources import Folder, GgufFile, Repository, Source
from corral.errors import ModelError
from corral.store import gguf_names
from corral.store.catalog import Entry, locate
from corral.store.files import Files, LocalFiles, ready_made, ready_made_adapter
from corral.store.hub import open_repository
from corral.store.importer.adapter import convert_adapter
from corral.store.importer.convert import convert
from corral.store.locking import lock_entry, move_durably
from corral.store.names import upgrade


def fetch(source: Source, home: Path, base: Path | None = None) -> Path:
    """The GGUF to load, which `locate` finds from then on. With `base`, it is an adapter for it."""
    if found := locate(source, home, base):
        return found
    if isinstance(source, GgufFile):
        raise ModelError(f"{source} is not a file.")

    if not base:
        upgrade(home)  # A model's entry of format 1 must keep its name when it is made again.
    with _open(source) as files:
        names = (ready_made_adapter if base else ready_made)(files, source.tag)
        entry = Entry(source, home, base)
        with lock_entry(entry.folder, home):
            if found := entry.read():
                return found
            draft_head = None
            if names is None:
                parts, projector = [entry.imported], _import(files, source, base, entry)
            else:
                parts = [files.get(name) for name in names]
                mmproj = None if base else gguf_names.projector(files.names, names[0])
                projector = files.get(mmproj) if mmproj else None
                mtp = None if base else gguf_names.draft_head(files.names, names[0])
                draft_head = files.get(mtp) if mtp else None
            # Only a model can be removed, so only its record lists the downloads to delete.
            entry.write(parts, projector, [] if base else files.downloads, draft_head)
            return parts[0]


def _open(source: Folder | Repository) -> AbstractContextManager[Files]:
    if isinstance(source, Repository):
        return open_repository(source.id)
    return nullcontext(LocalFiles(source.path))


def _import(
    files: Files, source: Folder | Repository, base: Path | None, entry: Entry
) -> Path | None:
    """Write `entry.imported`. Returns the projector, if the import made one."""
    name = Path(source.id).name if isinstance(source, Repository) else source.path.name
    # The folder's name is fixed, so that the next import clears what a killed one left.
    scratch = entry.folder / "unfinished"
    scratch.mkdir(exist_ok=True)
    try:
        if base:
            model, projector = convert_adapter(files, name, base, scratch), None
        else:
            model, projector = convert(files, name, source.tag, scratch)
        move_durably(model, entry.imported)
        return move_durably(projector, entry.imported_projector) if projector else None
    finally:
        shutil.rmtree(scratch)
