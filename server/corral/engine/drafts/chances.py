"""From a model's logits to guesses, and how far such guesses have come true."""

import numpy as np
from numpy.typing import NDArray

from corral.backends.llama.batch import Floats
from corral.engine.drafts.tree import Guesses

MOST_GUESSES = 8

_RANGE = 4.5
"""A token whose logit is this far below the highest is hardly ever chosen."""
_DECAY = 0.97
_DRIFT = 0.01


def contenders(logits: Floats) -> NDArray[np.intp]:
    """The tokens that have a fair chance of being chosen. There are none if any logit is NaN."""
    return np.flatnonzero(logits > logits.max() - _RANGE)


def guesses_of(tokens: NDArray[np.intp], scores: NDArray[np.floating]) -> Guesses:
    """The best few tokens, with the softmax of their scores."""
    if len(tokens) <= 1:
        return dict.fromkeys(tokens.tolist(), 1.0)
    best = scores.argsort()[: -MOST_GUESSES - 1 : -1]
    weights = np.exp(scores - scores[best[0]])
    return dict(zip(tokens[best].tolist(), (weights[best] / weights.sum()).tolist(), strict=True))


class MovingAverage:
    """It starts from the usual value, which counts as a few observations."""

    def __init__(self, usual: float, weight: float = 4) -> None:
        self.value = self._usual = usual
        self._weight = weight

    def note(self, observed: float) -> None:
        self._weight = self._weight * _DECAY + 1
        self.value += (observed - self.value) / self._weight

    def drift(self) -> None:
        """Move a little towards the usual value, for a step in which nothing was observed."""
        self.value += (self._usual - self.value) * _DRIFT
