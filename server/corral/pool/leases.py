"""Who is using a model, who must wait to, and how long it stays once nobody is."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from corral.errors import CorralError


class Changes:
    """Lets a task wait for a condition on the models of a pool."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Or until the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()


class _Hold(NamedTuple):
    caller: str | None
    """None for the pool's own work."""
    since: float


class Leases:
    def __init__(
        self, keep_alive: float, expire: Callable[[], None], changes: Changes, *, pinned: bool
    ) -> None:
        self.pinned = pinned
        """A pinned model neither expires nor makes way for another."""
        self.last_used = 0.0
        self.last_caller: str | None = None
        self.expires_at: float | None = None
        """Seconds since the epoch, while it is idle and due to leave."""
        self._keep_alive = keep_alive
        self._expire = expire
        self._changes = changes
        self._holds: dict[Hashable, _Hold] = {}
        self._dismissed: WeakKeyDictionary[Hashable, CorralError] = WeakKeyDictionary()
        self._drains: dict[asyncio.Event, frozenset[str]] = {}
        """For each drain, the event that ends it and the callers that it is for."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._holds)

    @property
    def callers(self) -> frozenset[str]:
        return frozenset(hold.caller for hold in self._holds.values() if hold.caller is not None)

    @property
    def oldest_request_age(self) -> float:
        oldest = next(iter(self._holds.values()), None)
        return time.monotonic() - oldest.since if oldest else 0.0

    @property
    def is_draining(self) -> bool:
        return bool(self._drains)

    @property
    def keep_alive(self) -> float:
        return math.inf if self.pinned else self._keep_alive

    def __contains__(self, user: Hashable) -> bool:
        return user in self._holds

    def keep_for(self, seconds: float) -> None:
        self._keep_alive = seconds
        self._changed()

    def pin(self, pinned: bool) -> None:
        self.pinned = pinned
        self._changed()

    def hold(self, user: Hashable, caller: str | None) -> None:
        self._holds[user] = _Hold(caller, time.monotonic())
        self._changed()

    def release(self, user: Hashable) -> None:
        if hold := self._holds.pop(user, None):
            self.last_used = time.monotonic()
            if hold.caller is not None:
                self.last_caller = hold.caller
            self._changed()

    def dismiss(self, error: CorralError) -> None:
        """The model is leaving under its present users, who must not bring it back."""
        self._dismissed.update(dict.fromkeys(self._holds, error))

    def dismissal_of(self, user: Hashable) -> CorralError | None:
        return self._dismissed.get(user)

    @contextmanager
    def draining(self, on_behalf_of: frozenset[str] = frozenset()) -> Iterator[None]:
        """Make new requests wait, so that the model becomes idle."""
        self._drains[over := asyncio.Event()] = on_behalf_of
        try:
            yield
        finally:
            del self._drains[over]
            over.set()

    async def wait_for_drains(self, caller: str) -> None:
        """Only for those that have begun, so that a series of drains holds nobody for ever."""
        for over, on_behalf_of in list(self._drains.items()):
            # A caller that keeps the model busy itself cannot make other callers wait for it.
            if caller in on_behalf_of or on_behalf_of.isdisjoint(self.callers):
                await over.wait()

    async def wait_idle(self, seconds: float) -> None:
        await self._changes.until(lambda: not self.busy, seconds)

    def _changed(self) -> None:
        self._changes.notify()
        if self._timer:
            self._timer.cancel()
        self._timer = self.expires_at = None
        if not self.busy and self.keep_alive < math.inf:
            self.expires_at = time.time() + self.keep_alive
            self._timer = asyncio.get_running_loop().call_later(self.keep_alive, self._expire)
