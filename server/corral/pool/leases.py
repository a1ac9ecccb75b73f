"""Leases keep a model loaded. Once the last is released, its keep-alive time begins to run."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from corral.errors import CorralError
from corral.protocol.background import is_background


class Notifier:
    """Wakes the tasks that wait for a condition whenever a lease or a replica changes."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> None:
        """Return when the condition holds, or when `seconds` have passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._event.wait()


class _Lease(NamedTuple):
    caller: str | None
    """Who sent the request, or None if the holder is the model's own load."""
    since: float


class Leases:
    """The leases on one model. A holder is a task, or the `Replies` of a job."""

    def __init__(
        self, keep_alive: float, expire: Callable[[], None], notifier: Notifier, *, pinned: bool
    ) -> None:
        self.pinned = pinned
        """A pinned model neither expires nor is evicted."""
        self.last_used = 0.0
        self.last_interactive_use = -math.inf
        self.last_caller: str | None = None
        self.expires_at: float | None = None
        """When the keep-alive time runs out, in seconds since the epoch, if it is running."""
        self._keep_alive = keep_alive
        self._defaults = pinned, keep_alive
        self._expire = expire
        self._notifier = notifier
        self._leases: dict[Hashable, _Lease] = {}
        self._revoked: WeakKeyDictionary[Hashable, CorralError] = WeakKeyDictionary()
        self._drains: dict[asyncio.Event, frozenset[str]] = {}
        """For each drain, the event that ends it and the callers that it is for."""
        self._timer: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._leases)

    @property
    def callers(self) -> frozenset[str]:
        return frozenset(each.caller for each in self._leases.values() if each.caller is not None)

    @property
    def requests(self) -> int:
        return sum(each.caller is not None for each in self._leases.values())

    @property
    def oldest_lease_age(self) -> float:
        oldest = next(iter(self._leases.values()), None)
        return time.monotonic() - oldest.since if oldest else 0.0

    @property
    def is_draining(self) -> bool:
        return bool(self._drains)

    @property
    def keep_alive(self) -> float:
        return math.inf if self.pinned else self._keep_alive

    def __contains__(self, holder: Hashable) -> bool:
        return holder in self._leases

    def caller_of(self, holder: Hashable) -> str:
        return self._leases[holder].caller or ""

    def keep_for(self, seconds: float) -> None:
        self._keep_alive = seconds
        self._on_change()

    def pin(self, pinned: bool) -> None:
        self.pinned = pinned
        self._on_change()

    def set_defaults(self, keep_alive: float, *, pinned: bool) -> None:
        """Follow the settings. While they stay the same, `pin` and `keep_for` hold."""
        if self._defaults != (pinned, keep_alive):
            self._defaults = pinned, keep_alive
            self.restore_defaults()

    def restore_defaults(self) -> None:
        """Undo `pin` and `keep_for`, which last only until the model is unloaded."""
        self.pinned, self._keep_alive = self._defaults
        self._on_change()

    def acquire(self, holder: Hashable, caller: str | None) -> None:
        self._leases[holder] = _Lease(caller, time.monotonic())
        self._on_change()

    def release(self, holder: Hashable) -> None:
        if lease := self._leases.pop(holder, None):
            self.last_used = time.monotonic()
            if lease.caller is not None:
                self.last_caller = lease.caller
                if not is_background(lease.caller):
                    self.last_interactive_use = self.last_used
            self._on_change()

    def acquire_for_task(self, task: asyncio.Task[Any], caller: str | None) -> None:
        self.acquire(task, caller)
        task.add_done_callback(self.release)

    def release_task(self, task: asyncio.Task[Any]) -> None:
        task.remove_done_callback(self.release)
        self.release(task)

    def revoke_all(self, error: CorralError) -> None:
        """Give `error` to the present holders when they next ask for a worker.

        Without this, a request that was waiting when the model was unloaded would load it again.
        """
        self._revoked.update(dict.fromkeys(self._leases, error))

    def revocation_of(self, holder: Hashable) -> CorralError | None:
        return self._revoked.get(holder)

    @contextmanager
    def draining(self, on_behalf_of: frozenset[str] = frozenset()) -> Iterator[None]:
        """Make new requests wait during the block, so that the model becomes idle."""
        self._drains[over := asyncio.Event()] = on_behalf_of
        try:
            yield
        finally:
            del self._drains[over]
            over.set()

    async def wait_for_drains(self, caller: str) -> None:
        """Wait only for drains that have begun, so that a series of them starves no request."""
        for over, on_behalf_of in list(self._drains.items()):
            # A drain blocks everyone, unless its requesters themselves hold leases here. Then it
            # blocks only them, as they could otherwise shut others out by never finishing.
            if caller in on_behalf_of or on_behalf_of.isdisjoint(self.callers):
                await over.wait()

    def _on_change(self) -> None:
        self._notifier.notify()
        if self._timer:
            self._timer.cancel()
        self._timer = self.expires_at = None
        if not self.busy and self.keep_alive < math.inf:
            self.expires_at = time.time() + self.keep_alive
            self._timer = asyncio.get_running_loop().call_later(self.keep_alive, self._expire)
