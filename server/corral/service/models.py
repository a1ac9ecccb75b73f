"""The server's models: describing, choosing, watching, loading and unloading them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from itertools import starmap

from corral.chat.template.capabilities import TemplateCapabilities
from corral.errors import Forbidden, InvalidRequest, Unavailable
from corral.modelinfo.header import Header
from corral.modelinfo.model_file import is_piper
from corral.pool.eviction import Needs
from corral.pool.feed import LoadStatus as LoadStatus
from corral.pool.feed import Phase as Phase
from corral.pool.fit import Fit as Fit
from corral.pool.fit import Verdict as Verdict
from corral.pool.fit import fit_of
from corral.pool.model import ServedModel
from corral.pool.replies import this_task
from corral.protocol import Ability, Adapters, Device, Facts, Sampling, Summary
from corral.renderer.client import Template
from corral.renderer.messages import TemplateSource
from corral.service.context import RequestContext
from corral.service.runtime import Runtime
from corral.service.status.activity import ModelActivity, activity_of


class ModelDescription:
    """What a dialect may know of a model. Nothing here loads the model or changes it."""

    def __init__(self, model: ServedModel, alias: str | None = None) -> None:
        instance, leases = model.instance, model.instance.leases
        self.name, self.created, self.settings = alias or model.name, model.created, model.settings
        self.adapters, self.aliases = model.adapters, model.aliases
        self.state, self.loaded = instance.status, model.loaded
        self.pinned, self.keep_alive = leases.pinned, leases.keep_alive
        self.expires_at = leases.expires_at if model.loaded else None
        self.is_unloading, self.open_requests = instance.is_unloading, leases.requests
        self.abilities, self.summary = model.abilities, instance.summary
        self._model = model

    @property
    def facts(self) -> Facts:
        """What the worker reported. The model must have been loaded."""
        return self._model.facts

    @property
    def current_facts(self) -> Facts | None:
        """The facts, or None if the model has not been loaded from its present files."""
        return self._model.instance.current_facts

    @property
    def sampling(self) -> Sampling:
        return self._model.sampling

    def is_on(self, device: Device) -> bool:
        """The model must have been loaded."""
        is_anothers = device.backend == "RPC" and device.description not in self.settings.rpc
        return device.name in self.facts.devices and not is_anothers

    def fit(self, summary: Summary, devices: list[Device]) -> Fit | None:
        """None if it has its place already, or if only its RPC servers could tell."""
        instance = self._model.instance
        needs = Needs.of(instance.settings, summary)
        is_open = needs.least and instance.status.phase == "unloaded" and not instance.resident
        return fit_of(instance, needs, devices) if is_open else None

    async def header(self) -> Header:
        if is_piper(self._model.instance.fetched_files().path):
            raise InvalidRequest(f"'{self.name}' is a Piper voice, not a GGUF file.", param="model")
        return await self._model.instance.header()


class Models:
    """One request's view of the pool. A name of None stands for the first model that is able."""

    def __init__(self, runtime: Runtime, context: RequestContext) -> None:
        self._runtime, self._pool = runtime, runtime.pool
        self._caller, self._is_admin = context.caller, context.admin
        self._context, self._key = context, runtime.keys.find(context.caller)
        self._is_admitted = False
        self._chosen: dict[str | None, ServedModel] = {}
        """What each name has led to. A request keeps its model if a reload comes between steps."""

    @property
    def is_restricted(self) -> bool:
        """Whether the caller's key has a list of models."""
        return bool(self._key and self._key.models is not None)

    def listed(self, *, aliases: bool = True) -> list[ModelDescription]:
        """Aliases are listed for applications that look for their name. Patterns are not."""
        models = list(filter(self._allows, self._pool.listed()))
        more = [(m, alias) for m in models for alias in m.aliases if aliases and "*" not in alias]
        return [*map(ModelDescription, models), *starmap(ModelDescription, more)]

    def loaded(self) -> list[ModelDescription]:
        models = self._pool.models.values()
        return [ModelDescription(each) for each in models if each.loaded and self._allows(each)]

    def active(self) -> list[ModelDescription]:
        """Those that are loaded or awaited, each under the first of the names that share it."""
        firsts: dict[object, ServedModel] = {}
        for model in filter(self._allows, self._pool.models.values()):
            if model.loaded or model.instance.waiting_tasks:
                firsts.setdefault(model.instance, model)
        return list(map(ModelDescription, firsts.values()))

    def is_pulled(self, model: ModelDescription) -> bool:
        return self._pool.is_pulled(model._model)

    def named(self, name: str | None) -> ModelDescription:
        return ModelDescription(self._named(name))

    async def choose(self, name: str | None, *abilities: Ability) -> ModelDescription:
        """The model is loaded, and stays so until the request has submitted a job or ended."""
        return ModelDescription(await self.lease(name, *abilities))

    async def lease(self, name: str | None, *abilities: Ability) -> ServedModel:
        """This is `choose` for the rest of the service, which submits jobs to the model."""
        self._runtime.keys.of(self._caller)
        context, name = self._context, name or None
        if context.limits and not self._is_admitted:
            self._named(name)  # A request for a wrong name takes nothing from the limit.
            context.limits.admit()
            self._is_admitted = True
        began, earlier = context.milliseconds, self._chosen.get(name)
        self._runtime.leasing[task := this_task()] = context
        try:
            model = await self._pool.choose(
                name, *abilities, caller=context.scheduled_as, allows=self._allows, earlier=earlier
            )
        finally:
            del self._runtime.leasing[task]
            context.timeline.load_ms += context.milliseconds - began
        self._chosen[name] = self._chosen[model.name] = model
        return model

    def check_adapters(self, model: ServedModel, scales: Adapters) -> None:
        """A named adapter and its base are two models, and `lora` must not lead to the other."""
        if not self.is_restricted or scales == model.adapters:
            return
        sharing = (each for each in self._pool.models.values() if each.instance is model.instance)
        if model.is_adapter and all(each.is_adapter for each in filter(self._allows, sharing)):
            message = f"This API key may use '{model.name}' only as it is. Leave lora out."
            raise Forbidden(message, param="lora", code="model_not_allowed")
        for number, _ in set(scales) - set(model.adapters):
            name = model.settings.lora_list[number].name
            if name and name != model.name and self._key and not self._key.allows(name):
                message = f"This API key may not use adapter {number}."
                raise Forbidden(message, param="lora", code="model_not_allowed")

    def changes(self) -> AsyncIterator[tuple[str, LoadStatus]]:
        """The key is looked up for each change, since a reload may take models from it."""

        def allows(model: ServedModel) -> bool:
            key = self._runtime.keys.find(self._caller)
            return bool(key and key.allows(model.name, *model.aliases))

        return self._pool.changes(allows)

    def check_health(self) -> None:
        if not self._pool.ready:
            raise Unavailable("The models are still loading.", code="model_loading")
        if self._pool.is_down:
            raise Unavailable("Every model fails again and again.", code="models_failing")

    async def load(self, name: str, pinned: bool | None, keep_alive: float | None) -> None:
        model = self._named(name)
        await (instance := model.instance).load(self._caller)
        if self._pool.is_retired(model):
            return
        if pinned is not None:
            instance.leases.pin(pinned)
        if keep_alive is not None:
            instance.leases.keep_for(keep_alive)

    async def unload(self, name: str, *, only_if_idle: bool = False) -> None:
        instance = self._named(name).instance
        await (instance.unload_if_idle() if only_if_idle else instance.unload())

    def keep_for(self, name: str, seconds: float | None) -> bool:
        """Set how long an idle model stays, and say whether that applied. Only an admin may."""
        if seconds is None or not self._is_admin or self._pool.is_retired(self._named(name)):
            return False
        if not (leases := self._named(name).instance.leases).pinned:
            leases.keep_for(seconds)
        return not leases.pinned

    async def set_adapters(self, name: str | None, scales: Iterable[tuple[int, float]]) -> None:
        model = await self.lease(name, "complete")
        model.adapters = model.adapter_set(scales)

    async def template_capabilities(
        self, model: ModelDescription, known: Summary
    ) -> TemplateCapabilities:
        """`known` is the model's facts or, if it has not been loaded, its file's summary."""
        if isinstance(known, Facts):
            return await self._runtime.template(model._model).capabilities(self._caller)
        source = TemplateSource(known.chat_template or "")
        return await Template(self._runtime.renderers, source).capabilities(self._caller)

    async def activity(self, model: ModelDescription) -> ModelActivity:
        return await activity_of(self._runtime, model._model)

    def _named(self, name: str | None) -> ServedModel:
        return (self._chosen.get(name) if name else None) or self._pool.named(name, self._allows)

    def _allows(self, model: ServedModel) -> bool:
        return not self._key or self._key.allows(model.name, *model.aliases)

    async def devices(self) -> list[Device]:
        """Workers with the same build of llama.cpp see the same devices, except for RPC servers."""
        askable = {
            (each.settings.lib_variant, worker if each.settings.rpc else None): worker
            for each in self._pool.instances
            for worker in reversed(each.workers)
        }
        polls = await asyncio.gather(*map(self._runtime.workers_devices.ask, askable.values()))
        listed = (device for poll in polls if poll.answer for device in poll.answer.devices)
        # Each worker calls its first RPC device RPC0, and the description has its address.
        found = {(device.name, device.description): device for device in listed}
        if any(device.kind == "gpu" and not device.total_memory for device in found.values()):
            for device in await self._runtime.devices.recent():  # A worker measures only its GPUs.
                known = found.get(key := (device.name, device.description))
                if known and not known.total_memory:
                    found[key] = device
        return list(found.values()) or await self._runtime.devices.recent()
