"""Exponential back-off between the starts of a worker that keeps failing."""

import math
import time

from corral.errors import Unavailable
from corral.pool.files import Version

_FAILURES_WITHOUT_PAUSE = 2
_LONGEST_PAUSE_SECONDS = 30
_HEALTHY_AFTER_SECONDS = 60
"""A run this long clears the earlier failures, however it ends."""


class Backoff:
    def __init__(self, model: str) -> None:
        self.looping = False
        """Whether the worker has failed again and again, and has not loaded since."""
        self.failures = 0
        self._model = model
        self._version: Version = ()
        self._loaded_at = self._paused_until = 0.0

    def refusal(self, version: Version, last_error: str | None) -> Unavailable | None:
        """Why these files may not be loaded yet. Files that have changed are tried at once."""
        if version != self._version:
            self._version = version
            self.reset()
        if (seconds := math.ceil(self._paused_until - time.monotonic())) <= 0:
            return None
        return Unavailable(
            f"Model '{self._model}' has failed {self.failures} times in a row, and is not "
            f"started again for {seconds} s. {last_error}",
            code="model_backing_off",
        )

    def record_load(self) -> None:
        self._loaded_at, self.looping = time.monotonic(), False

    def record_exit(self) -> None:
        if time.monotonic() - self._loaded_at > _HEALTHY_AFTER_SECONDS:
            self.reset()

    def record_failure(self) -> None:
        self.failures += 1
        if (doublings := self.failures - _FAILURES_WITHOUT_PAUSE - 1) >= 0:
            self.looping = True
            self._paused_until = time.monotonic() + min(2**doublings, _LONGEST_PAUSE_SECONDS)

    def reset(self) -> None:
        """Allow a start at once. `looping` stays set, because only a load shows recovery."""
        self.failures, self._paused_until = 0, 0.0
