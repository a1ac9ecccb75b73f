"""Who is using a model, and how long it stays once nobody is."""

import asyncio
import math
import time
from collections.abc import Callable, Hashable
from contextlib import suppress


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
        self._idle = asyncio.Event()
        self._idle.set()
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
        self._idle.clear()
        self._set_timer()

    def release(self, user: Hashable) -> None:
        if user not in self._users:
            return
        self._users.remove(user)
        self.last_used = time.monotonic()
        if not self._users:
            self._idle.set()
            self._set_timer()

    async def wait_idle(self, seconds: float) -> None:
        """Until it is idle or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.busy:
                    await self._idle.wait()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.expires_at = None
        if not self.busy and self.keep_alive < math.inf:
            self.expires_at = time.time() + self.keep_alive
            self._timer = asyncio.get_running_loop().call_later(self.keep_alive, self._expire)
