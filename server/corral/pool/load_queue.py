"""Admitting loads one at a time, each after the evictions that it needs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext, suppress
from itertools import count
from typing import TYPE_CHECKING, Literal, TypeAlias

from corral.errors import ModelError, Unavailable
from corral.pool.background import check_may_evict
from corral.pool.eviction import (
    Needs,
    choose_victim,
    free_on_host,
    held_on_igpu,
    measure_free,
    promised_memory,
)
from corral.pool.leases import Leases, Notifier
from corral.protocol import AwaitedModel, Neighbours, Summary

if TYPE_CHECKING:
    from corral.pool.instance import Instance

_Obstacles: TypeAlias = dict["Instance", Literal["pinned", "busy"]]
"""The residents that cannot be evicted at once, each with the reason."""

EVICTION_TIMEOUT_SECONDS = 120
"""How long a load waits for a busy model to finish the requests that it has."""
_SMALL_SHARE_OF_FREE_MEMORY = 0.05

_log = logging.getLogger(__name__)


class Abandoned(Exception):
    """Every request for a model left before its load was admitted."""


class _Load:
    """A load that has not been admitted. It drains one busy model at a time, to evict it."""

    def __init__(self, leases: Leases, notifier: Notifier) -> None:
        self.leases = leases
        self.obstacles: _Obstacles = {}
        """What stood in its way when it last tried to get in."""
        self.timed_out = False
        self._notifier = notifier
        self._victim: Leases | None = None
        self._draining = ExitStack()
        self._timer: asyncio.TimerHandle | None = None

    def should_try(self, obstacles: _Obstacles) -> bool:
        """A load that waits for a busy victim tries again only once something has changed."""
        victim_is_busy = self._victim and self._victim.busy
        must_give_up = self.timed_out or not self.leases.callers
        return not victim_is_busy or must_give_up or obstacles != self.obstacles

    def drain(self, victim: Leases) -> None:
        if not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(EVICTION_TIMEOUT_SECONDS, self._time_out)
        if victim is not self._victim:
            self._draining.close()
            self._draining.enter_context(victim.draining(self.leases.callers))
            self._victim = victim

    def close(self) -> None:
        self._draining.close()
        if self._timer:
            self._timer.cancel()

    def _time_out(self) -> None:
        self.timed_out = True
        self._notifier.notify()


class LoadQueue:
    """One model loads at a time, since a generator sizes its KV memory by what is free."""

    def __init__(self, residents: Callable[[], list["Instance"]], notifier: Notifier) -> None:
        self._residents = residents
        self._notifier = notifier
        self._locked = False
        self._waiting: list[_Load] = []
        self._expected: set[Instance] = set()
        """The models that load at the start or after a reload, and have not yet."""
        self._gpus = asyncio.Lock()
        self._load_numbers = count(1)
        self._last_load_by_caller: dict[str, int] = {}

    def expect(self, instance: "Instance") -> None:
        """Have the models that load before this one leave room for it."""
        self._expected.add(instance)

    def stop_expecting(self, instance: "Instance") -> None:
        self._expected.discard(instance)

    @asynccontextmanager
    async def starting(self, instance: "Instance") -> AsyncIterator[Neighbours]:
        """Each worker loads in this block, and is told what the other models need.

        A restart skips the queue, but two workers must not both plan to fill the same GPU.
        """
        summary = await instance.summaries.get(instance.disk_version)
        may_use_gpus = instance.on_gpu or not instance.last_facts
        is_alone = may_use_gpus and not self._may_skip_queue(instance, summary)
        try:
            async with self._gpus if is_alone else nullcontext():
                yield await self._neighbours(instance, summary)
        finally:
            self.stop_expecting(instance)

    async def _neighbours(self, instance: "Instance", own: Summary) -> Neighbours:
        awaited = {}
        for other in self._expected - {instance}:
            with suppress(ModelError):  # Its own load reports that.
                summary, settings = await other.summary(), other.settings
                devices = ["CPU"] if settings.cpu_only else settings.devices
                memory = Needs.of(other.settings, summary).useful
                awaited[other] = AwaitedModel(memory, devices, "complete" in summary.abilities)
        # Replicas on the CPU share one memory, so each leaves room for those that have no worker.
        sibling = AwaitedModel(own.useful_memory, ["CPU"], "complete" in own.abilities)
        siblings = [
            sibling for each in instance.replicas if each.share.n_threads and not each.worker
        ]
        residents = self._residents()
        return Neighbours(
            promised=promised_memory(residents),
            on_igpu=held_on_igpu(residents),
            awaited=(*(awaited[each] for each in awaited if each in self._expected), *siblings[1:]),
        )

    @asynccontextmanager
    async def admit(self, instance: "Instance", summary: Summary) -> AsyncIterator[None]:
        """Enter the block once the model fits. Other loads wait until the block ends.

        Two kinds of load do not wait: a small model's, and a restart after a crash.
        """
        if self._may_skip_queue(instance, summary):
            yield
            return
        with closing(_Load(instance.leases, self._notifier)) as load:
            while True:
                # The lock is released while a busy victim drains, so that others load meanwhile.
                async with self._lock(load):
                    load.obstacles = self._obstacles()
                    needs = Needs.of(instance.settings, summary)
                    if not (victim := await self._evict_idle(instance, needs)):
                        load.close()
                        number = next(self._load_numbers)
                        self._last_load_by_caller |= dict.fromkeys(load.leases.callers, number)
                        yield
                        return
                if load.timed_out:
                    # Only the log names the victim, which the caller's key may not be shown.
                    _log.warning("%s gave up waiting for %s to leave", instance.name, victim.name)
                    raise Unavailable(
                        f"Model '{instance.name}' needs the place of another, which was "
                        f"still busy after {EVICTION_TIMEOUT_SECONDS} s.",
                        code="no_room",
                    )
                load.drain(victim.leases)

    def _may_skip_queue(self, instance: "Instance", summary: Summary) -> bool:
        """A small model of a fixed size takes too little to affect another's load."""
        if "complete" in summary.abilities or instance.context.settings.max_loaded:
            return False
        return summary.useful_memory < _SMALL_SHARE_OF_FREE_MEMORY * free_on_host(self._residents())

    async def _evict_idle(self, instance: "Instance", needs: Needs) -> "Instance | None":
        """Evict idle models until this one fits. Returns a busy one that must go too, if any."""
        while True:
            # The memory of a worker that is exiting or restarting cannot be counted yet.
            await self._notifier.wait_until(lambda: all(each.loaded for each in self._residents()))
            residents = self._residents()
            free = await measure_free(instance, needs, residents)
            if residents != self._residents() or not all(each.loaded for each in residents):
                continue  # The measurement is already out of date.
            if not instance.leases.callers:
                raise Abandoned
            victim = choose_victim(instance, needs, residents, free)
            if victim:
                check_may_evict(instance, victim)
            if not victim or victim.leases.busy:
                return victim
            await victim.unload_if_idle()

    def _obstacles(self) -> _Obstacles:
        held = (each for each in self._residents() if each.leases.pinned or each.leases.busy)
        return {each: "pinned" if each.leases.pinned else "busy" for each in held}

    @asynccontextmanager
    async def _lock(self, load: _Load) -> AsyncIterator[None]:
        self._waiting.append(load)
        try:
            await self._notifier.wait_until(lambda: not self._locked and self._next() is load)
        finally:
            self._waiting.remove(load)
            self._notifier.notify()
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
            self._notifier.notify()

    def _next(self) -> _Load | None:
        """Callers take turns: the one whose last load is longest ago goes first."""

        def last_load(load: _Load) -> int:
            numbers = (self._last_load_by_caller.get(each, 0) for each in load.leases.callers)
            return min(numbers, default=0)

        obstacles = self._obstacles()
        ready = (load for load in self._waiting if load.should_try(obstacles))
        return min(ready, key=last_load, default=None)
