"""Makes a source ready to load: downloads and imports whatever is not here yet."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from corral.config.sources import Folder, GgufFile, Repository, Source
from corral.errors import ModelError
from corral.modelinfo.model_file import ModelFile
from corral.modelinfo.summary import summarize
from corral.protocol import Load
from corral.store import gguf_names
from corral.store.catalog import IMPORT_INPUTS, Entry, digest, locate
from corral.store.files import Files, LocalFiles, ready_made, ready_made_adapter
from corral.store.hub import HubFiles, open_repository
from corral.store.importer.adapter import convert_adapter
from corral.store.importer.convert import convert
from corral.store.locking import lock_entry, move_durably
from corral.store.names import announce_change, upgrade
from corral.store.progress import note
from corral.store.removal import delete_downloads, delete_superseded


def fetch(source: Source, home: Path, base: Path | None = None) -> Path:
    """The GGUF to load, which `locate` finds from then on. With `base`, it is an adapter for it."""
    if found := locate(source, home, base):
        return found
    if isinstance(source, GgufFile):
        raise ModelError(f"{source} is not a file.")

    if not base:
        upgrade(home)  # A model's entry of format 1 must keep its name when it is made again.
    with _open(source) as files:
        choice, entry = _choose(files, source.tag, base), Entry(source, home, base)
        with lock_entry(entry.folder, home):
            return entry.read() or _make(entry, files, choice, source, base)


def update(source: Repository, home: Path) -> Path:
    """Like `fetch`, but an entry is made again if the files that it came from have changed.

    The record changes only once the new files are all here and sound, and the old ones go last.
    """
    entry = Entry(source, home)
    if not (present := entry.read()):
        return fetch(source, home)
    try:
        files = HubFiles(source.id)
    except ModelError as error:
        note(f"Cannot check {source.id} for updates, so it stays as it is. {error}")
        return present

    upgrade(home)
    choice = _choose(files, source.tag, None)
    with lock_entry(entry.folder, home):
        record = entry.current()
        has_head = not choice.draft_head or entry.read_draft_head()
        if record and record.version == choice.version and has_head:
            return entry.folder / record.parts[0]
        try:
            path = _make(entry, files, choice, source, None, check=_check_header)
        except _Damaged:
            delete_downloads(set(files.downloads))
            raise
        announce_change(home)
        delete_superseded(entry.folder, files.commit, home)
        return path


class _Choice(NamedTuple):
    """The files of a source that make up a model or an adapter."""

    parts: list[str] | None
    """The GGUF's parts, or None where it must be imported."""
    projector: str | None
    draft_head: str | None
    version: str | None


class _Damaged(ModelError):
    """The source's new files are no model."""


def _choose(files: Files, tag: str | None, base: Path | None) -> _Choice:
    projector = draft_head = None
    if parts := (ready_made_adapter if base else ready_made)(files, tag):
        if not base:
            projector = gguf_names.projector(files.names, parts[0])
            draft_head = gguf_names.draft_head(files.names, parts[0])
        inputs = [*parts, *filter(None, (projector, draft_head))]
    else:
        inputs = sorted(name for name in files.names if name.endswith(IMPORT_INPUTS))
    version = digest([(name, files.ids[name]) for name in inputs]) if files.ids else None
    return _Choice(parts, projector, draft_head, version)


def _make(
    entry: Entry,
    files: Files,
    choice: _Choice,
    source: Folder | Repository,
    base: Path | None,
    check: Callable[[Path, Path | None], None] = lambda *_: None,
) -> Path:
    """Download or import the chosen files, and record them. `check` sees the ready-made ones."""
    if choice.parts:
        parts = [files.get(name) for name in choice.parts]
        projector = files.get(choice.projector) if choice.projector else None
        check(parts[0], projector)
    else:
        parts, projector = [entry.imported], _import(files, source, base, entry)
    draft_head = files.get(choice.draft_head) if choice.draft_head else None
    # Only a model can be removed, so only its record lists the downloads to delete.
    entry.write(parts, projector, [] if base else files.downloads, draft_head, choice.version)
    return parts[0]


def _check_header(path: Path, projector: Path | None) -> None:
    try:
        summarize(ModelFile(Load(str(path), str(projector) if projector else None)))
    except ModelError as error:
        raise _Damaged(
            f"The model stays as it was, as its new version is unusable: {error}"
        ) from error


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
