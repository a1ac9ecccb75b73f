"""A worker's threads.

One reads commands, and intake does their slow preparation, tokenizing above all. The main thread
steps the engine, and is the only one that touches it.
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

import msgspec

from corral.errors import CorralError, ModelError
from corral.protocol import (
    AnyJob,
    Cancel,
    Command,
    Detokenize,
    Detokenized,
    Devices,
    Failed,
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
from corral.worker.generation import ServedGenerator
from corral.worker.host import devices
from corral.worker.intake import Intake
from corral.worker.loading import load

_log = logging.getLogger(__name__)


class Channel:
    """The socket to the front."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()

    def receive(self) -> Iterator[Command]:
        unframer = Unframer(msgspec.msgpack.Decoder(list[Command]))
        try:
            while data := self._socket.recv(1 << 18):
                yield from unframer.feed(data)
        except ConnectionError:
            pass

    def send(self, reports: Sequence[Report]) -> None:
        with suppress(ConnectionError), self._sending:
            self._socket.sendall(frame(reports))


class Worker:
    def __init__(self, channel: Channel, spec: Load) -> None:
        self._channel = channel
        self._progress = 0.0
        self._served = load(spec, self._tell_progress)
        self._engine_tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._intake = Intake()

    def run(self) -> NoReturn:
        engine, tasks = self._served.engine, self._engine_tasks
        self._channel.send([Ready(self._served.facts)])
        while True:
            while not (engine.busy and tasks.empty()):
                tasks.get()()
            if events := engine.step():
                self._channel.send(events)

    def finish(self) -> None:
        self._served.engine.finish()

    def take(self, command: Cancel | Ping | AnyJob) -> None:
        if isinstance(command, Ping):
            self._engine_tasks.put(lambda: self._channel.send([Pong()]))
            return
        if isinstance(command, Cancel):
            cancel = partial(self._served.engine.cancel, command.job)
            self._intake.cancel(command.job, partial(self._engine_tasks.put, cancel))
        elif isinstance(command, ReportStatus):
            self._prepare(command)
        else:
            self._intake.prepare(command.id, partial(self._prepare, command))

    def _prepare(self, command: AnyJob) -> None:
        try:
            self._start(command)
        except CorralError as error:
            self._channel.send([Failed.of(command.id, error)])
        except BaseException:  # A panic in a Rust library is no Exception, and needs an answer too.
            _log.exception("A job could not be prepared")
            message = "The request could not be prepared. The server's log says why."
            self._channel.send([Failed(command.id, message, clients_fault=False)])

    def _start(self, job: AnyJob) -> None:
        send = self._channel.send
        match job:
            case Tokenize():
                tokenizer = self._served.tokenizer
                if isinstance(job.text, Rendered):
                    tokens = self._generator().prompts.rendered(job.text).tokens
                else:
                    tokens = tokenizer.encode(job.text, parse_special=job.parse_special)
                    tokens = tokenizer.frame(tokens) if job.add_special else tokens
                pieces = tokenizer.pieces(tokens) if job.with_pieces else []
                send([Tokenized(job.id, tokens, pieces)])
            case Detokenize():
                tokenizer = self._served.tokenizer
                text = tokenizer.vocab.detokenize(tokenizer.checked(job.tokens, "tokens"))
                send([Detokenized(job.id, text)])
            case ManageState():
                manage = partial(self._generator().engine.states.manage, job, lambda e: send([e]))
                self._engine_tasks.put(manage)
            case ListDevices():
                send([Devices(job.id, devices())])
            case ReportStatus():
                self._engine_tasks.put(lambda: send([self._served.engine.status(job.id)]))
            case _:
                accepted, enqueue = self._served.prepare(job)
                send([accepted])
                self._engine_tasks.put(enqueue)

    def _tell_progress(self, share: float) -> None:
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

    def listen() -> None:
        try:
            for command in commands:
                assert worker
                assert not isinstance(command, Load)
                worker.take(command)
            if worker:
                worker.finish()
        except Exception:
            _log.exception("The worker can no longer read its commands")
        # The front has gone. The other thread may be inside llama.cpp, so nothing can be freed.
        os._exit(0)

    # Listening starts first, so that the front's exit is noticed during a long load too.
    threading.Thread(target=listen, name="commands", daemon=True).start()
    try:
        worker = Worker(channel, spec)
    except ModelError as error:
        channel.send([LoadFailed(error.message)])
        return
    worker.run()
