"""The files of a model, once they are all on this machine."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from corral.gguf_header import read_header
from corral.model_settings import ModelSettings
from corral.pool.children import Fetcher
from corral.protocol import Load
from corral.settings import Settings
from corral.store.summary import Summary, summarize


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


def _projector(settings: ModelSettings, fetcher: Fetcher) -> Path | None:
    if settings.mmproj is None:
        return fetcher.projector(settings.source)
    return Path(settings.mmproj) if settings.mmproj else None
