"""The models that a server has, and which of them answers a request."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from corral.config.settings import Settings
from corral.errors import CorralError, InvalidRequest, ModelError, NotFound, Unavailable
from corral.pool.children import Fetcher
from corral.pool.feed import Change, StatusFeed
from corral.pool.files import ModelFiles
from corral.pool.instance import Commons, Instance
from corral.pool.load_queue import Room
from corral.pool.model import ServedModel
from corral.pool.registry import Directory
from corral.pool.worker import LoadCheck
from corral.protocol import Ability, Facts
from corral.store.names import upgrade

_JOBS: dict[Ability, str] = {"see": "see images", "hear": "hear audio"}
_SECONDS_BETWEEN_RETRIES = 1


async def _accept(facts: Facts) -> None:
    """Passes every model."""


class Pool:
    def __init__(
        self,
        settings: Settings,
        check_loaded: LoadCheck = _accept,
        caller: Callable[[], str] = lambda: "",
    ) -> None:
        """`caller` tells for which API key the present task works."""
        self.settings = settings
        self.ready = False
        """Whether the models that load at the start have done so."""
        self._turns_folder = tempfile.TemporaryDirectory(prefix="corral-")
        room, feed = Room(settings.max_loaded, self._residents), StatusFeed()
        self._commons = Commons(settings, room, feed, self._turns_folder.name, check_loaded, caller)
        self._directory = Directory(self._commons)
        self._configured = self._directory.configured
        self._recovery: asyncio.Task[None] | None = None

    @property
    def models(self) -> dict[str, ServedModel]:
        """Those that the settings name, then those last seen in the store."""
        return self._configured | self._directory.pulled

    @property
    def is_down(self) -> bool:
        """Whether every configured model is in a crash loop, and no other is loaded."""
        looping = all(model.instance.in_crash_loop for model in self._configured.values())
        return looping and not any(instance.loaded for instance in self.instances)

    @property
    def instances(self) -> list[Instance]:
        return list(dict.fromkeys(model.instance for model in self.models.values()))

    async def start(self) -> None:
        """Fetch the configured models and load those that are to be, or raise the first failure."""
        with suppress(OSError):  # A store that is read-only cannot change, so its names hold.
            upgrade(self.settings.home)
        fetcher = Fetcher(self.settings.home)
        for instance in self.instances:
            if instance.name not in self._configured:
                continue
            try:
                instance.fetched(await ModelFiles.fetch(instance.settings, fetcher))
            except ModelError as error:
                raise ModelError(f"{instance.name}: {error}") from error
        self._directory.read_store()
        wanted = [each for each in self.instances if each.settings.load_on_startup]
        try:
            async with asyncio.TaskGroup() as loads:
                for instance in wanted:
                    loads.create_task(instance.load())
        except* CorralError as failures:
            raise failures.exceptions[0] from None
        self.ready = True
        self._recovery = asyncio.create_task(self._recover())

    async def _recover(self) -> None:
        """Routers send nothing to a server that is down, so no request would start a model."""
        async for _ in self.changes():
            while self.is_down:
                await asyncio.sleep(_SECONDS_BETWEEN_RETRIES)
                for model in self._configured.values():
                    if self.is_down:
                        # A model stays in use until the task that asked for it has ended.
                        with suppress(CorralError):
                            await asyncio.create_task(model.worker())

    def drain(self) -> None:
        """The server is stopping, so end what would never end by itself."""
        self._commons.feed.close()
        if self._recovery:
            self._recovery.cancel()

    async def stop(self) -> None:
        self.drain()
        error = Unavailable("The server is shutting down.", code="shutting_down")
        instances = [*self.instances, *self._directory.removed]
        await asyncio.gather(*(instance.close(error) for instance in instances))
        self._turns_folder.cleanup()

    def listed(self) -> list[ServedModel]:
        """The configured models, then the pulled ones whose files are there."""
        self._directory.refresh()
        pulled = self._directory.pulled.values()
        return [*self._configured.values(), *(m for m in pulled if m.instance.here().path.exists())]

    def changes(self) -> AsyncIterator[Change]:
        def present() -> list[Change]:
            instances = dict.fromkeys(model.instance for model in self.listed())
            return [(instance.name, instance.state) for instance in instances]

        return self._commons.feed.follow(present)

    def find(self, name: str) -> ServedModel | None:
        return self._directory.find(name)

    def named(self, name: str | None) -> ServedModel:
        """The first model, if there is no name. It is not loaded."""
        if model := self.find(name) if name else next(iter(self._configured.values())):
            return model
        raise NotFound(
            f"The model '{str(name)[:200]}' does not exist. This server has: "
            f"{', '.join(self.models)}.",
            param="model",
            code="model_not_found",
        )

    async def choose(self, name: str | None, *abilities: Ability) -> ServedModel:
        """The named model or, with no name, the first configured one that is able. It is loaded."""
        candidates = [self.named(name)] if name else list(self._configured.values())
        for model in candidates:
            # A header does not tell everything, so a model that was named gets to speak for itself.
            if (name and not model.instance.current_facts) or await model.can(abilities):
                await model.worker()
                if set(abilities).issubset(model.facts.abilities):
                    return model
        loaded = (model for model in self.models.values() if model.loaded)
        able = [model.name for model in loaded if set(abilities).issubset(model.facts.abilities)]
        has = await candidates[0].abilities() if name else []
        job = " and ".join(_JOBS.get(each, each) for each in abilities if each not in has)
        refusal = f"The model '{name}' cannot {job}" if name else f"No model can {job}"
        way_out = f"Use {' or '.join(able)}" if able else "Serve one that can"
        raise InvalidRequest(f"{refusal}. {way_out}.", param="model", code="model_not_supported")

    @asynccontextmanager
    async def letting_go(self) -> AsyncIterator[None]:
        """The models that this task has chosen may leave during the block, and are back after."""
        async with AsyncExitStack() as stack:
            for instance in (*self.instances, *self._directory.removed):
                if asyncio.current_task() in instance.usage:
                    await stack.enter_async_context(instance.letting_go())
            yield

    def _residents(self) -> list[Instance]:
        return [each for each in (*self.instances, *self._directory.removed) if each.resident]
