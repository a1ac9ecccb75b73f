"""Asking workers about themselves, without waiting long for one that has stopped answering."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from corral.errors import CorralError
from corral.pool.worker import WorkerProcess
from corral.protocol import AnyJob, Event

E = TypeVar("E", bound=Event)

_TIMEOUT_SECONDS = 2


class Polled(NamedTuple, Generic[E]):
    answer: E | None
    """It is None if the worker has exited, or is silent and has never answered."""
    silent_seconds: float = 0.0
    """How long the worker has not answered. Above 0, `answer` is to an earlier question."""


class _Question(NamedTuple, Generic[E]):
    task: asyncio.Task[E | None]
    asked_at: float
    earlier_answer: E | None


class Polls(Generic[E]):
    """Callers share a question, because a worker answers each between two of its steps.

    A question takes no lease, so watching a model neither loads it nor keeps it loaded.
    """

    def __init__(self, job: Callable[[], AnyJob], answer_type: type[E]) -> None:
        self._job, self._answer_type = job, answer_type
        self._latest: WeakKeyDictionary[WorkerProcess, _Question[E]] = WeakKeyDictionary()

    async def ask(self, worker: WorkerProcess) -> Polled[E]:
        """The timeout runs from the question, so a silent worker delays only the first callers."""
        question = self._latest.get(worker)
        if not question or question.task.done():
            earlier = question.task.result() if question else None
            task = asyncio.create_task(self._answer_of(worker))
            question = self._latest[worker] = _Question(task, time.monotonic(), earlier)
        seconds_left = question.asked_at + _TIMEOUT_SECONDS - time.monotonic()
        await asyncio.wait([question.task], timeout=seconds_left)
        if question.task.done():
            return Polled(question.task.result())
        return Polled(question.earlier_answer, time.monotonic() - question.asked_at)

    async def _answer_of(self, worker: WorkerProcess) -> E | None:
        with suppress(CorralError):
            replies = worker.submit(self._job())
            replies.claim_retry()  # With its retry used up, it restarts no worker that crashes.
            return await replies.last(self._answer_type)
        return None
