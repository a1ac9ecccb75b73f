"""A draft of a sequence's next tokens, and how often each kind of draft has been accepted."""

from collections.abc import Sequence
from typing import NamedTuple

MIN_CHANCE = 0.2
"""A draft with a lower chance is not worth the work of making it longer."""

_PRIOR_WEIGHT = 4
_DECAY = 0.97


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """For each token, the probability that it and all before it will be accepted."""

    def cut(self, length: int) -> "Draft":
        return Draft(self.tokens[:length], self.chances[:length])


class AcceptanceRates:
    """A moving average for each kind of draft token, which starts from the usual rate."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._hits = [prior * _PRIOR_WEIGHT for prior in priors]
        self._tries = [float(_PRIOR_WEIGHT)] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return self._hits[kind] / self._tries[kind]

    def note(self, kind: int, accepted: float) -> None:
        self._hits[kind] = self._hits[kind] * _DECAY + accepted
        self._tries[kind] = self._tries[kind] * _DECAY + 1
