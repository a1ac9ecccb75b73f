"""Asking workers about themselves, without waiting long for one that has stopped answering."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from corral.errors import Unavailable
from corral.pool.worker import WorkerProcess
from corral.protocol import AnyJob, Event

E = TypeVar("E", bound=Event)

_TIMEOUT_SECONDS = 2


@dataclass
class Poll(Generic[E]):
    """One question to one worker."""

    answer: E | None = None
    """The latest answer, which is an earlier question's for as long as this one is open."""
    asked_at: float = 0.0
    task: asyncio.Task[None] | None = None

    @property
    def silent_seconds(self) -> float:
        """How long the question has been open, or 0 if that is no longer than usual."""
        seconds = time.monotonic() - self.asked_at
        return seconds if self.task and seconds >= _TIMEOUT_SECONDS else 0.0


class Polls(Generic[E]):
    """Callers share a question, because a worker answers each between two of its steps.

    A question takes no lease, so watching a model neither loads it nor keeps it loaded.
    """

    def __init__(self, question: Callable[[], AnyJob], answer_type: type[E]) -> None:
        self._question, self._answer_type = question, answer_type
        self._polls: WeakKeyDictionary[WorkerProcess, Poll[E]] = WeakKeyDictionary()

    async def ask(self, worker: WorkerProcess) -> Poll[E]:
        """The timeout runs from the question, so a silent worker delays only the first callers."""
        poll = self._polls.setdefault(worker, Poll())
        if not poll.task:
            poll.asked_at = time.monotonic()
            poll.task = asyncio.create_task(self._await_answer(worker, poll))
        await asyncio.wait([poll.task], timeout=poll.asked_at + _TIMEOUT_SECONDS - time.monotonic())
        return poll

    async def _await_answer(self, worker: WorkerProcess, poll: Poll[E]) -> None:
        answer = None
        try:
            with suppress(Unavailable):
                replies = worker.submit(self._question())
                replies.claim_retry()  # With its retry used up, it restarts no worker that crashes.
                answer = await replies.last(self._answer_type)
        finally:
            poll.answer, poll.task = answer, None
