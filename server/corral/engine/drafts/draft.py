"""Guesses at a sequence's next tokens, and how often each kind of guess has been right."""

from collections.abc import Sequence
from typing import NamedTuple

HOPELESS = 0.2
"""A draft with a lower chance is not worth the work of making it longer."""

_PRIOR_WEIGHT = 4
_MEMORY = 0.97


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]
    """For each token, that it and all before it will be accepted."""

    @property
    def worth(self) -> float:
        """How many tokens it is expected to give."""
        return sum(self.chances)


class Odds:
    """Starts from what is usual, and comes to follow one reply's own habits."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._hits = [prior * _PRIOR_WEIGHT for prior in priors]
        self._tries = [float(_PRIOR_WEIGHT)] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return self._hits[kind] / self._tries[kind]

    def note(self, kind: int, right: float) -> None:
        self._hits[kind] = self._hits[kind] * _MEMORY + right
        self._tries[kind] = self._tries[kind] * _MEMORY + 1
