"""Token recycling: guessing from what the model itself predicted after the same few tokens.

Every row of logits is learnt from, those of rejected drafts too. A table tells of the text that
it has seen, so it serves one cache scope only.
"""

from collections import OrderedDict
from heapq import nlargest
from typing import NamedTuple

import numpy as np

from corral.backends.llama.batch import Floats
from corral.engine.drafts.chances import MOST_GUESSES
from corral.engine.drafts.tree import Guesses, Path

MOST_CONTEXTS = 2**14
"""A table of this many takes about 15 MiB."""


class _Order(NamedTuple):
    length: int
    """How many tokens make up a context."""
    weight: float
    """The share of a guess that such a context takes from the shorter ones."""
    memory: int
    """About this many of the latest predictions after a context are averaged."""
    kept: int
    """The likeliest this many tokens are kept for a context."""

    def of(self, context: Path) -> Path:
        return context[-self.length :] if self.length else ()


_ORDERS = (
    _Order(0, 0.28, memory=100, kept=24),
    _Order(1, 0.5, memory=6, kept=12),
    _Order(2, 0.35, memory=4, kept=8),
    _Order(3, 0.45, memory=3, kept=8),
)
LONGEST_CONTEXT = _ORDERS[-1].length

_TOPICAL_RANGE = 7.0
"""Tokens whose earlier logits were within this of the best are all favoured alike."""
_TOPICAL_WEIGHT = 0.33
"""This share of the rest of an earlier logit counts against a guess."""
_REPEAT_SHARE = 0.15
"""A token seldom comes twice in a row, and so the last one keeps this share of its probability."""


class _Average:
    """A moving average of predictions. Later ones weigh more, so the old need not be rescaled."""

    __slots__ = ("_order", "_step", "total", "weights")

    def __init__(self, order: _Order, first: Guesses) -> None:
        self._order = order
        self.weights, self.total, self._step = first.copy(), 1.0, 1.0

    def add(self, predicted: Guesses) -> None:
        weights, order = self.weights, self._order
        self._step = step = self._step * order.memory / (order.memory - 1)
        self.total += step
        for token, probability in predicted.items():
            weights[token] = weights.get(token, 0.0) + step * probability
        if len(weights) > order.kept + MOST_GUESSES or step > 1e6:
            kept = nlargest(order.kept, weights, key=weights.__getitem__)
            self.weights = {token: weights[token] / step for token in kept}
            self.total, self._step = self.total / step, 1.0


class Predictions:
    def __init__(self) -> None:
        self._after = OrderedDict[Path, _Average]()
        """The least recently updated context comes first."""

    def learn(self, context: Path, predicted: Guesses) -> None:
        for order in _ORDERS:
            key = order.of(context)
            if average := self._after.get(key):
                average.add(predicted)
                self._after.move_to_end(key)
            else:
                self._after[key] = _Average(order, predicted)
        while len(self._after) > MOST_CONTEXTS:
            self._after.popitem(last=False)

    def guess(self, context: Path) -> Guesses:
        guesses: Guesses = {}
        left = 1.0
        for order in reversed(_ORDERS):
            if average := self._after.get(order.of(context)):
                share = left * order.weight / average.total
                left *= 1 - order.weight
                for token, weight in average.weights.items():
                    guesses[token] = guesses.get(token, 0.0) + share * weight
        return guesses


def favoured(guesses: Guesses, earlier_logits: Floats, chosen: int) -> Guesses:
    """Reweigh guesses by the logits of the step before, from which `chosen` was sampled.

    A token that was not far from likely one step early fits the topic, and tends to come next.
    """
    tokens, shares = np.array(list(guesses), np.intp), np.array(list(guesses.values()))
    below_best = earlier_logits[tokens] - earlier_logits.max()
    weights = shares * np.exp(_TOPICAL_WEIGHT * below_best.clip(-30, -_TOPICAL_RANGE))
    weights[tokens == chosen] *= _REPEAT_SHARE
    if not (total := weights.sum()) > 0:
        return guesses
    return dict(zip(guesses, (weights * (shares.sum() / total)).tolist(), strict=True))
