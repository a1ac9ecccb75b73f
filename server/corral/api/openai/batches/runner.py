"""Choosing the batches that this server runs.

A server runs a batch only while it holds that batch's lock file, which the system releases when
the process ends. So servers that share a home folder never run the same one, and any of them can
go on where a killed one stopped.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import Depends, FastAPI, Request
from filelock import BaseFileLock, FileLock, Timeout

from corral.api.openai.batches.calls import Calls
from corral.api.openai.batches.catalog import Catalog, Entry
from corral.api.openai.batches.database import storage_errors
from corral.api.openai.batches.job import Job
from corral.api.openai.batches.journal import Journal
from corral.api.openai.batches.shapes import now
from corral.errors import Unavailable
from corral.service.background import Background

MOST_RUNNING = 4
"""How many of one key's batches run at once. The others wait, oldest first."""

_MOST_UPLOADS = 8
_BUSY_SECONDS, _IDLE_SECONDS = 1, 60
"""How often the catalog is looked at, while any batch is unfinished and while none is."""

_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, app: FastAPI) -> None:
        self.background = Background(runtime := app.state.runtime)
        self.catalog = Catalog(runtime.settings.home / "batches")
        self.uploads = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_MOST_UPLOADS))
        """Each key's uploads in progress, which its limit on storage does not count yet."""
        self._calls = Calls(app, self.background)
        self._jobs = self.catalog.folder / "jobs"
        self._running: dict[str, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._seconds = _IDLE_SECONDS
        self._swept_at = 0

    @staticmethod
    def of(app: FastAPI) -> "Runner":
        if not hasattr(app.state, "batches"):
            app.state.batches = Runner(app)
        runner: Runner = app.state.batches
        return runner

    def wake(self) -> None:
        """Look at the catalog now."""
        self._changed.set()

    def wake_if_idle(self) -> None:
        if self._seconds == _IDLE_SECONDS:
            self.wake()

    async def serve(self) -> None:
        """Run batches until this is cancelled."""
        try:
            while True:
                self._changed.clear()
                with suppress(Unavailable), storage_errors():
                    is_busy = self.catalog.database.path.exists() and await self._look()
                    self._seconds = _BUSY_SECONDS if is_busy else _IDLE_SECONDS
                with suppress(TimeoutError):
                    # Unlike this, Python 3.11's wait_for loses a cancellation that meets a wake.
                    async with asyncio.timeout(self._seconds):
                        await self._changed.wait()
        finally:
            for task in (tasks := list(self._running.values())):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _look(self) -> bool:
        """Start and stop jobs. Returns whether any batch is unfinished."""
        # A job's files are made after its batch, so these are listed before the catalog is read.
        leftovers = list(self._jobs.glob("*"))
        entries = {entry.batch.id: entry for entry in await self.catalog.unfinished()}
        running = Counter(entries[id_].caller for id_ in self._running if id_ in entries)
        for id_, entry in entries.items():
            only_ends = entry.batch.status == "cancelling" or now() >= entry.batch.expires_at
            if task := self._running.get(id_):
                if not (only_ends or self.background.has_key(entry.caller) or task.cancelling()):
                    task.cancel()
            elif only_ends or self._may_run(entry):
                # One more place is kept for ending batches, which must not wait for running ones.
                has_place = running[entry.caller] < MOST_RUNNING + only_ends
                running[entry.caller] += has_place and self._start(entry)
        for path in leftovers:
            if path.stem not in entries and path.stem not in self._running:
                path.unlink(missing_ok=True)
        if now() >= self._swept_at + _IDLE_SECONDS:
            self._swept_at = now()
            await self.catalog.sweep()
        return bool(entries)

    def _may_run(self, entry: Entry) -> bool:
        """Another server that shares the home folder may mean other models by the same names."""
        background = self.background
        is_alike = entry.address == background.address or entry.models == background.models
        return is_alike and background.has_key(entry.caller)

    def _start(self, entry: Entry) -> bool:
        """Returns whether it did, which it does not if another server is running the batch."""
        self._jobs.mkdir(0o700, exist_ok=True)
        lock = FileLock(self._jobs / f"{entry.batch.id}.lock", mode=0o600)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._running[entry.batch.id] = asyncio.create_task(self._run(entry, lock))
        return True

    async def _run(self, entry: Entry, lock: BaseFileLock) -> None:
        batch, caller = entry.batch, entry.caller
        journal = Journal(self._jobs / f"{batch.id}.sqlite3")
        call = partial(self._calls.post, caller, batch.endpoint)
        is_in_the_way = partial(self.background.is_in_the_way, caller)
        try:
            await Job(entry, self.catalog, journal, call, is_in_the_way).run()
            self._swept_at = 0  # Its input may have been deleted meanwhile.
        except Exception:
            _log.exception("%s stopped, and will be tried again", batch.id)
            await asyncio.sleep(_IDLE_SECONDS)
        finally:
            try:
                await journal.close()
            finally:  # The task may be cancelled while it waits there.
                lock.release()
                del self._running[batch.id]
                self.wake()


async def _runner(request: Request) -> Runner:
    return Runner.of(request.app)


TheRunner = Annotated[Runner, Depends(_runner)]
