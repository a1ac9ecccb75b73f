"""The models that a server was asked for, and which of them answers a request."""

import asyncio
import logging
import tempfile
import time
from functools import cached_property
from pathlib import Path

from corral.errors import InvalidRequest, ModelError, NotFound, Unavailable
from corral.pool.children import fetch
from corral.pool.worker import Worker
from corral.protocol import Ability, Facts, Load, Sampling
from corral.settings import ModelSettings, Settings
from corral.store.catalog import locate
from corral.store.sources import parse_source

_log = logging.getLogger(__name__)


class Model:
    """A name, its settings, and the worker that serves it."""

    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name = name
        self.settings = settings
        self.created = int(time.time())
        self._worker: Worker | None = None
        self._starting: asyncio.Task[Worker] | None = None

    @property
    def loaded(self) -> bool:
        return self._worker is not None

    @property
    def facts(self) -> Facts:
        return self._last_worker().facts

    @cached_property
    def sampling(self) -> Sampling:
        """The defaults for requests."""
        return self.settings.over(self.facts.sampling)

    async def load(self, path: Path, turns_folder: str) -> None:
        self._spec = Load(
            path=str(path),
            turns_folder=turns_folder,
            **self.settings.model_dump(include=set(Load.__struct_fields__)),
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

    async def _start(self) -> Worker:
        self._worker = await Worker.start(self.name, self._spec)
        return self._worker

    def _last_worker(self) -> Worker:
        if not self._worker:
            raise Unavailable(f"Model '{self.name}' is still loading.", code="model_loading")
        return self._worker


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.models = {name: Model(name, each) for name, each in settings.models.items()}
        self._home = settings.home
        self._fetching = asyncio.Lock()  # One at a time, so that progress bars do not collide.
        self._turns_folder = tempfile.TemporaryDirectory(prefix="corral-")

    @property
    def ready(self) -> bool:
        return all(model.loaded for model in self.models.values())

    async def start(self) -> None:
        """Load every model, or raise the first failure."""
        try:
            async with asyncio.TaskGroup() as group:
                for model in self.models.values():
                    group.create_task(self._load(model))
        except* ModelError as failures:
            raise failures.exceptions[0] from None

    async def stop(self) -> None:
        await asyncio.gather(*(model.unload() for model in self.models.values()))
        self._turns_folder.cleanup()

    def named(self, name: str) -> Model:
        if name not in self.models:
            raise NotFound(
                f"The model '{name[:200]}' does not exist. This server has: "
                f"{', '.join(self.models)}.",
                param="model",
                code="model_not_found",
            )
        return self.models[name]

    def choose(self, name: str | None, ability: Ability | None = None) -> Model:
        """The named model or, with no name, the first that has the ability."""
        for model in [self.named(name)] if name else self.models.values():
            if ability is None or ability in model.facts.abilities:
                return model
        able = [m.name for m in self.models.values() if m.loaded and ability in m.facts.abilities]
        refusal = f"The model '{name}' cannot {ability}" if name else f"No model can {ability}"
        way_out = f"Use {' or '.join(able)}" if able else "Serve one that can"
        raise InvalidRequest(f"{refusal}. {way_out}.", param="model", code="model_not_supported")

    async def _load(self, model: Model) -> None:
        try:
            source = parse_source(model.settings.source, Path.cwd())
            if not (path := locate(source, self._home)):
                async with self._fetching:
                    path = await fetch(source, self._home)
            await model.load(path, self._turns_folder.name)
        except ModelError as error:
            raise ModelError(f"{model.name}: {error}") from error


def _summary(facts: Facts) -> str:
    sizes = f"{facts.ctx_size} tokens of context"
    if facts.kv_size:
        sizes += f", {facts.kv_size} of KV memory, {facts.parallel} slots"
    return f"{', '.join(facts.abilities)} on {', '.join(facts.devices)}; {sizes}"
