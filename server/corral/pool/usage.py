"""Who is using a model, and how long it stays once nobody is."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from weakref import WeakSet


class Usage:
    def __init__(self, keep_alive: float, expire: Callable[[], None], *, pinned: bool) -> None:
        self.pinned = pinned
        """A pinned model neither expires nor makes way for another."""
        self.last_used = 0.0
        self.expires_at: float | None = None
        """Seconds since the epoch, while it is idle and due to leave."""
        self._keep_alive = keep_alive
        self._expire = expire
        self._users: set[Hashable] = set()
        self._dismissed: WeakSet[Hashable] = WeakSet()
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def busy(self) -> bool:
        return bool(self._users)

    @property
    def keep_alive(self) -> float:
        return math.inf if self.pinned else self._keep_alive

    def __contains__(self, user: Hashable) -> bool:
        return user in self._users

    def keep_for(self, seconds: float) -> None:
        self._keep_alive = seconds
        self._set_timer()

    def pin(self, pinned: bool) -> None:
        self.pinned = pinned
        self._set_timer()

    def hold(self, user: Hashable) -> None:
        self._users.add(user)
        self._set_timer()

    def release(self, user: Hashable) -> None:
        if user not in self._users:
            return
        self._users.remove(user)
        self.last_used = time.monotonic()
        if not self._users:
            self.wake()
            self._set_timer()

    def dismiss(self) -> None:
        """The model is leaving under its present users, who must not bring it back."""
        self._dismissed.update(self._users)

    def was_dismissed(self, user: Hashable) -> bool:
        return user in self._dismissed

    def wake(self) -> None:
        self._changed.set()

    async def wait_idle(self, seconds: float, or_until: Callable[[], bool] = lambda: False) -> None:
        """Or until the time is up. `or_until` is asked again after each `wake`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.busy and not or_until():
                    self._changed.clear()
                    await self._changed.wait()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.expires_at = None
        if not self.busy and self.keep_alive < math.inf:
            self.expires_at = time.time() + self.keep_alive
            self._timer = asyncio.get_running_loop().call_later(self.keep_alive, self._expire)
