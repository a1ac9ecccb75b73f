"""A worker's loop and its threads.

One thread reads commands, and the intake's threads prepare them, which is mostly tokenizing. The
main thread steps the engine, and is the only one that changes it.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from corral.backends.llama.devices import list_in_worker
from corral.errors import CorralError, ModelError
from corral.protocol import (
    Cancel,
    Command,
    Delta,
    Detokenize,
    Detokenized,
    Devices,
    Failed,
    Job,
    ListDevices,
    Load,
    LoadFailed,
    Loading,
    ManageState,
    Ping,
    Pong,
    Ready,
    Rendered,
    Report,
    ReportStatus,
    Tokenize,
    Tokenized,
    Unframer,
    frame,
)
from corral.protocol.background import is_background
from corral.worker.compute_lock import cpu_lock
from corral.worker.intake import Intake
from corral.worker.load.loader import load
from corral.worker.prepare.generation import ServedGenerator
from corral.worker.prepare.job_size import job_size
from corral.worker.prepare.saved_states import SavedStates

_FRAME_CHARACTERS = 2**20
_REST_CHECK_SECONDS = 0.1

_log = logging.getLogger(__name__)


class Channel:
    """The socket to the front."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()

    def receive(self) -> Iterator[Command]:
        unframer = Unframer(list[Command])
        with suppress(ConnectionError):
            while data := self._socket.recv(1 << 18):
                yield from unframer.feed(data)

    def send(self, reports: Sequence[Report]) -> None:
        for batch in _batches(reports):
            data = frame(batch)
            with suppress(ConnectionError), self._sending:
                self._socket.sendall(data)


def _batches(reports: Sequence[Report]) -> Iterator[Sequence[Report]]:
    """Split large reports up, since one frame would hold a copy of an echo for every choice."""
    start = size = 0
    for end, report in enumerate(reports, 1):
        size += len(report.text) if isinstance(report, Delta) else 0
        if size > _FRAME_CHARACTERS or end == len(reports):
            yield reports[start:end]
            start, size = end, 0


class Worker:
    def __init__(self, channel: Channel, spec: Load) -> None:
        self._channel = channel
        self._progress = 0.0
        self._served = load(spec, self._report_progress)
        self._cpu_lock = cpu_lock(spec)
        self._engine_tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._intake = Intake(lambda: self._served.engine.busy)

    def run(self) -> NoReturn:
        engine, tasks = self._served.engine, self._engine_tasks
        self._channel.send([Ready(self._served.facts)])
        while True:
            if not engine.busy:
                self._cpu_lock.note_idle()
                tasks.get()()
            # Tasks that arrive meanwhile wait for the next round, so a flood cannot stop the steps.
            for _ in range(tasks.qsize()):
                tasks.get()()
            if engine.busy:
                with self._cpu_lock.step(in_background=self._is_in_background()):
                    events = engine.step()
                self._channel.send(events)
                self._rest()

    def _is_in_background(self) -> bool:
        return all(map(is_background, self._served.engine.callers()))

    def _rest(self) -> None:
        """Tasks are still done, and one that brings an interactive job ends the rest."""
        while (seconds := self._cpu_lock.rest_seconds()) and self._is_in_background():
            with suppress(Empty):
                self._engine_tasks.get(timeout=min(seconds, _REST_CHECK_SECONDS))()

    def finish(self) -> None:
        self._served.engine.finish()

    def take(self, command: Cancel | Ping | Job) -> None:
        engine = self._served.engine
        if isinstance(command, Ping):
            self._engine_tasks.put(lambda: self._channel.send([Pong()]))
        elif isinstance(command, Cancel):
            cancel = partial(engine.cancel, command.job)
            self._intake.cancel(command.job, partial(self._engine_tasks.put, cancel))
        elif isinstance(command, ReportStatus):
            self._engine_tasks.put(lambda: self._channel.send([engine.status(command.id)]))
        else:
            work = partial(self._prepare, command)
            self._intake.prepare(command.id, command.caller, job_size(command), work)

    def _prepare(self, command: Job) -> None:
        try:
            self._start(command)
        except CorralError as error:
            self._channel.send([Failed.of(command.id, error)])
        except BaseException:  # A panic in a Rust library is no Exception, and needs an answer too.
            _log.exception("A job could not be prepared")
            message = "The request could not be prepared. The server's log says why."
            self._channel.send([Failed(command.id, message, clients_fault=False)])

    def _start(self, job: Job) -> None:
        send = self._channel.send
        match job:
            case Tokenize():
                tokenizer = self._served.tokenizer
                if isinstance(job.text, Rendered):
                    tokens = self._generator().prompts.tokens(job.text, job.caller)
                else:
                    tokens = tokenizer.encode(job.text, parse_special=job.parse_special)
                    tokens = tokenizer.frame(tokens) if job.add_special else tokens
                pieces = tokenizer.pieces(tokens) if job.with_pieces else []
                send([Tokenized(job.id, tokens, pieces)])
            case Detokenize():
                send([Detokenized(job.id, self._served.tokenizer.decode(job.tokens))])
            case ManageState():
                if done := SavedStates(self._generator(), self._engine_tasks.put).manage(job):
                    send([done])
            case ListDevices():
                send([Devices(job.id, list_in_worker())])
            case _:
                accepted, enqueue = self._served.prepare(job)
                send([accepted])
                self._engine_tasks.put(enqueue)

    def _report_progress(self, share: float) -> None:
        if (rounded := round(share, 2)) > self._progress:  # llama.cpp calls for every tensor.
            self._progress = rounded
            self._channel.send([Loading(rounded)])

    def _generator(self) -> ServedGenerator:
        assert isinstance(self._served, ServedGenerator)
        return self._served


def serve(channel: Channel) -> None:
    commands = channel.receive()
    spec, worker = next(commands, None), None
    if not isinstance(spec, Load):
        return

    def listen() -> int:
        for command in commands:
            assert worker
            assert not isinstance(command, Load)
            worker.take(command)
            del command  # A large job would otherwise stay in memory until the next one came.
        if worker:
            worker.finish()
        return 0  # The front has gone.

    def work() -> int:
        nonlocal worker
        try:
            worker = Worker(channel, spec)
        except ModelError as error:
            channel.send([LoadFailed(error.message)])
            return 1
        return worker.run()

    # Listening starts first, so that the front's exit is noticed during a long load too.
    threading.Thread(target=_exit_after, args=[listen], name="commands", daemon=True).start()
    _exit_after(work)


def _exit_after(task: Callable[[], int]) -> NoReturn:
    """Another thread may be inside llama.cpp, so the process ends without freeing anything."""
    status = 1
    try:
        status = task()
    except BaseException:
        _log.exception("The worker has failed")
    finally:
        os._exit(status)
