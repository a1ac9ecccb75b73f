"""Makes a source ready to load: downloads and imports whatever is not here yet."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from corral.errors import ModelError
from corral.store.catalog import Entry, locate
from corral.store.files import Files, LocalFiles, ready_made
from corral.store.hub import open_repository
from corral.store.importer.convert import convert
from corral.store.sources import Folder, GgufFile, Repository, Source

_PRIVATE = 0o700


def fetch(source: Source, home: Path) -> Path:
    """The GGUF to load. From then on `locate` finds it too."""
    if found := locate(source, home):
        return found
    if isinstance(source, GgufFile):
        raise ModelError(f"{source} is not a file.")

    with _open(source) as files:
        names = ready_made(files, source.tag)
        entry = Entry(source, home)
        for folder in (home, entry.folder.parent, entry.folder):
            folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
        with _alone_in(entry.folder):
            if found := entry.read():
                return found
            parts = (
                [files.get(name) for name in names] if names else [_import(files, source, entry)]
            )
            entry.write(parts)
            return parts[0]


def _open(source: Folder | Repository) -> AbstractContextManager[Files]:
    if isinstance(source, Repository):
        return open_repository(source.id)
    return nullcontext(LocalFiles(source.path))


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another process that is fetching the same model", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _import(files: Files, source: Folder | Repository, entry: Entry) -> Path:
    name = Path(source.id).name if isinstance(source, Repository) else source.path.name
    # Always the same place, so that what a killed import left is cleared by the next.
    scratch = entry.folder / "unfinished"
    scratch.mkdir(exist_ok=True)
    try:
        convert(files, name, source.tag, scratch).replace(entry.imported)
    finally:
        shutil.rmtree(scratch)
    return entry.imported
