"""The models that a server has, and which of them answers a request."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Iterable

from corral.errors import (
    ConfigError,
    CorralError,
    InvalidRequest,
    ModelError,
    NotFound,
    Unavailable,
)
from corral.pool.children import Fetcher
from corral.pool.files import ModelFiles
from corral.pool.instance import Commons, Instance
from corral.pool.news import Change, News
from corral.pool.replies import Replies
from corral.pool.room import Room
from corral.pool.worker import LoadCheck, Worker
from corral.protocol import Ability, Adapters, AnyJob, Facts, Sampling
from corral.settings import Settings
from corral.store.catalog import Stored, stored_models

LATEST = ":latest"

_JOBS: dict[Ability, str] = {"see": "see images", "hear": "hear audio"}


class Model:
    """What a client names: an instance, with the adapters that apply under this name."""

    def __init__(self, name: str, instance: Instance, adapter: str | None = None) -> None:
        self.name = name
        self.instance = instance
        self.settings = instance.settings
        self.created = int(time.time())
        listed = enumerate(self.settings.lora_list)
        self.adapters = self.chosen((at, a.scale) for at, a in listed if a.name in (None, adapter))
        """Those of a request that names none."""

    @property
    def loaded(self) -> bool:
        return self.instance.loaded

    @property
    def facts(self) -> Facts:
        """Of a model that has been loaded, as one from `Pool.choose` has."""
        assert self.instance.last_facts
        return self.instance.last_facts

    @property
    def sampling(self) -> Sampling:
        """The defaults for requests."""
        return self.settings.over(self.facts.sampling)

    async def worker(self) -> Worker:
        return await self.instance.worker()

    async def submit(self, job: AnyJob) -> Replies:
        return await self.instance.submit(job)

    async def abilities(self) -> list[Ability]:
        """Without loading it."""
        return (self.instance.last_facts or await self.instance.summary()).abilities

    async def can(self, abilities: Iterable[Ability]) -> bool:
        return set(abilities).issubset(await self.abilities())

    def chosen(self, scales: Iterable[tuple[int, float]]) -> Adapters:
        """Adapters by id and scale, in the one form that equal sets share."""
        by_id, count = dict(scales), len(self.settings.lora_list)
        if unknown := [number for number in by_id if not 0 <= number < count]:
            message = f"There is no adapter {unknown[0]}: '{self.name}' has {count}, from id 0."
            raise InvalidRequest(message, param="lora")
        return tuple(sorted((number, float(scale)) for number, scale in by_id.items() if scale))


async def _accept(facts: Facts) -> None:
    """Passes every model."""


class Pool:
    def __init__(self, settings: Settings, check_loaded: LoadCheck = _accept) -> None:
        self.settings = settings
        self.ready = False
        """Whether the models that load at the start have done so."""
        self._turns_folder = tempfile.TemporaryDirectory(prefix="corral-")
        room = Room(settings.max_loaded, lambda: [each for each in self.instances if each.resident])
        self._commons = Commons(settings, room, News(), self._turns_folder.name, check_loaded)
        self._configured = _configured_models(settings, self._commons)
        self._stored: dict[str, Model] = {}
        self._aliases: dict[str, Model] = {}
        """The store's names for configured models. They are not listed."""

    @property
    def models(self) -> dict[str, Model]:
        """Those that the settings name, then those last seen in the store."""
        return self._configured | self._stored

    @property
    def instances(self) -> list[Instance]:
        return list(dict.fromkeys(model.instance for model in self.models.values()))

    async def start(self) -> None:
        """Fetch the configured models and load those that are to be, or raise the first failure."""
        fetcher = Fetcher(self.settings.home)
        for instance in self.instances:
            if instance.name not in self._configured:
                continue
            try:
                instance.fetched(await ModelFiles.fetch(instance.settings, fetcher))
            except ModelError as error:
                raise ModelError(f"{instance.name}: {error}") from error
        wanted = [each for each in self.instances if each.settings.load_on_startup]
        try:
            async with asyncio.TaskGroup() as loads:
                for instance in wanted:
                    loads.create_task(instance.load())
        except* CorralError as failures:
            raise failures.exceptions[0] from None
        self.ready = True

    def drain(self) -> None:
        """The server is stopping, so end what would never end by itself."""
        self._commons.news.close()

    async def stop(self) -> None:
        self.drain()
        error = Unavailable("The server is shutting down.", code="shutting_down")
        await asyncio.gather(*(instance.close(error) for instance in self.instances))
        self._turns_folder.cleanup()

    def listed(self) -> list[Model]:
        """Every model, with whatever has come to the store or left it."""
        if self.settings.serve_store:
            self._read_store()
        return list(self.models.values())

    def changes(self) -> AsyncIterator[Change]:
        self.listed()
        return self._commons.news.follow(lambda: ((i.name, i.state) for i in self.instances))

    def find(self, name: str) -> Model | None:
        """As in Ollama, `name` and `name:latest` are the same, unless both exist."""
        other = name.removesuffix(LATEST) if name.endswith(LATEST) else name + LATEST
        return self._find(name) or self._find(other)

    def _find(self, name: str) -> Model | None:
        model = self._configured.get(name) or self._stored.get(name) or self._aliases.get(name)
        if model and (model.loaded or name not in self._stored):
            return model
        self.listed()
        return self._stored.get(name) or self._aliases.get(name)

    def named(self, name: str | None) -> Model:
        """The first model, if there is no name. It is not loaded."""
        if model := self.find(name) if name else next(iter(self._configured.values())):
            return model
        raise NotFound(
            f"The model '{str(name)[:200]}' does not exist. This server has: "
            f"{', '.join(self.models)}.",
            param="model",
            code="model_not_found",
        )

    async def choose(self, name: str | None, *abilities: Ability) -> Model:
        """The named model or, with no name, the first configured one that is able. It is loaded."""
        candidates = [self.named(name)] if name else list(self._configured.values())
        for model in candidates:
            # A header does not tell everything, so a model that was named gets to speak for itself.
            if (name and not model.instance.last_facts) or await model.can(abilities):
                await model.worker()
                if await model.can(abilities):
                    return model
        able = [m.name for m in self.models.values() if m.loaded and await m.can(abilities)]
        has = await candidates[0].abilities() if name else []
        job = " and ".join(_JOBS.get(each, each) for each in abilities if each not in has)
        refusal = f"The model '{name}' cannot {job}" if name else f"No model can {job}"
        way_out = f"Use {' or '.join(able)}" if able else "Serve one that can"
        raise InvalidRequest(f"{refusal}. {way_out}.", param="model", code="model_not_supported")

    def _read_store(self) -> None:
        served = {
            model.instance.files.path: model
            for model in reversed(self._configured.values())
            if model.instance.files
        }
        in_use = {n: m for n, m in self._stored.items() if m.instance.in_use}
        models, self._aliases = {}, {}
        for stored in stored_models(self.settings.home):
            if stored.name in self._configured:
                continue
            if stored.name not in in_use and (same := served.get(stored.path)):
                self._aliases[stored.name] = same
            else:
                models[stored.name] = in_use.get(stored.name) or self._stored_model(stored)
        self._stored = models | in_use

    def _stored_model(self, stored: Stored) -> Model:
        files, known = ModelFiles(stored.path, stored.projector), self._stored.get(stored.name)
        if known and known.instance.files == files and known.created == int(stored.modified):
            return known
        settings = self.settings.for_stored(stored.source)
        model = Model(stored.name, Instance(stored.name, settings, self._commons, files))
        model.created = int(stored.modified)
        return model


def _configured_models(settings: Settings, commons: Commons) -> dict[str, Model]:
    instances = [Instance(name, each, commons) for name, each in settings.models.items()]
    models = {each.name: Model(each.name, each) for each in instances}
    for instance in instances:
        for name in dict.fromkeys(filter(None, (a.name for a in instance.settings.lora_list))):
            if name in models:
                raise ConfigError(f"An adapter and another model are both named {name}.")
            models[name] = Model(name, instance, adapter=name)
    return models
