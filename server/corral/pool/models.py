"""The models that a server was asked for, and which of them answers a request."""

import asyncio
import tempfile
import time
from collections.abc import Iterable
from functools import cached_property

from corral.errors import ConfigError, InvalidRequest, ModelError, NotFound
from corral.pool.children import Fetcher
from corral.pool.instance import Instance
from corral.pool.worker import Worker
from corral.protocol import Ability, Adapters, Facts, Sampling
from corral.settings import Settings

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
        return self.instance.facts

    @cached_property
    def sampling(self) -> Sampling:
        """The defaults for requests."""
        return self.settings.over(self.facts.sampling)

    async def worker(self) -> Worker:
        return await self.instance.worker()

    def chosen(self, scales: Iterable[tuple[int, float]]) -> Adapters:
        """Adapters by id and scale, in the one form that equal sets share."""
        by_id, count = dict(scales), len(self.settings.lora_list)
        if unknown := [number for number in by_id if not 0 <= number < count]:
            message = f"There is no adapter {unknown[0]}: '{self.name}' has {count}, from id 0."
            raise InvalidRequest(message, param="lora")
        return tuple(sorted((number, float(scale)) for number, scale in by_id.items() if scale))


class Pool:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.instances = [Instance(name, each) for name, each in settings.models.items()]
        self.models = {each.name: Model(each.name, each) for each in self.instances}
        for instance in self.instances:
            for name in dict.fromkeys(filter(None, (a.name for a in instance.settings.lora_list))):
                if name in self.models:
                    raise ConfigError(f"An adapter and another model are both named {name}.")
                self.models[name] = Model(name, instance, adapter=name)
        self._fetcher = Fetcher(settings.home)
        self._turns_folder = tempfile.TemporaryDirectory(prefix="corral-")

    @property
    def ready(self) -> bool:
        return all(instance.loaded for instance in self.instances)

    async def start(self) -> None:
        """Load every model, or raise the first failure."""
        try:
            async with asyncio.TaskGroup() as group:
                for instance in self.instances:
                    group.create_task(self._load(instance))
        except* ModelError as failures:
            raise failures.exceptions[0] from None

    async def stop(self) -> None:
        await asyncio.gather(*(instance.unload() for instance in self.instances))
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

    def choose(self, name: str | None, *abilities: Ability) -> Model:
        """The named model or, with no name, the first that has the abilities."""

        def is_able(model: Model) -> bool:
            return all(ability in model.facts.abilities for ability in abilities)

        for model in filter(is_able, [self.named(name)] if name else self.models.values()):
            return model
        able = [model.name for model in self.models.values() if model.loaded and is_able(model)]
        job = " and ".join(_JOBS.get(ability, ability) for ability in abilities)
        refusal = f"The model '{name}' cannot {job}" if name else f"No model can {job}"
        way_out = f"Use {' or '.join(able)}" if able else "Serve one that can"
        raise InvalidRequest(f"{refusal}. {way_out}.", param="model", code="model_not_supported")

    async def _load(self, instance: Instance) -> None:
        try:
            await instance.load(self._fetcher, self.settings, self._turns_folder.name)
        except ModelError as error:
            raise ModelError(f"{instance.name}: {error}") from error
