"""Keeping a model supplied with a batch's lines, and trying again those that it could not take."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import msgspec

from corral.api.openai.batches.journal import Journal
from corral.api.openai.batches.lines import Line
from corral.api.openai.batches.results import Answer, Progress
from corral.api.openai.batches.shapes import BatchError

Call: TypeAlias = Callable[[bytes, Callable[[], None]], Awaitable[Answer]]
"""It answers a request's body, and calls back once the request has been admitted to a model."""

PATIENCE_SECONDS = 300
"""The lines of a model that has been unavailable for this long fail, as its requests do."""
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30

_MOST_UNADMITTED = 16
"""Only this many lines wait for a model's permits, which therefore set how many lines are open."""
MOST_HELD_BYTES = 2**25
"""No line begins while those that wait for a permit or for the disk take this much memory."""
_CRASHES_IN_COMPANY = 2
"""A line that was in this many crashes then runs alone. If that crashes too, the line fails."""
_CRASH_CODES = {"worker_stopped", "model_backing_off"}
_WAITING_CODES = {"model_in_use", "invalid_api_key"}
"""These are no fault of the line or its model, so it waits for as long as they last."""


class Feeder:
    """It makes passes over the unanswered lines. A setback ends a pass, and a pause follows."""

    def __init__(self, journal: Journal, call: Call) -> None:
        self.waiting_for: BatchError | None = None
        """The latest setback, until a line has been answered again."""
        self._journal, self._call = journal, call
        self._open: set[asyncio.Task[None]] = set()
        self._unadmitted: dict[int, int] = {}
        """The size of each open line that has no permit yet, by its number."""
        self._unsaved: list[tuple[Line, Answer]] = []
        self._unsaved_bytes = 0
        self._saving = asyncio.Lock()
        self._changed = asyncio.Event()
        self._set_back = False
        self._pause = FIRST_PAUSE_SECONDS
        self._crashes = Counter[int]()
        self._unavailable_since: dict[str, float] = {}

    async def run(self) -> None:
        """Returns once every line has a result in the journal."""
        while True:
            await self._pass()
            if not (await self.save()).unanswered:
                return
            await asyncio.sleep(self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    async def save(self) -> Progress:
        """If this fails, as on a full disk, the answers are kept for the next attempt."""
        async with self._saving:
            saved, size = self._unsaved[:], self._unsaved_bytes
            progress = await self._journal.record(saved)
            del self._unsaved[: len(saved)]
            self._unsaved_bytes -= size
        self._changed.set()
        return progress

    def make_way(self) -> None:
        """Abandon the open lines, for a later pass to run again."""
        self._set_back = True
        for task in self._open:
            task.cancel()

    async def _pass(self) -> None:
        self._set_back = False
        try:
            async for line in self._journal.unanswered():
                alone = self._crashes[line.number] >= _CRASHES_IN_COMPANY
                await self._until(self._is_idle if alone else self._has_room)
                if self._set_back:
                    break
                self._begin(line)
                if alone:
                    await self._until(self._is_idle)
            await self._until(self._is_idle)
        finally:
            for task in self._open:
                task.cancel()
            await self._until(self._is_idle)

    def _is_idle(self) -> bool:
        return not self._open

    def _has_room(self) -> bool:
        fits = self._unsaved_bytes + sum(self._unadmitted.values()) < MOST_HELD_BYTES
        return fits and len(self._unadmitted) < _MOST_UNADMITTED

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _begin(self, line: Line) -> None:
        # Each line has its own task, because a job and a lease last as long as their task.
        task = asyncio.create_task(self._answer(line))
        self._open.add(task)
        self._unadmitted[line.number] = len(line.body)
        task.add_done_callback(self._open.discard)
        task.add_done_callback(lambda _: self._end_wait(line))

    def _end_wait(self, line: Line) -> None:
        self._unadmitted.pop(line.number, None)
        self._changed.set()

    async def _answer(self, line: Line) -> None:
        def admitted() -> None:
            self._unavailable_since.pop(line.model, None)
            self._end_wait(line)

        answer = await self._call(line.body, admitted)
        if answer.status_code == 200:
            self.waiting_for, self._pause = None, FIRST_PAUSE_SECONDS
        elif answer.status_code in (401, 429, 503):
            error = BatchError(**msgspec.json.decode(answer.body)["error"])
            if self._deserves_retry(line, error.code):
                self.waiting_for, self._set_back = error, True
                return
        self._unsaved.append((line, answer))
        self._unsaved_bytes += len(line.body) + len(answer.body)

    def _deserves_retry(self, line: Line, code: str | None) -> bool:
        if code in _CRASH_CODES and line.number not in self._unadmitted:
            self._crashes[line.number] += 1
            return self._crashes[line.number] <= _CRASHES_IN_COMPANY
        if code in _WAITING_CODES:
            self._unavailable_since.pop(line.model, None)
            return True
        since = self._unavailable_since.setdefault(line.model, time.monotonic())
        return time.monotonic() - since < PATIENCE_SECONDS
