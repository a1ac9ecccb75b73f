"""The models in the store, and the names of those that were pulled.

An entry is made whenever a source is downloaded or imported. Only pulling gives it a name, and
servers offer only the entries that have one. An entry may have several.
"""

import re
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from filelock import FileLock

from corral.config.sources import LATEST, Folder, Source, parse_source, repository_key
from corral.config.spelling import meant
from corral.errors import InvalidRequest, ModelError
from corral.modelinfo.header import part_names
from corral.store.catalog import RECORD, Entry, locate_draft_head, model_records
from corral.store.locking import lock_entry, replace_file
from corral.store.stamps import Stamp, stamp_of

_FORMAT_VERSION = 1
_NAMES = "models/names.json"
_NAME = re.compile(r"[^\W_][\w.:/@+-]{0,199}")


class _Names(msgspec.Struct):
    format: int
    folders: dict[str, str]
    """The folder of each pulled model's entry, by the model's name."""


@dataclass(frozen=True)
class Stored:
    """A model in the store. It can be served even if the folder that it came from has gone."""

    name: str
    """The name that pulling gave it, or its source if it was not pulled."""
    pulled: bool
    source: str
    folder: Path
    parts: list[Path]
    projector: Path | None
    downloads: list[Path]
    modified: float
    draft_head: Path | None = None

    @property
    def path(self) -> Path:
        return self.parts[0]

    @property
    def files(self) -> list[Path]:
        return [*self.parts, *filter(None, (self.projector, self.draft_head))]


def stored_models(home: Path) -> list[Stored]:
    """The store's models, once for each name. Those whose files have gone are among them."""
    names: dict[str, list[str]] = {}
    for name, folder_name in _read_names(home).items():
        names.setdefault(folder_name, []).append(name)
    models = []
    for folder, record, _ in model_records(home):
        with suppress(FileNotFoundError):  # Another process has just removed the entry.
            model = Stored(
                name=record.source,
                pulled=folder.name in names,
                source=record.source,
                folder=folder,
                parts=[folder / part for part in record.parts],
                projector=folder / record.projector if record.projector else None,
                downloads=list(map(Path, record.downloads)),
                modified=(folder / RECORD).stat().st_mtime,
                draft_head=folder / record.draft_head if record.draft_head else None,
            )
            models += [replace(model, name=name) for name in names.get(folder.name, [model.name])]
    return sorted(models, key=lambda model: model.name.casefold())


def revision(home: Path) -> tuple[Stamp, Stamp]:
    """A value that changes whenever a model is pulled, updated or removed."""
    return stamp_of(path := home / _NAMES), stamp_of(path.parent)


def find_stored(name: str, home: Path) -> Stored | None:
    """Find a model by its name, with or without `:latest`, or by its source."""
    models = stored_models(home)
    return find_by_name(name, models) or _find(name, {model.source: model for model in models})


def find_by_name(name: str, models: Iterable[Stored]) -> Stored | None:
    return _find(name, {model.name: model for model in models})


def _find(text: str, models: dict[str, Stored]) -> Stored | None:
    if model := models.get(text) or models.get(text.removesuffix(LATEST)):
        return model
    key = repository_key(text)
    return next((models[each] for each in models if key and repository_key(each) == key), None)


def stored_model(name: str, home: Path) -> Stored:
    """Like `find_stored`, but it also takes a relative path, and raises if it finds nothing."""
    if model := find_stored(name, home):
        return model
    with suppress(ModelError):
        if model := find_stored(str(parse_source(name, Path.cwd())), home):
            return model
    likely = meant(name, (model.name for model in stored_models(home)))
    hint = f"Did you mean {likely}?" if likely else "`corral list` shows those that it has."
    raise ModelError(f"The store has no model named {name}. {hint}")


def register(
    source: Source, path: Path, projector: Path | None, home: Path, name: str | None = None
) -> Stored:
    """Name a model that `locate` finds. Files that are served where they are stay there.

    With no `name`, a model keeps those that it has, or else gets one after its source.
    """
    entry = Entry(source, home)
    with lock_entry(entry.folder, home), _editing_names(home) as folders:
        head = locate_draft_head(source, home)
        if (entry.read(), entry.read_projector(), entry.read_draft_head()) != (
            path,
            projector,
            head,
        ):
            parts = [path.with_name(name) for name in part_names(path.name)]
            entry.write(parts, projector, draft_head=head)
        given = (each for each in folders if folders[each] == entry.folder.name)
        name = name or next(given, None) or _free_name(source, entry.folder, folders)
        folders[name] = entry.folder.name
    return stored_model(name, home)


def checked_name(text: str) -> str:
    """The name that a user chose for a model, as the store keeps it."""
    name = text.removesuffix(LATEST)
    if not _NAME.fullmatch(name) or ".." in name:
        raise InvalidRequest(
            f"{text[:200]!r} cannot name a model. A name is up to 200 letters, digits and any of "
            "_ - . : / @ +, and starts with a letter or a digit."
        )
    return name


def add_name(model: Stored, name: str, home: Path) -> None:
    """A model that had the name loses it, and stays in the store."""
    with _editing_names(home) as folders:
        folders[name] = model.folder.name


def drop_spare_name(name: str, home: Path) -> bool:
    """Take a name from a model that has another too, and say whether that was so."""
    with _editing_names(home) as folders:
        if is_spare := list(folders.values()).count(folders.get(name, "")) > 1:
            del folders[name]
    return is_spare


def announce_change(home: Path) -> None:
    """Change the `revision`, so that running servers read the records again."""
    with _editing_names(home):
        pass


def unregister(folder: Path, home: Path) -> None:
    with _editing_names(home) as folders:
        for name in [name for name in folders if folders[name] == folder.name]:
            del folders[name]


def upgrade(home: Path) -> None:
    """Write down the names in a store of format 1, where each depended on the other entries."""
    if not (home / _NAMES).exists() and _names_in_format_1(home):
        announce_change(home)


@contextmanager
def _editing_names(home: Path) -> Iterator[dict[str, str]]:
    path = home / _NAMES
    with FileLock(path.with_suffix(".lock")):
        # An entry that was deleted by hand gives up its name.
        folders = {
            name: folder
            for name, folder in _read_names(home).items()
            if (path.parent / folder / RECORD).exists()
        }
        yield folders
        replace_file(path, msgspec.json.encode(_Names(_FORMAT_VERSION, folders)))


def _read_names(home: Path) -> dict[str, str]:
    path = home / _NAMES
    try:
        names = msgspec.json.decode(path.read_bytes(), type=_Names)
    except (FileNotFoundError, NotADirectoryError):
        return _names_in_format_1(home)
    except msgspec.DecodeError as error:
        raise ModelError(f"{path} is damaged. Delete it, and pull the models again.") from error
    if names.format != _FORMAT_VERSION:
        raise ModelError(f"{path} was written by a later release of corral.")
    return names.folders


def _names_in_format_1(home: Path) -> dict[str, str]:
    """Format 1 did not note what was pulled, so each of its entries gets a name and is served."""
    folders: dict[str, str] = {}
    # Format 1 gave the name without a suffix to the first entry that had all of its files.
    entries = sorted(model_records(home), key=lambda each: not each.record.is_whole(each.folder))
    for folder, record, source in entries:
        if record.format == 1:
            folders[_free_name(source, folder, folders)] = folder.name
    return folders


def _free_name(source: Source, folder: Path, taken: Container[str]) -> str:
    name = source.default_name
    if isinstance(source, Folder) and source.tag:
        name += f":{source.tag}"
    while name in taken:
        name += f"-{folder.name[-6:]}"
    return name
