"""What a worker says about one job, kept until its client reads it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from corral.errors import CorralError
from corral.protocol import (
    Accepted,
    AnyJob,
    Audio,
    Delta,
    Event,
    Failed,
    Generate,
    ScoredToken,
    Transcript,
)

SCORE_BYTES = 320
"""The memory that one log probability takes while it is decoded, formatted and sent."""

_EVENT_BYTES = 320

E = TypeVar("E", bound=Event)


class Replies:
    """The events of one job. The job lives no longer than the task that submitted it."""

    def __init__(self, job: AnyJob) -> None:
        self.job = job
        self.over = False
        self.abandoned = False
        """Whether the front ended the job, so that its worker must be told to cancel it."""
        self.when_over: list[Callable[[Replies], None]] = []
        self.when_event: Callable[[Event], None] = lambda _: None
        self.when_choice_ends: Callable[[], None] = lambda: None
        self.count_unread: Callable[[int], None] = lambda _: None
        """A callback for each change in the number of bytes that wait to be read."""
        self._events: deque[tuple[Event, int]] = deque()
        self._error: CorralError | None = None
        self._arrived = asyncio.Event()
        self._accepted = False
        self._may_retry = True
        self.open_choices = len(job.prompts) * job.n if isinstance(job, Generate) else 0
        self._task = this_task()
        self._task.add_done_callback(self._abandon)

    @property
    def ready(self) -> bool:
        """Whether an event is waiting to be read. A failure is not an event."""
        return bool(self._events)

    async def next(self, kind: type[E]) -> E:
        while not self._events:
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        event, size = self._events.popleft()
        self.count_unread(-size)
        assert isinstance(event, kind)
        return event

    async def last(self, kind: type[E]) -> E:
        event = await self.next(kind)
        self.close()
        return event

    def close(self) -> None:
        """Note that the job is over."""
        self.over = True
        self._task.remove_done_callback(self._abandon)
        while self.when_over:
            self.when_over.pop()(self)

    def put(self, event: Event) -> None:
        if isinstance(event, Failed):
            self.fail(event.error())
        elif not isinstance(event, Accepted):
            self._may_retry = False
            self._enqueue(event)
        elif not self._accepted:  # A job that is retried is accepted again.
            self._accepted = True
            self._enqueue(event)

    def fail(self, error: CorralError) -> None:
        self.close()
        self._error = error
        self._arrived.set()

    def cancel(self, error: CorralError) -> None:
        """End the job, and drop what is unread. `count_unread` is not told of those bytes."""
        self.abandoned = not self.over
        self._events.clear()
        self.fail(error)

    def claim_retry(self) -> bool:
        """A job with no output yet is retried only once, since it may be what kills workers."""
        allowed, self._may_retry = self._may_retry, False
        return allowed

    def _enqueue(self, event: Event) -> None:
        self._events.append((event, size := _size_of(event)))
        self._arrived.set()
        self.when_event(event)
        if isinstance(event, Delta) and event.finish:
            self.open_choices -= 1
            self.when_choice_ends()
            # The job closes before its events are read, so a slow reader holds no lease.
            if not self.open_choices:
                self.close()
        elif isinstance(event, Transcript) or (isinstance(event, Audio) and event.last):
            self.close()
        self.count_unread(size)

    def _abandon(self, _: object) -> None:
        self.abandoned = True
        self.close()


def this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task


def scores_in(scored: list[ScoredToken]) -> int:
    return sum([1 + len(token.alternatives) for token in scored]) if scored else 0


def _size_of(event: Event) -> int:
    """Only streamed events count. A request reserves memory for any other result beforehand."""
    if isinstance(event, Delta):
        return _EVENT_BYTES + 4 * len(event.text) + SCORE_BYTES * scores_in(event.scored)
    return len(event.data) if isinstance(event, Audio) else 0
