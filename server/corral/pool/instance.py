"""One model in service: loading it when it is asked for, replacing its worker, and unloading it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from corral.errors import CorralError, ModelError, Unavailable
from corral.gguf_header import Header, read_header
from corral.model_settings import ModelSettings
from corral.pool.backoff import Backoff
from corral.pool.files import ModelFiles
from corral.pool.news import News, Phase, State
from corral.pool.replies import Replies
from corral.pool.room import Room
from corral.pool.usage import Usage
from corral.pool.worker import LoadCheck, Worker
from corral.protocol import AnyJob, Facts
from corral.settings import Settings
from corral.store.summary import Summary

_Start: TypeAlias = asyncio.Task[CorralError | None]

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Commons(NamedTuple):
    """What the instances of a pool share."""

    settings: Settings
    room: Room
    news: News
    turns_folder: str
    check_loaded: LoadCheck


class Instance:
    def __init__(
        self, name: str, settings: ModelSettings, commons: Commons, files: ModelFiles | None = None
    ) -> None:
        self.name = name
        self.settings = settings
        self.files = files
        """None until they have been fetched."""
        self.state = State("unloaded" if files else "downloading")
        self.running: Worker | None = None
        self.last_facts: Facts | None = None
        """They outlive the worker that gave them."""
        self._commons = commons
        own = settings.keep_alive
        self._keep_alive = commons.settings.keep_alive if own is None else own
        self.usage = Usage(self._keep_alive, self._expire, pinned=settings.is_pinned)
        self._backoff = Backoff()
        self._summary: Summary | None = None
        self._starting: _Start | None = None
        self._replacing = self._exiting = False
        self._door = asyncio.Lock()
        """Shut to new requests while it finishes those that it has and leaves."""
        self._closed: CorralError | None = None
        self._chores: set[asyncio.Task[Any]] = set()

    @property
    def loaded(self) -> bool:
        return self.running is not None

    @property
    def resident(self) -> bool:
        return self.loaded or self._replacing or self._exiting

    @property
    def in_use(self) -> bool:
        return self.loaded or self.usage.busy or self._door.locked()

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
        if not self._summary:
            self._summary = await self._read(partial(self.here().summary, self.settings))
        return self._summary

    async def header(self) -> Header:
        return await self._read(partial(read_header, self.here().path))

    async def _read(self, read: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(read)
        except ModelError as error:
            raise ModelError(self._without_folders(error.message)) from error

    async def worker(self) -> Worker:
        """Loads the model if need be. It then stays until this task submits a job, or ends."""
        self.here()
        if (task := _this_task()) not in self.usage:
            async with self._door:
                self.usage.hold(task)
            task.add_done_callback(self.usage.release)
        if self.usage.was_dismissed(task):
            raise self._unloaded()
        while not self.running:
            if not self._starting or self._starting.done():
                self._starting = self._begin(self._start())
            await asyncio.wait([starting := self._starting])  # It goes on if this client leaves.
            if error := self._failure_of(starting):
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
        self.usage.hold(replies)
        replies.when_over.append(self.usage.release)
        self._let_go()
        return replies

    async def make_way(self, patience: float) -> bool:
        """Leave once the requests that it has are done. False if they were not in time."""
        async with self._door:
            # If its worker dies meanwhile, its requests need the room that the caller holds.
            await self.usage.wait_idle(patience, or_until=lambda: not self.resident)
            if not self.usage.busy:
                await self._stop(self._unloaded())
            return not self.resident

    async def unload(self) -> None:
        """Its requests have the drain timeout to finish."""
        self.here()
        async with self._door:
            await self.usage.wait_idle(self._commons.settings.drain_timeout)
            await self._stop(self._unloaded())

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
        if self.running and not self._door.locked():
            self._begin(self.make_way(0))

    async def _start(self) -> CorralError | None:
        """The failure is returned, since all who waited for it may have left."""
        if refusal := self._closed or self._backing_off():
            return refusal
        self.usage.hold(task := _this_task())
        self._enter("loading")
        try:
            await self._start_worker()
        except (ModelError, OSError) as error:
            self._backoff.failed()
            message = f"Model '{self.name}' could not be loaded. {error}"
            return self._failed(Unavailable(message, code="model_load_failed"))
        except Unavailable as error:
            return self._failed(error)
        finally:
            self.usage.release(task)
        return None

    async def _start_worker(self) -> None:
        server, room, _, turns_folder, check_loaded = self._commons
        self._summary = None  # The file may have been replaced since it was last read.
        self._summary = await asyncio.to_thread(self.here().summary, self.settings)
        spec = self.here().spec(self.settings, server, turns_folder)
        worker = Worker(self._progressed, self._died)
        generates = "complete" in self._summary.abilities
        # A replacement has its place already, and whoever holds the room may be waiting for it.
        entry = room.for_model(
            self.name, self._summary.least_memory, spec.lib_variant, sizes_itself=generates
        )
        async with nullcontext() if self._replacing else entry:
            began = time.monotonic()
            await worker.start(spec, server.hang_timeout, check_loaded)
            self.running, self.last_facts = worker, worker.facts
        self._backoff.loaded()
        self._enter("loaded")
        _log.info("%s: %s (%.1f s)", self.name, _sizes(worker.facts), time.monotonic() - began)

    def _progressed(self, progress: float) -> None:
        self._enter("loading", progress=progress)

    def _died(self, unfinished: list[Replies]) -> None:
        dead, self.running = self.running, None
        assert dead
        self._backoff.crashed()
        self._replacing = True
        self._starting = self._begin(self._replace(dead, unfinished))
        self._starting.add_done_callback(partial(self._hand_over, unfinished))

    async def _replace(self, dead: Worker, unfinished: list[Replies]) -> CorralError | None:
        """For the jobs that have given no output. With none, it is left to the next request."""
        message = f"The worker of model '{self.name}' {await dead.ending()}."
        death = self._failed(Unavailable(message, code="worker_stopped"))
        for replies in unfinished:
            if not (replies.over or replies.start_over()):
                replies.fail(death)
        return await self._start() if any(not each.over for each in unfinished) else None

    def _hand_over(self, unfinished: list[Replies], start: _Start) -> None:
        self._replacing = False
        self.usage.wake()
        for replies in (each for each in unfinished if not each.over):
            if self.running:
                self.running.adopt(replies)
            else:
                replies.fail(self._failure_of(start) or self._unloaded())

    def _failure_of(self, start: _Start) -> CorralError | None:
        return self._unloaded() if start.cancelled() else start.result()

    async def _stop(self, error: CorralError) -> None:
        self.usage.dismiss()
        if self._starting and self._starting.cancel():
            await asyncio.wait([self._starting])
        worker, self.running, self._replacing = self.running, None, False
        self.usage.pin(self.settings.is_pinned)
        self.usage.keep_for(self._keep_alive)
        if self.state.phase in ("loading", "loaded"):
            self._enter("unloaded")
        if worker:
            self._exiting = True
            try:
                await worker.stop(error)
            finally:
                self._exiting = False
            _log.log(logging.DEBUG if self._closed else logging.INFO, "%s: unloaded", self.name)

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
        self._commons.news.tell(self.name, self.state)


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task


def _sizes(facts: Facts) -> str:
    room = f"voices: {len(facts.voices)}" if facts.voices else f"{facts.ctx_size} tokens of context"
    sizes = f"{facts.size / 2**20:,.0f} MiB of {facts.weight_type}, {room}"
    if facts.kv_size:
        sizes += f", {facts.kv_size} of KV memory, {facts.parallel} slots"
    layers = f" ({facts.gpu_layers} layers offloaded)" if facts.gpu_layers else ""
    return f"{', '.join(facts.abilities)} on {', '.join(facts.devices)}{layers}; {sizes}"
