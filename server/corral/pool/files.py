"""The files of a model, once they are all on this machine."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self, TypeAlias

from corral.config.model import ModelSettings
from corral.config.sources import Source, parse_source
from corral.errors import Unavailable
from corral.modelinfo.header import part_names
from corral.modelinfo.model_file import ModelFile, is_piper
from corral.modelinfo.summary import summarize
from corral.pool.children import run_store
from corral.protocol import Load, Summary
from corral.store.catalog import locate, locate_projector
from corral.store.stamps import Stamp, stamp_of

Version: TypeAlias = tuple[Stamp, ...]
"""One stamp for each file of a model, so that a change to any of them gives another version."""


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    projector: Path | None = None
    adapters: list[Path] = field(default_factory=list)
    draft: Path | None = None

    @classmethod
    async def fetch(cls, settings: ModelSettings, home: Path) -> Self:
        """Download and import whatever is missing."""
        path = await _fetch(settings.source, home)
        return cls(
            path,
            _projector(settings, home),
            [await _fetch(each.source, home, adapter_for=path) for each in settings.lora_list],
            await _fetch(settings.model_draft, home) if settings.model_draft else None,
        )

    @classmethod
    def find(cls, settings: ModelSettings, home: Path) -> Self | None:
        """The files that are on this machine already, or None if the model's own is not."""
        if not (path := locate(_parsed(settings.source), home)):
            return None
        adapters = (locate(_parsed(each.source), home, path) for each in settings.lora_list)
        draft = locate(_parsed(settings.model_draft), home) if settings.model_draft else None
        return cls(path, _projector(settings, home), list(filter(None, adapters)), draft)

    def version(self) -> Version:
        """The version that is on the disk now. It costs one `stat` for each file."""
        return tuple(map(stamp_of, self._every_file))

    @property
    def paths(self) -> list[Path]:
        """One path for each file, however many parts it is split into."""
        return list(filter(None, (self.path, self.projector, *self.adapters, self.draft)))

    @cached_property
    def _every_file(self) -> list[Path]:
        parts = [path.with_name(name) for path in self.paths for name in part_names(path.name)]
        return [*parts, Path(f"{self.path}.json")] if is_piper(self.path) else parts

    def summary(self, settings: ModelSettings) -> Summary:
        return summarize(ModelFile(self.spec(settings)))

    def spec(self, settings: ModelSettings) -> Load:
        spec = settings.spec(self.path, self.projector)
        spec.adapters = list(map(str, self.adapters))
        spec.draft_path = str(self.draft) if self.draft else None
        return spec


def is_intact(version: Version) -> bool:
    """Whether the files that a worker opened have not been written to. They may have moved."""
    return not any(stamp_of(stamp.path).was_written_since(stamp) for stamp in version)


def files_changed(model: str) -> Unavailable:
    message = f"The files of model '{model}' changed before the request was done."
    return Unavailable(message, code="model_changed")


async def _fetch(source: str, home: Path, adapter_for: Path | None = None) -> Path:
    options = ("--adapter-for", adapter_for) if adapter_for else ()
    found = locate(_parsed(source), home, adapter_for)
    return found or Path(await run_store(source, home, *options))


def _projector(settings: ModelSettings, home: Path) -> Path | None:
    if settings.mmproj is None:
        return locate_projector(_parsed(settings.source), home)
    return Path(settings.mmproj) if settings.mmproj else None


def _parsed(source: str) -> Source:
    return parse_source(source, Path.cwd())
