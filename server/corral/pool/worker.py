"""The front's end of one worker process."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeAlias

from corral import system
from corral.errors import CorralError, ModelError, Unavailable
from corral.pool.children import describe_exit, spawn
from corral.pool.replies import Replies
from corral.pool.watchdog import Watchdog
from corral.protocol import (
    AnyJob,
    Cancel,
    Command,
    Event,
    Facts,
    ListDevices,
    Load,
    LoadFailed,
    Loading,
    Ping,
    Pong,
    Ready,
    Report,
    ReportStatus,
    Unframer,
    frame,
)
from corral.protocol.background import is_background

LoadCheck: TypeAlias = Callable[[Facts], Awaitable[None]]
"""Raises `ModelError` if a model that its worker has loaded must not be served."""

_EXIT_TIMEOUT_SECONDS = 10
_REPORTS = (ReportStatus, ListDevices)

_log = logging.getLogger(__name__)
_job_ids = count(1)


@dataclass(eq=False)
class WorkerProcess(asyncio.Protocol):
    on_progress: Callable[[float], None]
    on_death: Callable[["WorkerProcess", list[Replies]], None]
    """It gets the unfinished jobs if the worker dies after it has loaded."""
    files_intact: Callable[[], bool]

    def __post_init__(self) -> None:
        self._jobs: dict[int, Replies] = {}
        self._unframer = Unframer(list[Report])
        self._load_result: asyncio.Future[Ready | LoadFailed | None] = asyncio.Future()
        self._serving = False
        self._hang: str | None = None

    async def start(self, spec: Load, hang_timeout: float, check: LoadCheck | None) -> None:
        """Returns once the model is loaded and has passed the check."""
        if spec.lib_variant and not any(Path(spec.lib_variant).glob("libllama.*")):  # noqa: ASYNC240
            raise ModelError(f"lib_variant: {spec.lib_variant} holds no libllama.")
        ours, theirs = socket.socketpair()
        with ours, theirs:  # Both are closed even if the load is cancelled here.
            level, fd = logging.getLevelName(_log.getEffectiveLevel()), theirs.fileno()
            self._process = await spawn(
                "corral.worker", fd, level, libraries=spec.lib_variant, pass_fds=[fd]
            )
            pid, loop = self._process.pid, asyncio.get_running_loop()
            self._watchdog = Watchdog(pid, hang_timeout, ping=self._ping, kill=self._hung)
            self._transport, _ = await loop.create_unix_connection(lambda: self, sock=ours.dup())
        try:
            self.facts = await self._load(spec, check)
        except BaseException:
            self._kill()
            await self._process.wait()
            raise
        self._serving = True

    @property
    def private_memory(self) -> int:
        return system.private_memory(self._process.pid)

    @property
    def open_sequences(self) -> int:
        return _sequences_of(self._jobs.values())

    @property
    def interactive_sequences(self) -> int:
        jobs = self._jobs.values()
        return _sequences_of(each for each in jobs if not is_background(each.job.caller))

    def has_job(self, job: int) -> bool:
        return job in self._jobs

    def submit(self, job: AnyJob) -> Replies:
        job.id = next(_job_ids)
        replies = Replies(job)
        self.adopt(replies)
        return replies

    def adopt(self, replies: Replies) -> None:
        self._send(replies.job)
        self._jobs[replies.job.id] = replies
        replies.when_over.append(self._forget)
        if self._serving:
            self._watchdog.watch()
        else:
            replies.fail(Unavailable("The model's worker has stopped.", code="worker_stopped"))

    def stop(self, error: CorralError) -> None:
        """End its jobs with `error`, and close the socket, which tells the worker to exit."""
        self._serving = False
        self._transport.abort()
        for replies in list(self._jobs.values()):
            replies.fail(error)

    async def wait_for_exit(self) -> None:
        try:  # The worker gets time to complete its writes to disk.
            await asyncio.wait_for(self._process.wait(), _EXIT_TIMEOUT_SECONDS)
        except TimeoutError:
            self._kill()
            await self._process.wait()

    async def cause_of_death(self) -> str:
        """How it died, as the end of a sentence about it."""
        status = await self._process.wait()
        return f"{self._hang} and was killed" if self._hang else describe_exit(status)

    def data_received(self, data: bytes) -> None:
        # Weights are mapped from their file, so output computed since it was written to is garbage.
        if self._serving and not self.files_intact():
            self._kill()
            return
        for report in self._unframer.feed(data):
            match report:
                case Event():
                    if replies := self._jobs.get(report.job):
                        replies.put(report)
                case Pong():
                    self._watchdog.answered()
                case Loading(progress):
                    self._watchdog.progressed()
                    self.on_progress(progress)
                case _ if not self._load_result.done():
                    self._watchdog.answered()
                    self._load_result.set_result(report)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.stop()
        if not self._load_result.done():
            self._load_result.set_result(None)
        if self._serving:
            self._serving = False
            self.on_death(self, list(self._jobs.values()))

    async def _load(self, spec: Load, check: LoadCheck | None) -> Facts:
        self._send(spec)
        self._watchdog.watch()
        match await self._load_result:
            case Ready(facts):
                if check:
                    await check(facts)
                if not self._transport.is_closing():
                    return facts
            case LoadFailed(message):
                raise ModelError(message)
        raise ModelError(f"Its worker {await self.cause_of_death()} while loading.")

    def _send(self, command: Command) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame([command]))

    def _forget(self, replies: Replies) -> None:
        del self._jobs[replies.job.id]
        if replies.abandoned:
            self._send(Cancel(replies.job.id))

    def _ping(self) -> bool:
        if self._jobs:
            self._send(Ping())
        return bool(self._jobs)

    def _hung(self, symptom: str) -> None:
        self._hang = symptom
        self._kill()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        self._transport.abort()


def _sequences_of(jobs: Iterable[Replies]) -> int:
    """A job that generates no text counts as one, and a report as none."""
    return sum(each.open_choices or 1 for each in jobs if not isinstance(each.job, _REPORTS))


def describe(facts: Facts) -> str:
    """What a worker has loaded, for the log."""
    span = f"voices: {len(facts.voices)}" if facts.voices else f"{facts.ctx_size} tokens of context"
    sizes = f"{facts.size / 2**20:,.0f} MiB of {facts.weight_type}, {span}"
    if facts.kv_size:
        sizes += f", {facts.kv_size} of KV memory, {facts.parallel} slots"
    experts = f", with the experts of {facts.host_experts} on the CPU" if facts.host_experts else ""
    layers = f" ({facts.gpu_layers} layers offloaded{experts})" if facts.gpu_layers else ""
    if kernels := facts.kernels:
        sizes += f"; {kernels.instruction_set} kernels for {', '.join(kernels.names)}"
    return f"{', '.join(facts.abilities)} on {', '.join(facts.devices)}{layers}; {sizes}"
