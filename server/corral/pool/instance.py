"""One model file in service: finding its files, and keeping a worker running on them."""

import asyncio
import logging
from pathlib import Path

from corral.errors import ModelError, Unavailable
from corral.model_settings import ModelSettings
from corral.pool.children import Fetcher
from corral.pool.worker import Worker
from corral.protocol import Facts, Load
from corral.settings import Settings

_log = logging.getLogger(__name__)


class Instance:
    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name = name
        self.settings = settings
        self.spec: Load | None = None
        """Known once its files are here."""
        self._worker: Worker | None = None
        self._starting: asyncio.Task[Worker] | None = None

    @property
    def loaded(self) -> bool:
        return self._worker is not None

    @property
    def facts(self) -> Facts:
        return self._last_worker().facts

    async def load(self, fetcher: Fetcher, server: Settings, turns_folder: str) -> None:
        settings = self.settings
        path = await fetcher.model(settings.source)
        adapters = [str(await fetcher.adapter(each.source, path)) for each in settings.lora_list]
        found = fetcher.projector(settings.source) if settings.mmproj is None else None
        self.spec = Load(
            path=str(path),
            projector=settings.mmproj or (str(found) if found else None),
            adapters=adapters,
            draft_path=settings.model_draft and str(await fetcher.model(settings.model_draft)),
            cache_disk=int(server.cache_disk),
            state_folder=str(Path(server.home, "state")),
            turns_folder=turns_folder,
            **settings.model_dump(include=set(Load.__struct_fields__)),
        )
        _log.info("%s: %s", self.name, _summary((await self._start()).facts))

    async def worker(self) -> Worker:
        """The running worker, which is started again if it has died."""
        if (worker := self._last_worker()).alive:
            return worker
        if not self._starting or self._starting.done():
            _log.warning("%s: its worker has stopped; starting another", self.name)
            self._starting = asyncio.create_task(self._start())
        try:
            return await asyncio.shield(self._starting)  # Others wait for it too.
        except ModelError as error:
            raise Unavailable(f"Model '{self.name}' could not be restarted. {error}") from error

    async def unload(self) -> None:
        if self._starting:
            self._starting.cancel()
        if self._worker:
            await self._worker.stop()

    def still_loading(self) -> Unavailable:
        return Unavailable(f"Model '{self.name}' is still loading.", code="model_loading")

    async def _start(self) -> Worker:
        assert self.spec is not None
        self._worker = await Worker.start(self.name, self.spec)
        return self._worker

    def _last_worker(self) -> Worker:
        if not self._worker:
            raise self.still_loading()
        return self._worker


def _summary(facts: Facts) -> str:
    sizes = f"{facts.ctx_size} tokens of context"
    if facts.kv_size:
        sizes += f", {facts.kv_size} of KV memory, {facts.parallel} slots"
    layers = f" ({facts.gpu_layers} layers offloaded)" if facts.gpu_layers else ""
    return f"{', '.join(facts.abilities)} on {', '.join(facts.devices)}{layers}; {sizes}"
