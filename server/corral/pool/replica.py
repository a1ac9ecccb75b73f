"""One place for a worker of a model, as a state machine.

From      To        When
Stopped   Starting  The model is needed, and the replica is not backing off after failures.
Starting  Running   The load queue has admitted the model, and the new worker has loaded it.
Starting  Stopped   The load failed, was refused, was abandoned in the queue, or `stop` was called.
Running   Stopping  `stop` was called, or the worker died after the model's files had changed.
Running   Crashed   The worker died, or was killed because it hung.
Crashed   Stopped   The cause of death is known. If any job can be retried, Starting follows.
Stopping  Stopped   The worker has exited.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from corral.errors import CorralError, ModelError, Unavailable
from corral.pool.backoff import Backoff
from corral.pool.drafters import add_drafter
from corral.pool.feed import LoadStatus
from corral.pool.files import Version, files_changed, is_intact
from corral.pool.layout import Share
from corral.pool.load_queue import Abandoned
from corral.pool.replication import choose_shares, claim_gpus
from corral.pool.replies import Replies
from corral.pool.worker import WorkerProcess, describe
from corral.protocol import Facts

if TYPE_CHECKING:
    from corral.pool.instance import Instance

Transition: TypeAlias = asyncio.Task[CorralError | None]
"""The task that ends a passing state. It returns its failure, as nobody may be left to catch it."""

_log = logging.getLogger(__name__)


class Stopped(NamedTuple):
    error: str | None = None
    """The failure that led here, worded for clients."""


class Starting(NamedTuple):
    task: Transition
    retries: list[Replies]
    """The jobs that the new worker takes over from one that crashed."""
    has_place: bool
    """Whether room was made for it before: for the worker that crashed, or for all replicas."""
    version: Version = ()
    """The files that the worker is reading. It is empty until the load has been admitted."""
    progress: float = 0


class Running(NamedTuple):
    worker: WorkerProcess
    version: Version


class Crashed(NamedTuple):
    task: Transition
    unfinished: list[Replies]


class Stopping(NamedTuple):
    task: Transition
    error: str | None = None


_ReplicaState: TypeAlias = Stopped | Starting | Running | Crashed | Stopping


class Replica:
    def __init__(self, instance: "Instance") -> None:
        self.backoff = Backoff(instance.name)
        self.share = Share()
        self.facts: Facts | None = None
        """What its last worker reported, since the machine was last divided."""
        self._instance = instance
        self._state: _ReplicaState = Stopped()

    @property
    def worker(self) -> WorkerProcess | None:
        return self._state.worker if isinstance(self._state, Running) else None

    @property
    def version(self) -> Version:
        """The version of the files that its worker has open, or an empty one."""
        return self._state.version if isinstance(self._state, Starting | Running) else ()

    @property
    def transition(self) -> Transition | None:
        return None if isinstance(self._state, Stopped | Running) else self._state.task

    @property
    def resident(self) -> bool:
        """Whether it counts against memory and `max_loaded`.

        A first load counts only once it is Running, since it holds the load queue until then.
        """
        if isinstance(self._state, Starting):
            return self._state.has_place
        return not isinstance(self._state, Stopped)

    @property
    def may_start(self) -> bool:
        return isinstance(self._state, Stopped) and not self._refusal()

    @property
    def is_idle(self) -> bool:
        return not (self.worker.open_sequences if self.worker else self.transition)

    @property
    def status(self) -> LoadStatus:
        match self._state:
            case Starting(progress=progress):
                return LoadStatus("loading", progress)
            case Running() | Crashed():  # Clients are told of a crash together with its cause.
                return LoadStatus("loaded")
            case Stopped(error=error) | Stopping(error=error):
                return LoadStatus("unloaded", error=error)

    async def advance(self, *, has_place: bool = False) -> CorralError | None:
        """Wait for the next state on the way to Running. Returns the reason if a start fails."""
        if isinstance(self._state, Stopped) and (refusal := self._start([], has_place=has_place)):
            return refusal
        task = self.transition
        assert task
        await asyncio.wait([task])  # Unlike `await task`, this lets it go on if the client leaves.
        return None if task.cancelled() else task.result()

    def stop(self, error: CorralError, *, report: bool = False) -> None:
        """End its jobs with `error` and begin to stop. `report` puts the error in its status."""
        match self._state:
            case Running(worker):
                self.backoff.record_exit()
                worker.stop(error)
                task = self._begin(self._await_exit(worker))
                self._enter(Stopping(task, error.message if report else None))
            case Starting(task, jobs) | Crashed(task, jobs):
                task.cancel()
                _fail_all(jobs, error)

    def _refusal(self) -> CorralError | None:
        return self.backoff.refusal(self._instance.disk_version, self.status.error)

    def _start(self, retries: list[Replies], *, has_place: bool) -> CorralError | None:
        if refusal := self._refusal():
            _fail_all(retries, refusal)
            return refusal
        task = self._begin(self._load(retries, has_place))
        # The load has a lease of its own, so that the keep-alive time counts from its end.
        self._instance.leases.acquire_for_task(task, caller=None)
        self._enter(Starting(task, retries, has_place))
        return None

    async def _load(self, retries: list[Replies], has_place: bool) -> CorralError | None:
        try:
            await (self._run_worker(retries) if has_place else self._run_first_worker())
        except Abandoned:
            return None
        except (ModelError, OSError) as error:
            self.backoff.record_failure()
            message = f"Model '{self._instance.name}' could not be loaded. {error}"
            failure = self._fail(Unavailable(message, code="model_load_failed"))
        except Unavailable as error:
            # A lack of room is not the model's fault. It counts only in a crash loop, where the
            # pool would otherwise retry every second.
            if self.backoff.looping:
                self.backoff.record_failure()
            failure = self._fail(error)
        else:
            return None
        _fail_all(retries, failure)
        return failure

    async def _run_first_worker(self) -> None:
        """Make room for all of the model's replicas, and keep other loads out until they run."""
        instance, replicas = self._instance, self._instance.replicas
        summary = await instance.summaries.get(instance.disk_version)
        await claim_gpus(instance, summary)
        async with instance.context.loads.admit(instance, summary):
            # A model that was ahead in the queue may have filled the GPUs with replicas since.
            await claim_gpus(instance, summary)
            replicas.lay_out(self, await choose_shares(instance, summary))
            await self._run_worker([])
            await replicas.wait_for_missing()

    async def _run_worker(self, retries: list[Replies]) -> None:
        instance, context = self._instance, self._instance.context
        began, files, version = time.monotonic(), instance.fetched_files(), instance.disk_version
        self._update_start(version=version)
        spec = files.spec(instance.settings)
        spec.name = instance.name
        self.share.apply_to(spec)
        spec.cache_disk = int(context.settings.cache_disk)
        spec.state_folder = str(context.settings.home / "state")
        spec.kernel_folder = str(context.settings.home / "kernels")
        spec.lock_folder = context.cpu_lock_folder
        if instance.settings.model_draft is None and spec.speculative is not False:
            await asyncio.to_thread(add_drafter, spec, instance.settings.source, context.settings)
        worker = WorkerProcess(
            on_progress=lambda progress: self._update_start(progress=progress),
            on_death=self._on_death,
            files_intact=partial(is_intact, version),
        )
        async with context.loads.starting(instance) as spec.neighbours:
            await worker.start(spec, context.settings.hang_timeout, context.check_loaded)
        self.facts = worker.facts
        instance.record_load(instance.replicas.facts, version)
        self.backoff.record_load()
        self._enter(Running(worker, version))
        seconds = time.monotonic() - began
        _log.info(
            "%s: %s (%.1f s)", instance.replicas.title_of(self), describe(worker.facts), seconds
        )
        for job in retries:
            if not job.over:
                worker.adopt(job)

    def _update_start(self, **fields: Any) -> None:
        if isinstance(self._state, Starting):
            self._enter(self._state._replace(**fields))

    def _on_death(self, worker: WorkerProcess, unfinished: list[Replies]) -> None:
        if self.version == self._instance.disk_version:
            self.backoff.record_exit()
            self.backoff.record_failure()
            self._enter(Crashed(self._begin(self._recover(worker, unfinished)), unfinished))
        else:
            # The requests were prepared for the old files, so a new worker cannot take them over.
            error = files_changed(self._instance.name)
            _log.warning("%s", error.message)
            self.stop(error, report=True)
            self._instance.leases.revoke_all(error)

    async def _recover(self, dead: WorkerProcess, unfinished: list[Replies]) -> None:
        message = f"The worker of model '{self._instance.name}' {await dead.cause_of_death()}."
        error = self._fail(Unavailable(message, code="worker_stopped"))
        _fail_all([job for job in unfinished if not job.claim_retry()], error)
        # If there is no job to retry, the next request to arrive starts the new worker.
        if retries := [job for job in unfinished if not job.over]:
            self._start(retries, has_place=True)

    async def _await_exit(self, worker: WorkerProcess) -> None:
        title = self._instance.replicas.title_of(self)
        await worker.wait_for_exit()
        level = logging.DEBUG if self._instance.closed_with else logging.INFO
        _log.log(level, "%s: unloaded", title)

    def _fail(self, error: CorralError) -> CorralError:
        """Enter Stopped, and return the error that the waiting requests get."""
        for_clients = self._instance.without_folders(error.message)
        self._enter(Stopped(for_clients))
        if self._instance.settings.load_on_startup and not self._instance.last_facts:
            return error  # A failure at startup ends the server, and only the operator reads it.
        _log.warning("%s", error.message)
        return Unavailable(for_clients, code=error.code)

    def _begin(self, work: Coroutine[Any, Any, CorralError | None]) -> Transition:
        """Run a transition. It leads to Stopped unless it enters another state itself."""

        def finish(task: Transition) -> None:
            if self.transition is task:
                self._enter(Stopped(self.status.error))

        task = asyncio.create_task(work)
        task.add_done_callback(finish)
        return task

    def _enter(self, state: _ReplicaState) -> None:
        self._state = state
        self._instance.publish_status()
        self._instance.context.notifier.notify()


def _fail_all(jobs: list[Replies], error: CorralError) -> None:
    for job in jobs:
        if not job.over:
            job.fail(error)
