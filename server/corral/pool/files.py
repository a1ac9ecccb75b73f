"""The files of a model, once they are all on this machine."""

from dataclasses import dataclass, field
from pathlib import Path

from corral.model_settings import ModelSettings
from corral.pool.children import Fetcher
from corral.protocol import Load
from corral.settings import Settings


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
        """The model and its projector, if they are here already."""
        fetcher = Fetcher(home)
        path = fetcher.found(settings.source)
        return cls(path, _projector(settings, fetcher)) if path else None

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
