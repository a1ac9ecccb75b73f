"""One model in service: loading it when it is asked for, replacing its worker, and unloading it."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from corral.config.model import ModelSettings
from corral.config.settings import Settings
from corral.errors import CorralError, ModelError, Unavailable
from corral.modelinfo.header import Header, read_header
from corral.modelinfo.summary import Summary
from corral.pool.backoff import Backoff
from corral.pool.feed import Phase, State, StatusFeed
from corral.pool.files import ModelFiles, Version, is_intact
from corral.pool.headers import HeaderCache
from corral.pool.leases import Leases
from corral.pool.load_queue import Abandoned, Newcomer, Room
from corral.pool.replies import Replies
from corral.pool.worker import LoadCheck, WorkerProcess, describe
from corral.protocol import AnyJob, Facts

_Start: TypeAlias = asyncio.Task[CorralError | None]

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Commons(NamedTuple):
    """What the instances of a pool share."""

    settings: Settings
    room: Room
    feed: StatusFeed
    turns_folder: str
    check_loaded: LoadCheck
    caller: Callable[[], str]


class Instance:
    def __init__(
        self, name: str, settings: ModelSettings, commons: Commons, files: ModelFiles | None = None
    ) -> None:
        self.name = name
        self.settings = settings
        self.files = files
        """None until they have been fetched."""
        self.state = State("unloaded" if files else "downloading")
        self.running: WorkerProcess | None = None
        self.last_facts: Facts | None = None
        """They outlive the worker that gave them."""
        self._commons = commons
        own = settings.keep_alive
        self._keep_alive = commons.settings.keep_alive if own is None else own
        self.usage = Leases(
            self._keep_alive, self._expire, commons.room.changes, pinned=settings.is_pinned
        )
        self._backoff = Backoff()
        self._summaries = HeaderCache(lambda: self.here().summary(settings))
        self._headers = HeaderCache(lambda: read_header(self.here().path))
        self._last_loaded: Version = ()
        """The version of the files that `last_facts` came from."""
        self._last_tried: Version = ()
        self._open: Version = ()
        """The version that a worker is loading or has loaded, if one is."""
        self._starting: _Start | None = None
        self._exiting: asyncio.Task[None] | None = None
        self._retiring: asyncio.Task[None] | None = None
        self._replacing = False
        self._closed: CorralError | None = None
        self._chores: set[asyncio.Task[Any]] = set()

    @property
    def loaded(self) -> bool:
        return self.running is not None

    @property
    def resident(self) -> bool:
        return self.loaded or self._replacing or self._exiting is not None

    @property
    def in_use(self) -> bool:
        return self.resident or self.usage.busy

    @property
    def in_crash_loop(self) -> bool:
        return self._backoff.looping

    @property
    def current_facts(self) -> Facts | None:
        """None if the files have changed since the model was last loaded."""
        return self.last_facts if self.files and self.files.version() == self._last_loaded else None

    @property
    def on_gpu(self) -> bool:
        return bool(self.last_facts and self.last_facts.gpu_layers)

    @property
    def memory(self) -> int:
        private = self.running.private_memory if self.running else 0
        return private + self._weights if self.on_gpu else private + self.unseen_memory

    @property
    def unseen_memory(self) -> int:
        # With use_mmap set, they are either copied or meant to be paged.
        return 0 if self.on_gpu or self.settings.use_mmap is not None else self._weights

    @property
    def _weights(self) -> int:
        return self.last_facts.size if self.last_facts else 0

    def here(self) -> ModelFiles:
        if not self.files:
            raise Unavailable(f"Model '{self.name}' is still loading.", code="model_loading")
        return self.files

    def fetched(self, files: ModelFiles) -> None:
        self.files = files
        self._enter("unloaded")

    async def summary(self) -> Summary:
        return await self._read(self._summaries)

    async def header(self) -> Header:
        return await self._read(self._headers)

    async def _read(self, cache: HeaderCache[T]) -> T:
        try:
            return await cache.get(self.here().version())
        except ModelError as error:
            raise ModelError(self._without_folders(error.message)) from error

    async def worker(self) -> WorkerProcess:
        """Loads the model if need be. It then stays until this task submits a job, or ends."""
        self.here()
        if (task := _this_task()) not in self.usage:
            await self.usage.wait_for_drains(caller := self._commons.caller())
            while self._is_stale():
                if not self._retiring or self._retiring.done():
                    self._retiring = self._begin(self._retire(self._open))
                await asyncio.wait([self._retiring])
            self.usage.hold(task, caller)
            task.add_done_callback(self.usage.release)
        if dismissal := self.usage.dismissal_of(task):
            raise dismissal
        while not self.running:
            if not self._starting or self._starting.done():
                self._starting = self._begin(self._start())
            await asyncio.wait([starting := self._starting])  # It goes on if this client leaves.
            if error := self.usage.dismissal_of(task) or _failure_of(starting):
                raise error
        return self.running

    async def load(self) -> None:
        """At the operator's word, so at once whatever went wrong before."""
        self._backoff.reset()
        try:
            await self.worker()
        finally:
            self._let_go()

    async def submit(self, job: AnyJob) -> Replies:
        replies = (await self.worker()).submit(job)
        self.usage.hold(replies, self._commons.caller())
        replies.when_over.append(self.usage.release)
        self._let_go()
        return replies

    @asynccontextmanager
    async def letting_go(self) -> AsyncIterator[None]:
        """For a task that keeps the model loaded, and should not during the block."""
        version = self._last_loaded
        self._let_go()
        yield
        await self.worker()
        if self._last_loaded != version:  # The request has been prepared for the old files.
            raise self._changed()

    async def leave_if_idle(self) -> None:
        if not self.usage.busy:
            await self._unload()

    async def make_way(self, patience: float) -> None:
        """Leave if the requests that it has are done within `patience` seconds."""
        with self.usage.draining():
            await self.usage.wait_idle(patience)
            await self.leave_if_idle()

    async def unload(self) -> None:
        """Its requests have the drain timeout to finish."""
        self.here()
        with self.usage.draining():
            await self.usage.wait_idle(self._commons.settings.drain_timeout)
            await self._unload()

    async def close(self, error: CorralError) -> None:
        """For good. Every request for it ends with `error`."""
        self._closed = error
        await self._stop(error)

    def _let_go(self) -> None:
        (task := _this_task()).remove_done_callback(self.usage.release)
        self.usage.release(task)

    def _begin(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
        return task

    def _expire(self) -> None:
        if self.running:
            self._begin(self.leave_if_idle())

    def _is_stale(self) -> bool:
        return bool(self._open) and self._open != self.here().version()

    async def _retire(self, stale: Version) -> None:
        """Stop the worker that has this version of the files, after the drain timeout at most."""
        await self._commons.room.changes.until(
            lambda: self._open != stale or not self.usage.busy, self._commons.settings.drain_timeout
        )
        if self._open == stale:
            _log.info("%s: its files have changed", self.name)
            await self._stop(self._changed())

    async def _start(self) -> CorralError | None:
        """The failure is returned, since all who waited for it may have left."""
        if (version := self.here().version()) != self._last_tried:
            self._last_tried = version
            self._backoff.reset()
        if refusal := self._closed or self._backing_off():
            return refusal
        self.usage.hold(task := _this_task(), None)
        self._enter("loading")
        try:
            await self._start_worker(await self._summaries.get(version))
        except Abandoned:
            pass
        except (ModelError, OSError) as error:
            self._backoff.failed()
            message = f"Model '{self.name}' could not be loaded. {error}"
            return self._failed(Unavailable(message, code="model_load_failed"))
        except Unavailable as error:
            if self.in_crash_loop:
                self._backoff.failed()  # The pool's retries then stay far apart.
            return self._failed(error)
        finally:
            if not self.running:
                self._open = ()
            if self.state.phase == "loading":
                self._enter("unloaded")
            self.usage.release(task)
        return None

    async def _start_worker(self, summary: Summary) -> None:
        commons, libraries = self._commons, self.settings.lib_variant
        await self._exited()
        generates = "complete" in summary.abilities
        newcomer = Newcomer(self.name, self.usage, summary.least_memory, libraries, generates)
        # A replacement has its place already.
        async with nullcontext() if self._replacing else commons.room.for_model(newcomer):
            began, self._open = time.monotonic(), self.here().version()
            spec = self.here().spec(self.settings, commons.settings, commons.turns_folder)
            worker = WorkerProcess(self._progressed, self._died, partial(is_intact, self._open))
            await worker.start(spec, commons.settings.hang_timeout, commons.check_loaded)
            self.running, self.last_facts, self._last_loaded = worker, worker.facts, self._open
        self._backoff.loaded()
        self._enter("loaded")
        _log.info("%s: %s (%.1f s)", self.name, describe(worker.facts), time.monotonic() - began)

    def _progressed(self, progress: float) -> None:
        self._enter("loading", progress=progress)

    def _died(self, unfinished: list[Replies]) -> None:
        if self._is_stale():
            # Its jobs were prepared for the old files, so a new worker cannot take them over.
            self._begin_exit(error := self._failed(self._changed()))
            self.usage.dismiss(error)
            return
        dead, self.running, self._open = self.running, None, ()
        assert dead
        self._backoff.crashed()
        self._replacing = True
        self._starting = self._begin(self._replace(dead, unfinished))
        self._starting.add_done_callback(partial(self._hand_over, unfinished))

    async def _replace(self, dead: WorkerProcess, unfinished: list[Replies]) -> CorralError | None:
        """For the jobs that have given no output. With none, it is left to the next request."""
        message = f"The worker of model '{self.name}' {await dead.ending()}."
        death = self._failed(Unavailable(message, code="worker_stopped"))
        for replies in unfinished:
            if not (replies.over or replies.start_over()):
                replies.fail(death)
        return await self._start() if any(not each.over for each in unfinished) else None

    def _hand_over(self, unfinished: list[Replies], start: _Start) -> None:
        self._replacing = False
        self._commons.room.changes.notify()
        for replies in (each for each in unfinished if not each.over):
            if self.running:
                self.running.adopt(replies)
            else:
                replies.fail(_failure_of(start) or self._unloaded())

    async def _unload(self) -> None:
        self.usage.pin(self.settings.is_pinned)
        self.usage.keep_for(self._keep_alive)
        await self._stop(self._unloaded())

    async def _stop(self, error: CorralError) -> None:
        self.usage.dismiss(error)
        if self.state.phase == "loaded":
            self._enter("unloaded")
        self._begin_exit(error)
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        await self._exited()

    def _begin_exit(self, error: CorralError) -> None:
        worker, self.running, self._open, self._replacing = self.running, None, (), False
        if worker:
            self._exiting = self._begin(self._see_out(worker.stop(error)))

    async def _see_out(self, exiting: Awaitable[None]) -> None:
        try:
            await exiting
        finally:
            self._exiting = None
            self._commons.room.changes.notify()
        _log.log(logging.DEBUG if self._closed else logging.INFO, "%s: unloaded", self.name)

    async def _exited(self) -> None:
        if self._exiting:
            await asyncio.wait([self._exiting])

    def _backing_off(self) -> CorralError | None:
        if not (seconds := math.ceil(self._backoff.seconds_left)):
            return None
        return Unavailable(
            f"Model '{self.name}' has failed {self._backoff.failures} times in a row, and is not "
            f"started again for {seconds} s. {self.state.error}",
            code="model_backing_off",
        )

    def _unloaded(self) -> CorralError:
        message = f"Model '{self.name}' was unloaded before the request was done."
        return self._closed or Unavailable(message, code="model_unloaded")

    def _changed(self) -> CorralError:
        message = f"The files of model '{self.name}' changed before the request was done."
        return Unavailable(message, code="model_changed")

    def _failed(self, error: CorralError) -> CorralError:
        for_clients = self._without_folders(error.message)
        self._enter("unloaded", error=for_clients)
        if self.settings.load_on_startup and not self.last_facts:
            return error  # It ends the server, and is the command's last line.
        _log.warning("%s", error.message)
        return Unavailable(for_clients, code=error.code)

    def _without_folders(self, text: str) -> str:
        return self.here().without_folders(text, self.settings, self._commons.settings)

    def _enter(self, phase: Phase, *, progress: float = 0, error: str | None = None) -> None:
        self.state = State(phase, progress, error)
        self._commons.feed.tell(self.name, self.state)


def _failure_of(start: _Start) -> CorralError | None:
    return None if start.cancelled() else start.result()


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
