"""The models that a server has, and which of them answers a request."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import TypeAlias

from msgspec.structs import asdict

from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.config.tables import by_worker
from corral.errors import CorralError, Forbidden, InvalidRequest, ModelError, NotFound, Unavailable
from corral.pool.feed import Change, StatusFeed
from corral.pool.files import ModelFiles
from corral.pool.instance import Instance, PoolContext
from corral.pool.leases import Notifier
from corral.pool.load_queue import EVICTION_TIMEOUT_SECONDS, LoadQueue
from corral.pool.model import ServedModel
from corral.pool.registry import Registry
from corral.pool.replies import this_task
from corral.pool.unused_gpu import warn_of_unused_gpu
from corral.pool.worker import LoadCheck
from corral.protocol import Ability, Facts
from corral.store.names import upgrade

Allows: TypeAlias = Callable[[ServedModel], bool]
"""Tells whether a caller may use a model."""

_WORDING: dict[Ability, str] = {"see": "see images", "hear": "hear audio"}
_SECONDS_BETWEEN_RETRIES = 1


def _any_model(_: ServedModel) -> bool:
    return True


class Pool:
    def __init__(self, settings: Settings, check_loaded: LoadCheck | None = None) -> None:
        self.settings = settings
        self.ready = False
        """Whether the models that load at the start have done so."""
        self._cpu_locks = tempfile.TemporaryDirectory(prefix="corral-")
        self._feed, notifier = StatusFeed(), Notifier()
        loads = LoadQueue(self._residents, notifier)
        self._context = PoolContext(
            settings,
            loads,
            notifier,
            self._feed,
            self._cpu_locks.name,
            check_loaded,
            self._residents,
        )
        self._registry = Registry(self._context)
        self._recovery: asyncio.Task[None] | None = None

    @property
    def models(self) -> dict[str, ServedModel]:
        """The models that the settings name, then those last seen in the store."""
        return self._configured | self._registry.pulled

    @property
    def _configured(self) -> dict[str, ServedModel]:
        return self._registry.configured

    @property
    def is_down(self) -> bool:
        """Whether every configured model is in a crash loop, and no other is loaded."""
        looping = all(model.instance.in_crash_loop for model in self._configured.values())
        return looping and not any(instance.loaded for instance in self.instances)

    @property
    def instances(self) -> list[Instance]:
        return list(dict.fromkeys(model.instance for model in self.models.values()))

    async def start(self) -> None:
        """Fetch the configured models and load those with `load_on_startup`, or raise."""
        await warn_of_unused_gpu(self.settings.models.values())
        with suppress(OSError):  # A store that is read-only cannot change, so its names hold.
            upgrade(self.settings.home)
        for instance in dict.fromkeys(model.instance for model in self._configured.values()):
            try:
                instance.files = await ModelFiles.fetch(instance.settings, self.settings.home)
            except ModelError as error:
                raise ModelError(f"{instance.name}: {error}") from error
            instance.publish_status()
        self._registry.read_store()
        wanted = [each for each in self.instances if each.settings.load_on_startup]
        try:
            async with asyncio.TaskGroup() as loads:
                for instance in wanted:
                    instance.context.loads.expect(instance)
                    loads.create_task(instance.load())
        except* CorralError as failures:
            raise failures.exceptions[0] from None
        self.ready = True
        self._recovery = asyncio.create_task(self._recover())

    async def prepare(self, settings: Settings) -> dict[str, ModelFiles]:
        """Fetch and check what `configure` will need for these settings. This changes nothing."""
        known = {each.settings.loading: each.instance.files for each in self._configured.values()}
        files = {}
        for loading, tables in by_worker(settings.models).items():
            name, table = next(iter(tables.items()))
            try:
                files[loading] = known.get(loading) or await self._checked_files(table)
            except ModelError as error:
                raise ModelError(f"{name}: {error}") from error
        return files

    async def _checked_files(self, table: ModelSettings) -> ModelFiles:
        files = await ModelFiles.fetch(table, self.settings.home)
        summary = await asyncio.to_thread(files.summary, table)
        if table.chat_template and (check := self._context.check_loaded):
            await check(Facts(**asdict(summary), devices=[], parallel=1))
        return files

    def configure(self, settings: Settings, files: Mapping[str, ModelFiles]) -> None:
        """A worker whose loading has changed takes no new requests, and leaves after its last."""
        self.settings, self._context = settings, self._context._replace(settings=settings)
        self._registry.configure(self._context, files)

    def is_retired(self, model: ServedModel) -> bool:
        """Whether its worker is only finishing the requests that it had."""
        return model.instance in self._registry.retired

    def is_pulled(self, model: ServedModel) -> bool:
        return model.name in self._registry.pulled

    def candidate(self, source: str) -> Instance:
        """The instance that a source would have once it is pulled. It never loads."""
        return Instance(source, self.settings.for_stored(source), self._context)

    def is_restarting(self, name: str) -> bool:
        """Whether the model's former worker still has requests."""
        return any(instance.leases.busy for instance in self._predecessors(name))

    def is_waiting_for(self, caller: str) -> bool:
        """Whether this caller's requests hold up a model that is to be unloaded or restarted."""
        retired, models = self._registry.retired, self.models
        draining = [each for each in self._all_instances() if each.leases.is_draining]
        replaced = [each for each, last in retired.items() if not last.names.isdisjoint(models)]
        return any(caller in each.leases.callers for each in draining + replaced)

    async def try_load(self, name: str) -> CorralError | None:
        """Load a model, if the name is still served. Returns the error if any replica fails."""
        try:
            return await asyncio.create_task(self._load(name))  # A lease lasts until its task ends.
        except CorralError as error:
            return None if isinstance(error, NotFound) else error

    async def _load(self, name: str) -> CorralError | None:
        """Models that a reload brings together leave each other room, as they do at the start."""
        instance, loads = self.named(name).instance, self._context.loads
        # A model whose former worker is still busy has its room, in what that one holds.
        if not (instance.loaded or self.is_restarting(name)):
            loads.expect(instance)
        try:
            return await (await self.choose(name)).instance.replicas.wait_for_missing()
        finally:
            loads.stop_expecting(instance)

    async def _recover(self) -> None:
        """Keep trying models while the server is down, as load balancers then send no request."""
        async for _ in self.changes():
            while self.is_down:
                await asyncio.sleep(_SECONDS_BETWEEN_RETRIES)
                for model in self._configured.values():
                    if self.is_down:
                        # The attempt has its own task, because a lease lasts until its task ends.
                        with suppress(CorralError):
                            await asyncio.create_task(model.instance.lease_worker())

    def begin_shutdown(self) -> None:
        """End the status streams and the retries, which would never end by themselves."""
        self._feed.close()
        if self._recovery:
            self._recovery.cancel()

    async def stop(self) -> None:
        self.begin_shutdown()
        error = Unavailable("The server is shutting down.", code="shutting_down")
        await asyncio.gather(*(instance.close(error) for instance in self._all_instances()))
        self._cpu_locks.cleanup()

    def listed(self) -> list[ServedModel]:
        """The configured models, then the pulled ones whose files are there."""
        self._registry.refresh()
        pulled = self._registry.pulled.values()
        return [
            *self._configured.values(),
            *(m for m in pulled if m.instance.fetched_files().path.exists()),
        ]

    async def changes(self, allows: Allows = _any_model) -> AsyncIterator[Change]:
        """An instance's status is given under the name of each of its tables."""

        def present() -> list[Change]:
            instances = dict.fromkeys(model.instance for model in self.listed())
            return [(instance.name, instance.status) for instance in instances]

        shown: dict[str, list[str]] = {}  # A model that is removed goes on under the names it had.
        async with aclosing(self._feed.subscribe(present)) as feed:
            async for name, status in feed:
                if models := [each for each in self.models.values() if each.instance.name == name]:
                    shown[name] = [m.name for m in models if allows(m) and not m.is_adapter]
                for each in shown.get(name, ()):
                    yield each, status

    def find(self, name: str) -> ServedModel | None:
        return self._registry.find(name)

    def named(self, name: str | None, allows: Allows = _any_model) -> ServedModel:
        """The named model or, with no name, the first that is allowed. This does not load it."""
        model = self.find(name) if name else next(filter(allows, self.models.values()), None)
        if model and allows(model):
            return model
        usable = ", ".join(each.name for each in self.models.values() if allows(each)) or "none"
        if name and not model:
            message = f"The model '{name[:200]}' does not exist. This server has: {usable}."
            raise NotFound(message, param="model", code="model_not_found")
        message = f"This API key may not use that model. It may use: {usable}."
        raise Forbidden(message, param="model", code="model_not_allowed")

    async def choose(
        self,
        name: str | None,
        *abilities: Ability,
        caller: str = "",
        allows: Allows = _any_model,
        earlier: ServedModel | None = None,
    ) -> ServedModel:
        """Load and lease a model with these abilities: the named one, or the first configured.

        `earlier` is what the request got for this name before. It keeps that through a reload.
        """
        if name:
            candidates = [earlier or self.named(name, allows)]
        else:
            self._registry.refresh()  # An update may have moved a configured model's files.
            candidates = [*filter(None, [earlier]), *filter(allows, self._configured.values())]
            candidates = candidates or [self.named(None, allows)]
        for model in candidates:
            # A header does not show every ability, so a named model is loaded before it is refused.
            if (name and not model.instance.current_facts) or await model.can(abilities):
                if model is not earlier and (
                    self.is_retired(model) or await self._wait_for_predecessors(model)
                ):  # The name may lead to another model by now.
                    return await self.choose(name, *abilities, caller=caller, allows=allows)
                await model.instance.lease_worker(caller)
                if set(abilities).issubset(model.facts.abilities):
                    return model
                # The next candidate may need this one's place, and would wait for this lease.
                model.instance.leases.release_task(this_task())
        loaded = (model for model in self.models.values() if model.loaded and allows(model))
        able = [model.name for model in loaded if set(abilities).issubset(model.facts.abilities)]
        has = await candidates[0].abilities() if name else []
        job = " and ".join(_WORDING.get(each, each) for each in abilities if each not in has)
        refusal = f"The model '{name}' cannot {job}" if name else f"No model can {job}"
        way_out = f"Use {' or '.join(able)}" if able else "Serve one that can"
        raise InvalidRequest(f"{refusal}. {way_out}.", param="model", code="model_not_supported")

    @asynccontextmanager
    async def without_leases(self) -> AsyncIterator[None]:
        """Give up all of this task's leases during the block, and take them again after it."""
        async with AsyncExitStack() as stack:
            for instance in self._all_instances():
                if this_task() in instance.leases:
                    await stack.enter_async_context(instance.without_lease())
            yield

    def _predecessors(self, name: str) -> list[Instance]:
        """The instances that had this name before a reload, and have not left yet."""
        retired = (each for each, last in self._registry.retired.items() if name in last.names)
        return [each for each in retired if each.resident or each.leases.busy]

    async def _wait_for_predecessors(self, model: ServedModel) -> bool:
        """Returns whether there was a wait. A worker sizes itself by the memory that is free.

        After a while the model loads beside the old one, so that one endless reply cannot shut
        everyone out. On a GPU that may cost it layers for good, so the wait is longer there.
        """
        if model.instance.resident or not (old := self._predecessors(model.name)):
            return False
        on_gpu = any(each.on_gpu for each in old)
        patience = EVICTION_TIMEOUT_SECONDS if on_gpu else self.settings.drain_timeout
        since = max(self._registry.retired[each].since for each in old)
        if (seconds := since + patience - time.monotonic()) <= 0:
            return False
        for each in old:
            each.leases.release_task(this_task())
        await self._context.notifier.wait_until(lambda: not self._predecessors(model.name), seconds)
        return True

    def _all_instances(self) -> list[Instance]:
        return [*self.instances, *self._registry.retired]

    def _residents(self) -> list[Instance]:
        return [each for each in self._all_instances() if each.resident]
