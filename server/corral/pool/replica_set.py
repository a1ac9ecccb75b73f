"""All of one model's replicas: starting them and giving them jobs.

The first replica to start waits for the load queue, which makes room for all of them. While it
holds the queue, it divides the machine and starts the others, one after another.
"""

import asyncio
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import astuple, replace

from corral.errors import CorralError, Unavailable
from corral.pool.layout import Share
from corral.pool.replica import Replica, Transition
from corral.pool.replies import Replies
from corral.pool.routing import Router
from corral.pool.slot_labels import SlotLabels
from corral.pool.worker import WorkerProcess
from corral.protocol import AnyJob, Facts, ManageState
from corral.protocol.commands import EngineJob
from corral.protocol.reports import Memory

if TYPE_CHECKING:
    from corral.pool.instance import Instance

_log = logging.getLogger(__name__)


class ReplicaSet:
    def __init__(self, instance: "Instance") -> None:
        self._instance = instance
        self._replicas = [Replica(instance)]
        self._leaving: set[Replica] = set()
        """The replicas that get no new jobs, because another model needs their GPU."""
        self._starting: Transition | None = None
        self._router = Router()
        self.labels = SlotLabels(self)

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas)

    def __len__(self) -> int:
        return len(self._replicas)

    @property
    def serving(self) -> dict[WorkerProcess, Replica]:
        """The workers that take new jobs. One that is leaving does so only if no other runs."""
        running = {each.worker: each for each in self if each.worker}
        return {w: each for w, each in running.items() if each not in self._leaving} or running

    @property
    def facts(self) -> Facts:
        """What they offer together. One that has crashed still counts, as it will be back."""
        first, *_ = reported = [replica.facts for replica in self if replica.facts]
        return replace(
            first,
            devices=list(dict.fromkeys(name for each in reported for name in each.devices)),
            ctx_size=min(each.ctx_size for each in reported),
            kv_size=sum(each.kv_size for each in reported),
            parallel=sum(each.parallel for each in reported),
            memory=Memory(*map(sum, zip(*(astuple(e.memory) for e in reported), strict=True))),
            batch_invariant=all(each.batch_invariant for each in reported),
        )

    def title_of(self, replica: Replica) -> str:
        """How the log names it."""
        place = f" (replica {self._replicas.index(replica) + 1} of {len(self)})"
        return self._instance.name + (place if len(self) > 1 else "")

    async def advance(self) -> CorralError | None:
        """Wait for the next state on the way to a first worker. Returns why a start has failed."""
        replica = min(self, key=lambda each: (not each.transition, each.backoff.failures))
        error = await replica.advance()
        return None if self.serving else error

    def start_missing(self) -> Transition | None:
        """Begin to start the stopped replicas beside those that run. Returns the task for that."""
        if not self._starting or self._starting.done():
            is_needed = any(map(self._may_join, self))
            self._starting = asyncio.create_task(self._start_each()) if is_needed else None
        return self._starting

    async def wait_for_missing(self) -> CorralError | None:
        """Returns the reason if a replica that the settings ask for could not be started."""
        task = self.start_missing()
        error = await asyncio.shield(task) if task else None
        return error if self._instance.settings.replicas else None

    def _may_join(self, replica: Replica) -> bool:
        if not replica.may_start or replica in self._leaving:
            return False
        # All workers must have the same files open, and a new one would open those on the disk.
        return any(each.version == self._instance.disk_version for each in self.serving.values())

    async def _start_each(self) -> CorralError | None:
        errors = [await each.advance(has_place=True) for each in list(self) if self._may_join(each)]
        return next(filter(None, errors), None)

    def lay_out(self, first: Replica, shares: list[Share]) -> None:
        """Give each replica its share of the machine, while none has a worker."""
        if len(shares) != len(self):
            self._replicas = [first, *(Replica(self._instance) for _ in shares[1:])]
        for replica, share in zip(self, shares, strict=True):
            replica.share, replica.facts = share, None

    @property
    def has_spare(self) -> bool:
        return not self._instance.settings.replicas and len(self.serving) > 1

    async def give_up_one(self, gpus: set[str]) -> bool:
        """Stop a replica on one of these GPUs, unless its requests take too long to finish."""
        held = {w: each for w, each in self.serving.items() if gpus & set(each.share.devices)}
        if not (held and self.has_spare):
            return False
        instance, context = self._instance, self._instance.context
        self._leaving.add(replica := held[min(held, key=lambda worker: worker.open_sequences)])
        try:
            await context.notifier.wait_until(
                lambda: replica.is_idle, context.settings.drain_timeout
            )
            if not replica.is_idle or replica in self.serving.values() or not self.serving:
                return False
            replica.stop(Unavailable("The model's worker has stopped.", code="worker_stopped"))
            if replica.transition:
                await asyncio.wait([replica.transition])
            if replica in self._replicas and self.serving:
                self._replicas.remove(replica)
                instance.last_facts = self.facts
                _log.info("%s: gave up %s for another model", instance.name, *replica.share.devices)
            return True
        finally:
            self._leaving.discard(replica)

    def submit(self, job: AnyJob) -> Replies:
        """There must be a worker."""
        serving = self.serving
        if len(self) == 1:
            return next(iter(serving)).submit(job)
        if isinstance(job, ManageState):
            return self.labels.worker_for(job).submit(job)
        if not isinstance(job, EngineJob):  # A query has no prefix to be routed by.
            return min(serving, key=lambda worker: worker.open_sequences).submit(job)
        worker, replies = self._router.submit(job, list(serving))
        self.labels.follow(replies, serving[worker])
        return replies
