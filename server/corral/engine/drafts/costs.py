"""Deciding how far to draft, from what steps have been measured to cost.

A draft is verified by sampling each token as usual, from logits that one call gave for them all.
It survives as long as it agrees, so it changes the speed of a reply and never its distribution.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat

from corral.engine.drafts.tree import Draft, Node

MOST_TOKENS = 32
"""A call that holds drafts has at most this many tokens."""
MOST_SEQUENCES = 16
"""With more sequences in decode, a call is as efficient as drafts could make it."""

_MARGIN = 1.02
"""A draft must promise this speed-up, since both its cost and its chances are estimates."""
_CALLS_PER_RESCALING = 1000
_REMEMBERED_CALLS = 24
_FRESH_CALLS = 20
"""Each timing of a size keeps it known for this many calls. A few may be slow by chance."""
_UNMEASURED_GROWTH = 0.08
"""The cost of a size that has not been measured is estimated low, so that it gets tried."""
_LEAST_STRETCH, _LONGEST_STRETCH = 1.25, 2.3
"""Drafts may make a step at most this many times as long, so that a stream stays smooth."""
_UNNOTICED_SECONDS = 0.05
"""They may always make it this long."""


class Timing:
    """A moving average. Other programs only ever slow work down, so slow runs count for less."""

    def __init__(self, memory: int = 4) -> None:
        """It is the mean of about this many of the latest runs."""
        self.value, self.count, self._memory = 0.0, 0, memory

    def note(self, value: float) -> None:
        known, self.count = self.value or value, self.count + 1
        change = min(value, 1.5 * known) - known
        self.value = known + change / min(self.count, self._memory) * (0.5 if change > 0 else 1)


class StepCosts:
    """Seconds for a call, by its tokens. With ggml's kernels this is not even monotonic.

    All sizes slow down together as the context grows or the machine gets busy. So each is kept as
    a multiple of one level, which every call updates.
    """

    def __init__(self) -> None:
        self._level = Timing()
        self._multiples: dict[int, Timing] = {}
        self._fresh_until: dict[int, int] = {}
        self._timed = Counter[int]()
        self._calls = 0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens > MOST_TOKENS:
            return
        self._calls += 1
        multiple = self._multiples.setdefault(tokens, Timing(_REMEMBERED_CALLS))
        if multiple.value or not self._level.value:
            self._level.note(seconds / (multiple.value or 1))
        multiple.note(seconds / self._level.value)
        if self._calls % _CALLS_PER_RESCALING == 0:  # Only their product is held in place.
            for each in self._multiples.values():
                each.value *= self._level.value
            self._level.value = 1.0
        self._timed[tokens] += 1
        fresh = _FRESH_CALLS * min(self._timed[tokens], _REMEMBERED_CALLS)
        self._fresh_until[tokens] = self._calls + fresh
        # One old figure at a time is dropped, to be measured again.
        oldest = min(self._fresh_until, key=self._fresh_until.__getitem__)
        if self._calls > self._fresh_until[oldest]:
            del self._multiples[oldest], self._fresh_until[oldest]

    def table(self, least: int) -> list[float]:
        """The seconds for each size from `least` up. It is empty until that has been measured."""
        if least not in self._multiples:
            return []
        level = self._level.value
        known = {n: level * each.value for n, each in self._multiples.items() if n >= least}
        table: list[float] = []
        for below, above in pairwise([*sorted(known), MOST_TOKENS + 1]):
            seconds, ceiling = known[below], known.get(above, math.inf)
            growth = seconds * _UNMEASURED_GROWTH / below**0.5
            table.append(seconds)
            table += (min(seconds + growth * n, ceiling) for n in range(1, above - below))
        return table


def longest_step(table: list[float]) -> float:
    return max(_LONGEST_STRETCH * table[0], _UNNOTICED_SECONDS)


def after_waiting(table: list[float], waited: float) -> list[float]:
    """The step's seconds with `waited` added. Those that would stall a stream are infinite."""
    # A wait that was longer than foreseen is past, and is no reason to throw its guesses away.
    longest = max(longest_step(table), waited + _LEAST_STRETCH * table[0])
    totals = [seconds + waited for seconds in table]
    return totals[:1] + [total if total <= longest else math.inf for total in totals[1:]]


def best_drafts(trees: Sequence[Iterator[Node]], sequences: int, table: list[float]) -> list[Draft]:
    """The part of each tree that gives the most tokens a second, which is often none.

    `table` has the seconds of a step of so many sequences, by its drafted tokens.
    """
    numbered = (zip(tree, repeat(at)) for at, tree in enumerate(trees))
    likeliest = heapq.merge(*numbered, key=lambda each: -each[0].chance)
    taken: list[tuple[Node, int]] = []
    expected, best, best_rate = float(sequences), 0, _MARGIN * sequences / table[0]
    for _, (node, at) in zip(table[1:], likeliest, strict=False):
        # Chances only fall, so there is no use in growing a tree if such nodes would never pay.
        larger = enumerate(table[len(taken) + 1 :], 1)
        if not any(expected + more * node.chance > best_rate * cost for more, cost in larger):
            break
        taken.append((node, at))
        expected += node.chance
        if (rate := expected / table[len(taken)]) > best_rate:
            best, best_rate = len(taken), rate
    return [tuple(node for node, at in taken[:best] if at == own) for own in range(len(trees))]
