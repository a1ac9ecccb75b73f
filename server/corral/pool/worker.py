"""The front's end of one worker process."""

import asyncio
import logging
import socket
from collections import deque
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from corral.errors import CorralError, ModelError, Unavailable
from corral.pool.children import describe_exit, spawn
from corral.protocol import (
    AnyJob,
    Cancel,
    Command,
    Event,
    Facts,
    Failed,
    Load,
    LoadFailed,
    Ready,
    Report,
    Unframer,
    frame,
)

MOST_UNREAD = 100_000
"""Events kept for a client that has stopped reading, before its job is cancelled."""

_EXIT_SECONDS = 10

E = TypeVar("E", bound=Event)

_log = logging.getLogger(__name__)


class Replies:
    """The events of one job. The job lives no longer than the task that submitted it."""

    def __init__(self, worker: "Worker", job: int) -> None:
        self.job = job
        self._worker = worker
        self._events: deque[Event] = deque()
        self._error: CorralError | None = None
        self._arrived = asyncio.Event()
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        task.add_done_callback(self._abandon)

    @property
    def ready(self) -> bool:
        """Whether `next` would return at once."""
        return bool(self._events)

    async def next(self, kind: type[E]) -> E:
        while not self._events:
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        event = self._events.popleft()
        assert isinstance(event, kind)
        return event

    async def last(self, kind: type[E]) -> E:
        event = await self.next(kind)
        self.close()
        return event

    def close(self) -> None:
        """Note that the job is over."""
        self._task.remove_done_callback(self._abandon)
        self._worker.jobs.pop(self.job, None)

    def put(self, event: Event) -> None:
        if isinstance(event, Failed):
            self.fail(event.error())
        elif len(self._events) >= MOST_UNREAD:
            self._abandon()
            self.fail(CorralError("The reply was cancelled because the client stopped reading it."))
        else:
            self._events.append(event)
            self._arrived.set()

    def fail(self, error: CorralError) -> None:
        self.close()
        self._error = error
        self._arrived.set()

    def _abandon(self, _: object = None) -> None:
        self.close()
        self._worker.send(Cancel(self.job))


class Worker(asyncio.Protocol):
    _transport: asyncio.Transport
    _process: asyncio.subprocess.Process
    facts: Facts

    def __init__(self, name: str) -> None:
        self.name = name
        self.jobs: dict[int, Replies] = {}
        self._job_ids = count(1)
        self._unframer: Unframer[Report] = Unframer(msgspec.msgpack.Decoder(list[Report]))
        self._greeting: asyncio.Future[Ready | LoadFailed | None] = asyncio.Future()

    @classmethod
    async def start(cls, name: str, spec: Load) -> "Worker":
        """Returns once the model is loaded."""
        if spec.lib_variant and not any(Path(spec.lib_variant).glob("libllama.*")):  # noqa: ASYNC240
            raise ModelError(f"lib_variant: {spec.lib_variant} holds no libllama.")
        worker = cls(name)
        ours, theirs = socket.socketpair()
        with theirs:
            level = logging.getLevelName(_log.getEffectiveLevel())
            descriptor = theirs.fileno()
            worker._process = await spawn(
                "corral.worker",
                descriptor,
                level,
                libraries=spec.lib_variant,
                pass_fds=[descriptor],
            )
        loop = asyncio.get_running_loop()
        worker._transport, _ = await loop.create_unix_connection(lambda: worker, sock=ours)
        try:
            worker.facts = await worker._load(spec)
        except BaseException:
            await worker.stop()
            raise
        return worker

    @property
    def alive(self) -> bool:
        return not self._transport.is_closing()

    def submit(self, job: AnyJob) -> Replies:
        job.id = next(self._job_ids)
        self.send(job)
        replies = self.jobs[job.id] = Replies(self, job.id)
        if not self.alive:
            self._fail_jobs()
        return replies

    def send(self, command: Command) -> None:
        if self.alive:
            self._transport.write(frame([command]))

    async def stop(self) -> None:
        self._transport.abort()
        try:  # It sees the socket close, completes its writes to disk, and exits.
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        except TimeoutError:
            self._process.kill()
            await self._process.wait()

    def data_received(self, data: bytes) -> None:
        for report in self._unframer.feed(data):
            if not isinstance(report, Event):
                self._greeting.set_result(report)
            elif replies := self.jobs.get(report.job):
                replies.put(report)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._greeting.done():
            self._greeting.set_result(None)
        self._fail_jobs()

    async def _load(self, spec: Load) -> Facts:
        self.send(spec)
        match await self._greeting:
            case Ready(facts):
                return facts
            case LoadFailed(message):
                raise ModelError(message)
        raise ModelError(f"Its worker {describe_exit(await self._process.wait())} while loading.")

    def _fail_jobs(self) -> None:
        message = f"The worker of model '{self.name}' has stopped. The next request restarts it."
        for replies in list(self.jobs.values()):
            replies.fail(Unavailable(message, code="worker_stopped"))
