"""What a worker says about one job, kept until its client reads it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from corral.errors import CorralError
from corral.protocol import Accepted, AnyJob, Audio, Delta, Event, Failed, Generate

MOST_UNREAD = 100_000
"""Events kept for a client that has stopped reading, before its job is cancelled."""

E = TypeVar("E", bound=Event)


class Replies:
    """The events of one job. The job lives no longer than the task that submitted it."""

    def __init__(self, job: AnyJob) -> None:
        self.job = job
        self.over = False
        self.abandoned = False
        """Whether it is over though its worker does not know."""
        self.when_over: list[Callable[[Replies], None]] = []
        self.when_choice_ends: Callable[[], None] = lambda: None
        self._events: deque[Event] = deque()
        self._error: CorralError | None = None
        self._arrived = asyncio.Event()
        self._accepted = False
        self._may_start_over = True
        self._open_choices = len(job.prompts) * job.n if isinstance(job, Generate) else 0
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
        self.over = True
        self._task.remove_done_callback(self._abandon)
        while self.when_over:
            self.when_over.pop()(self)

    def put(self, event: Event) -> None:
        if isinstance(event, Failed):
            self.fail(event.error())
        elif len(self._events) >= MOST_UNREAD:
            self.abandoned = True
            self.fail(CorralError("The reply was cancelled because the client stopped reading it."))
        elif not isinstance(event, Accepted):
            self._may_start_over = False
            self._keep(event)
        elif not self._accepted:  # A job that starts over is accepted again.
            self._accepted = True
            self._keep(event)

    def fail(self, error: CorralError) -> None:
        self.close()
        self._error = error
        self._arrived.set()

    def start_over(self) -> bool:
        """Whether another worker may have the job: once, since it may be what kills them."""
        allowed, self._may_start_over = self._may_start_over, False
        return allowed

    def _keep(self, event: Event) -> None:
        self._events.append(event)
        self._arrived.set()
        if isinstance(event, Delta) and event.ending:
            self._open_choices -= 1
            self.when_choice_ends()
            if not self._open_choices:  # Now, so that a slow reader does not keep its model busy.
                self.close()
        elif isinstance(event, Audio) and event.last:
            self.close()

    def _abandon(self, _: object) -> None:
        self.abandoned = True
        self.close()
