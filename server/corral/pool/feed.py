"""A model's status as clients see it, and the feed that publishes every change to it."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Literal, NamedTuple, TypeAlias

Phase: TypeAlias = Literal["downloading", "loading", "loaded", "unloaded"]

_MOST_UNREAD_CHANGES = 1024
"""A subscriber that falls further behind loses the oldest changes."""


class LoadStatus(NamedTuple):
    phase: Phase
    progress: float = 0.0
    """How much of the model has loaded, from 0 to 1."""
    error: str | None = None
    """Why it is unloaded, if nobody asked for that."""


Change: TypeAlias = tuple[str, LoadStatus]


class StatusFeed:
    def __init__(self) -> None:
        self._subscribers: dict[asyncio.Event, deque[Change]] = {}
        self._closed = False

    def publish(self, name: str, status: LoadStatus) -> None:
        for arrived, unread in self._subscribers.items():
            unread.append((name, status))
            arrived.set()

    def close(self) -> None:
        self._closed = True
        for arrived in self._subscribers:
            arrived.set()

    async def subscribe(self, present: Callable[[], Iterable[Change]]) -> AsyncGenerator[Change]:
        """The present statuses, then each change until the server stops."""
        arrived, unread = asyncio.Event(), deque(present(), _MOST_UNREAD_CHANGES)
        self._subscribers[arrived] = unread
        try:
            while not self._closed:
                arrived.clear()
                while unread:
                    yield unread.popleft()
                await arrived.wait()
        finally:
            del self._subscribers[arrived]
