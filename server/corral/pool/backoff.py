"""Pausing between the starts of a model that keeps failing."""

import time

_FREE_FAILURES = 2
_LONGEST_PAUSE = 30
_FORGIVEN_AFTER = 60
"""A start that lasted this many seconds was no part of a loop."""


class Backoff:
    def __init__(self) -> None:
        self.failures = 0
        self.looping = False
        """Whether the model has failed again and again, and has not loaded since."""
        self._started = self._until = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self._until - time.monotonic(), 0)

    def loaded(self) -> None:
        self._started, self.looping = time.monotonic(), False

    def crashed(self) -> None:
        if time.monotonic() - self._started > _FORGIVEN_AFTER:
            self.reset()
        self.failed()

    def failed(self) -> None:
        self.failures += 1
        if self.failures > _FREE_FAILURES:
            self.looping = True
            pause = min(2 ** (self.failures - _FREE_FAILURES - 1), _LONGEST_PAUSE)
            self._until = time.monotonic() + pause

    def reset(self) -> None:
        self.failures, self._until = 0, 0.0
