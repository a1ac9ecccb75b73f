"""One model in service: it loads when a request needs it, and stays while any has a lease."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.errors import CorralError, ModelError, Unavailable
from corral.modelinfo.header import Header, read_header
from corral.pool.feed import LoadStatus, StatusFeed
from corral.pool.files import ModelFiles, Version, files_changed
from corral.pool.headers import HeaderCache
from corral.pool.leases import Leases, Notifier
from corral.pool.load_queue import LoadQueue
from corral.pool.replica_set import ReplicaSet
from corral.pool.replies import Replies, this_task
from corral.pool.worker import LoadCheck, WorkerProcess
from corral.protocol import AnyJob, Facts, ManageState, Summary

T = TypeVar("T")

_log = logging.getLogger(__name__)


class PoolContext(NamedTuple):
    """What the models of a pool share."""

    settings: Settings
    loads: LoadQueue
    notifier: Notifier
    feed: StatusFeed
    cpu_lock_folder: str
    check_loaded: LoadCheck | None
    residents: Callable[[], list["Instance"]]


@dataclass(eq=False, repr=False)
class Instance:
    name: str
    settings: ModelSettings
    context: PoolContext
    files: ModelFiles | None = None
    """The model's files, or None until they have been fetched."""

    def __post_init__(self) -> None:
        settings, context = self.settings, self.context
        self.status = LoadStatus("unloaded" if self.files else "downloading")
        self.replicas = ReplicaSet(self)
        own = settings.keep_alive
        keep_alive = context.settings.keep_alive if own is None else own
        self.leases = Leases(keep_alive, self._expire, context.notifier, pinned=settings.is_pinned)
        self.last_facts: Facts | None = None
        """What its workers reported, taken together. It is kept after they have gone."""
        self.closed_with: CorralError | None = None
        self.waiting_tasks: dict[asyncio.Task[object], None] = {}
        """The tasks that wait for a worker of this model, in the order of their arrival."""
        self._unloads = 0
        self._facts_version: Version = ()
        self.summaries = HeaderCache(lambda: self.fetched_files().summary(settings))
        self._headers = HeaderCache(lambda: read_header(self.fetched_files().path))
        self._retiring: asyncio.Task[None] | None = None
        """The task that drains and stops the workers whose files have changed."""

    @property
    def workers(self) -> list[WorkerProcess]:
        return [worker for replica in self.replicas if (worker := replica.worker)]

    @property
    def loaded(self) -> bool:
        return bool(self.workers)

    @property
    def resident(self) -> bool:
        return any(replica.resident for replica in self.replicas)

    @property
    def is_unloading(self) -> bool:
        """Whether it has been told to unload, and is letting its requests finish first."""
        return bool(self._unloads) and self.loaded

    @property
    def in_crash_loop(self) -> bool:
        return all(replica.backoff.looping for replica in self.replicas)

    @property
    def disk_version(self) -> Version:
        return self.fetched_files().version()

    @property
    def current_facts(self) -> Facts | None:
        """The last facts, unless the files have changed since a worker reported them."""
        is_current = self.files and self.disk_version == self._facts_version
        return self.last_facts if is_current else None

    @property
    def on_gpu(self) -> bool:
        return bool(self.last_facts and self.last_facts.gpu_layers)

    def fetched_files(self) -> ModelFiles:
        if not self.files:
            raise Unavailable(f"Model '{self.name}' is still loading.", code="model_loading")
        return self.files

    def without_folders(self, text: str) -> str:
        """Word `text` for clients. Only the operator, who has the log, may see where files are."""
        paths = filter(None, (*self.fetched_files().paths, self.settings.lib_variant))
        folders = {str(Path(path).parent) for path in paths} | {str(self.context.settings.home)}
        for folder in sorted(folders, key=len, reverse=True):
            text = text.replace(f"{folder}/", "")
        return text

    async def summary(self) -> Summary:
        return await self._read_for_client(self.summaries)

    async def header(self) -> Header:
        return await self._read_for_client(self._headers)

    async def _read_for_client(self, cache: HeaderCache[T]) -> T:
        try:
            return await cache.get(self.disk_version)
        except ModelError as error:
            raise ModelError(self.without_folders(error.message)) from error

    async def lease_worker(self, caller: str = "") -> WorkerProcess:
        """Load the model if need be, and lease it until this task submits a job or ends."""
        self.fetched_files()
        self.waiting_tasks[task := this_task()] = None
        try:
            return await self._wait_for_worker(task, caller)
        finally:
            del self.waiting_tasks[task]

    async def _wait_for_worker(self, task: asyncio.Task[object], caller: str) -> WorkerProcess:
        if task not in self.leases:
            await self.leases.wait_for_drains(caller)
            await self._wait_for_stale_workers()
            self.leases.acquire_for_task(task, caller)
        error = self.closed_with
        while not (error := self.leases.revocation_of(task) or error):
            if workers := self.workers:
                self.replicas.start_missing()
                return workers[0]
            error = await self.replicas.advance()
        raise error

    async def submit(self, job: AnyJob) -> Replies:
        """The lease passes from this task to the job, which may be over long before the task."""
        await self.lease_worker(job.caller)
        if isinstance(job, ManageState):
            await self.replicas.labels.prepare(job)
            await self.lease_worker(job.caller)
        replies = self.replicas.submit(job)
        self.leases.acquire(replies, job.caller)
        replies.when_over.append(self.leases.release)
        self.leases.release_task(this_task())
        return replies

    @asynccontextmanager
    async def without_lease(self) -> AsyncIterator[None]:
        """Give up this task's lease during the block, and take one again after it."""
        version, caller = self._facts_version, self.leases.caller_of(this_task())
        self.leases.release_task(this_task())
        yield
        await self.lease_worker(caller)
        if self._facts_version != version:  # The request has been prepared for the old files.
            raise files_changed(self.name)

    async def load(self, caller: str = "") -> None:
        """Load because the operator asks, so without backing off for earlier failures."""
        for replica in self.replicas:
            replica.backoff.reset()
        try:
            await self.lease_worker(caller)
            if error := await self.replicas.wait_for_missing():
                raise error
        finally:
            self.leases.release_task(this_task())

    async def unload(self) -> None:
        """Unload when its requests are done, or end them once the drain timeout has passed."""
        self.fetched_files()
        self._unloads += 1
        try:
            with self.leases.draining():
                await self._wait_for_drain(lambda: not self.leases.busy)
                self._begin_unload()
                await self._wait_until_stopped()
        finally:
            self._unloads -= 1

    async def unload_if_idle(self) -> None:
        if not self.leases.busy:
            self._begin_unload()
            await self._wait_until_stopped()

    async def close(self, error: CorralError) -> None:
        """Stop for good. Every request, present or future, ends with `error`."""
        self.closed_with = error
        self._begin_stop(error)
        await self._wait_until_stopped()

    def record_load(self, facts: Facts, version: Version) -> None:
        self.last_facts, self._facts_version = facts, version

    def publish_status(self) -> None:
        """The model's status is that of the replica that is nearest to serving."""
        statuses = (replica.status for replica in self.replicas)
        status = max(statuses, key=lambda each: (each.phase == "loaded", each.phase == "loading"))
        if status != self.status:
            self.status = status
            self.context.feed.publish(self.name, status)

    def _open_versions(self) -> set[Version]:
        return {version for replica in self.replicas if (version := replica.version)}

    async def _wait_for_stale_workers(self) -> None:
        """Return once no worker has other files open than those that are on the disk now."""
        while (versions := self._open_versions()) and versions != {self.disk_version}:
            # The drain has its own task, so its timeout does not restart if a request leaves.
            if not self._retiring or self._retiring.done():
                self._retiring = asyncio.create_task(self._retire(versions))
            await asyncio.wait([self._retiring])

    async def _retire(self, stale: set[Version]) -> None:
        with self.leases.draining():  # This has batches make way, as they do for an unload.
            await self._wait_for_drain(
                lambda: self._open_versions() != stale or not self.leases.busy
            )
        if self._open_versions() == stale:
            _log.info("%s: its files have changed", self.name)
            self._begin_stop(files_changed(self.name))
            await self._wait_until_stopped()

    async def _wait_for_drain(self, is_over: Callable[[], bool]) -> None:
        await self.context.notifier.wait_until(is_over, self.context.settings.drain_timeout)

    def _expire(self) -> None:
        if self.loaded:
            self._begin_unload()

    def _begin_unload(self) -> None:
        self.leases.restore_defaults()
        message = f"Model '{self.name}' was unloaded before the request was done."
        self._begin_stop(self.closed_with or Unavailable(message, code="model_unloaded"))

    def _begin_stop(self, error: CorralError) -> None:
        self.leases.revoke_all(error)
        for replica in self.replicas:
            replica.stop(error)

    async def _wait_until_stopped(self) -> None:
        if tasks := [task for replica in self.replicas if (task := replica.transition)]:
            await asyncio.wait(tasks)
