"""The files of a model, once they are all on this machine."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.modelinfo.abilities import is_piper
from corral.modelinfo.header import part_names, read_header
from corral.modelinfo.summary import Summary, summarize
from corral.pool.children import Fetcher
from corral.protocol import Load
from corral.store.stamps import Stamp, stamp_of

Version: TypeAlias = tuple[Stamp, ...]
"""Of all the files of a model."""


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    projector: Path | None = None
    adapters: list[Path] = field(default_factory=list)
    draft: Path | None = None

    @classmethod
    async def fetch(cls, settings: ModelSettings, fetcher: Fetcher) -> "ModelFiles":
        path = await fetcher.model(settings.source)
        return cls(
            path,
            _projector(settings, fetcher),
            [await fetcher.adapter(each.source, path) for each in settings.lora_list],
            await fetcher.model(settings.model_draft) if settings.model_draft else None,
        )

    @classmethod
    def find(cls, settings: ModelSettings, home: Path) -> "ModelFiles | None":
        """If the model is here already, with as many of its other files as are."""
        fetcher = Fetcher(home)
        if not (path := fetcher.found(settings.source)):
            return None
        adapters = (fetcher.found_adapter(each.source, path) for each in settings.lora_list)
        draft = fetcher.found(settings.model_draft) if settings.model_draft else None
        return cls(path, _projector(settings, fetcher), list(filter(None, adapters)), draft)

    def version(self) -> Version:
        """What is on the disk now. It costs one `stat` for each file."""
        return tuple(map(stamp_of, self._every_file))

    @cached_property
    def _every_file(self) -> list[Path]:
        firsts = filter(None, (self.path, self.projector, *self.adapters, self.draft))
        parts = [first.with_name(name) for first in firsts for name in part_names(first.name)]
        return [*parts, Path(f"{self.path}.json")] if is_piper(self.path) else parts

    def summary(self, settings: ModelSettings) -> Summary:
        summary = summarize(self.path, self.projector, settings)
        headers = map(read_header, filter(None, [*self.adapters, self.draft]))
        beside = sum(size for header in headers for size in header.tensors.values())
        return replace(summary, least_memory=summary.least_memory + beside)

    def without_folders(self, text: str, settings: ModelSettings, server: Settings) -> str:
        """Where files lie is for the operator, who has the log."""
        paths = self.path, self.projector, *self.adapters, self.draft, settings.lib_variant
        folders = {str(Path(path).parent) for path in paths if path} | {str(server.home)}
        for folder in sorted(folders, key=len, reverse=True):
            text = text.replace(f"{folder}/", "")
        return text

    def spec(self, settings: ModelSettings, server: Settings, turns_folder: str) -> Load:
        return Load(
            path=str(self.path),
            projector=str(self.projector) if self.projector else None,
            adapters=list(map(str, self.adapters)),
            draft_path=str(self.draft) if self.draft else None,
            cache_disk=int(server.cache_disk),
            state_folder=str(Path(server.home, "state")),
            turns_folder=turns_folder,
            **settings.model_dump(include=set(Load.__struct_fields__)),
        )


def is_intact(version: Version) -> bool:
    """Whether the files that a worker opened have not been written to. They may have moved."""
    return not any(stamp_of(stamp.path).was_written_since(stamp) for stamp in version)


def _projector(settings: ModelSettings, fetcher: Fetcher) -> Path | None:
    if settings.mmproj is None:
        return fetcher.projector(settings.source)
    return Path(settings.mmproj) if settings.mmproj else None
