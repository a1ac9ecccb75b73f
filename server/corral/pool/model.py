"""A model under one of its names."""

import time
from collections.abc import Iterable

from corral.config.model import ModelSettings
from corral.errors import InvalidRequest, ModelError
from corral.pool.instance import Instance
from corral.pool.replies import Replies
from corral.protocol import Ability, Adapters, AnyJob, Facts, Sampling


class ServedModel:
    """What a client names. Tables that load alike, and their named adapters, share an instance."""

    def __init__(
        self, name: str, settings: ModelSettings, instance: Instance, adapter: str | None = None
    ) -> None:
        self.name = name
        self.instance = instance
        self.settings = settings
        self.is_adapter = adapter is not None
        self.aliases = [] if self.is_adapter else settings.aliases
        self.created = int(time.time())
        listed = enumerate(self.settings.lora_list)
        scales = ((number, each.scale) for number, each in listed if each.name in (None, adapter))
        self.adapters = self.adapter_set(scales)
        """The adapters that apply to a request that names none."""

    @property
    def loaded(self) -> bool:
        return self.instance.loaded

    @property
    def facts(self) -> Facts:
        """What its worker reported. The model must have been loaded, as `Pool.choose` does."""
        assert self.instance.last_facts
        return self.instance.last_facts

    @property
    def sampling(self) -> Sampling:
        """The defaults for requests: the model's settings over those in its file."""
        return self.settings.over(self.facts.sampling)

    async def submit(self, job: AnyJob) -> Replies:
        return await self.instance.submit(job)

    async def abilities(self) -> list[Ability]:
        """What it can do. The header answers if it has not been loaded."""
        return (self.instance.current_facts or await self.instance.summary()).abilities

    async def can(self, abilities: Iterable[Ability]) -> bool:
        try:
            return set(abilities).issubset(await self.abilities())
        except ModelError:
            # A file that has been damaged fails only the requests that its model used to take.
            if not (facts := self.instance.last_facts):
                raise
            return set(abilities).issubset(facts.abilities)

    def adapter_set(self, scales: Iterable[tuple[int, float]]) -> Adapters:
        """Check pairs of id and scale, and sort them so that equal sets compare equal."""
        by_id, count = dict(scales), len(self.settings.lora_list)
        if unknown := [number for number in by_id if not 0 <= number < count]:
            message = f"There is no adapter {unknown[0]}: '{self.name}' has {count}, from id 0."
            raise InvalidRequest(message, param="lora")
        return tuple(sorted((number, float(scale)) for number, scale in by_id.items() if scale))
