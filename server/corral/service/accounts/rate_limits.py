"""A key's limits on requests and tokens a minute."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from corral.errors import Busy

_MINUTE = 60


class Bucket:
    """It holds a minute's allowance, and refills at an even pace. It can be overdrawn."""

    def __init__(self, unit: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.unit = unit
        self.limit: int | None = None
        self._clock = clock
        self._used, self._updated = 0.0, clock()

    @property
    def remaining(self) -> int:
        return max(math.floor((self.limit or 0) - self._refill()), 0)

    @property
    def seconds_until_full(self) -> float:
        return self._seconds_until(0)

    @property
    def seconds_until_usable(self) -> float:
        return self._seconds_until((self.limit or 0) - 1)

    def set_limit(self, limit: int | None) -> None:
        self._refill()
        self.limit = limit

    def spend(self, amount: int) -> None:
        if self.limit:
            self._used = self._refill() + amount

    def refusal(self) -> Busy | None:
        if not (seconds := self.seconds_until_usable):
            return None
        return Busy(
            f"This API key has reached its limit of {self.limit} {self.unit} a minute. "
            f"Try again in {math.ceil(seconds)}s.",
            code="rate_limit_exceeded",
        )

    def _seconds_until(self, used: int) -> float:
        return max(self._refill() - used, 0) * _MINUTE / self.limit if self.limit else 0.0

    def _refill(self) -> float:
        now = self._clock()
        refund = (now - self._updated) * (self.limit or 0) / _MINUTE
        self._used, self._updated = max(self._used - refund, 0), now
        return self._used


class RateLimits(NamedTuple):
    requests: Bucket
    tokens: Bucket

    @classmethod
    def unlimited(cls) -> "RateLimits":
        return cls(Bucket("requests"), Bucket("tokens"))

    @property
    def seconds_until_usable(self) -> float:
        return max(bucket.seconds_until_usable for bucket in self)

    def admit(self) -> None:
        """Count a request, or refuse it. Its tokens are spent later, as they become known."""
        if refusal := self.requests.refusal() or self.tokens.refusal():
            raise refusal
        self.requests.spend(1)
