"""Pulling and removing the store's models, for the command line and for a server alike."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.config.sources import Repository, Source, parse_source
from corral.errors import ModelError
from corral.pool.children import run_store
from corral.pool.files import ModelFiles
from corral.store.catalog import Entry
from corral.store.names import Stored, register, stored_models
from corral.store.reports import Preview, Report
from corral.store.stamps import stamp_of


class Pulled(NamedTuple):
    model: Stored
    updated: bool
    """Whether it replaced an earlier version of itself."""


async def pull(
    source: Source,
    name: str | None,
    settings: Settings,
    on_report: Callable[[Report], None] | None = None,
) -> Pulled:
    """Fetch a model or bring it up to date, and name it. The default name is the source's."""
    home, own = settings.home, settings.for_stored(str(source))
    folder = Entry(source, home).folder
    before = next((_contents(each) for each in stored_models(home) if each.folder == folder), None)
    if isinstance(source, Repository):
        await run_store(str(source), home, "--update", on_report=on_report)
    files = await ModelFiles.fetch(own, home)
    await asyncio.to_thread(files.summary, own)  # A damaged file is refused here.
    # Naming waits for the entry's lock, which another process may hold for a whole download.
    model = await asyncio.to_thread(register, source, files.path, files.projector, home, name)
    return Pulled(model, updated=before not in (None, _contents(model)))


async def preview(source: Repository, home: Path) -> Preview:
    return msgspec.json.decode(await run_store(str(source), home, "--preview"), type=Preview)


async def remove(model: Stored, home: Path) -> int:
    """Delete a model with all of its names, and return the bytes that were freed."""
    return int(await run_store(str(model.folder), home, "--remove"))


def after_updates(files: ModelFiles, settings: ModelSettings, home: Path) -> ModelFiles:
    """A configured model's files as they are now, since an update downloads to other paths."""
    with suppress(ModelError, OSError):
        texts = [each for each in (settings.source, settings.model_draft) if each]
        is_from_hub = any(isinstance(parse_source(each, Path.cwd()), Repository) for each in texts)
        if is_from_hub and (found := ModelFiles.find(settings, home)):
            # An adapter is imported for one version of its base, so `find` may no longer see it.
            return replace(found, adapters=files.adapters, draft=found.draft or files.draft)
    return files


def _contents(model: Stored) -> list[object]:
    """Paths do not tell versions apart: an import keeps its path, and each commit has its own."""
    return [(stamp.inode, stamp.modified) for stamp in map(stamp_of, model.files)]
