"""Deciding how far to draft, from what steps have been measured to cost.

A draft is verified by sampling each token as usual, from logits that one call gave for them all.
It survives as long as it agrees, so it changes the speed of a reply and never its distribution.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from corral.engine.drafts.draft import Draft

MOST_TOKENS = 32
"""A call that holds drafts has at most this many tokens."""
MOST_SEQUENCES = 16
"""With more sequences in decode, a call is as efficient as drafts could make it."""

_MARGIN = 1.05
"""A draft must promise this speed-up, since both its cost and its chances are estimates."""
_FRESH_CALLS = 500
_FRESH_CALLS_AT_FIRST = 20
"""A size's first timing expires early, since a slow one would keep it from being tried again."""
_UNMEASURED_GROWTH = 0.15
"""The cost of a size that has not been measured is estimated low, so that it gets tried."""


class StepCosts:
    """Seconds for a call, by its tokens. On a CPU this is neither linear nor even monotonic."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._fresh_until: dict[int, int] = {}
        self._calls = 0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens > MOST_TOKENS:
            return
        self._calls += 1
        known = self._seconds.get(tokens, seconds)
        # Other programs only ever slow a call down, so a slow one is believed less.
        change = min(seconds, 1.5 * known) - known
        self._seconds[tokens] = known + change / (4 if change > 0 else 2)
        seen = tokens in self._fresh_until
        self._fresh_until[tokens] = self._calls + (_FRESH_CALLS if seen else _FRESH_CALLS_AT_FIRST)
        # Costs move with the length of the context. One old figure at a time is tried again.
        oldest = min(self._fresh_until, key=self._fresh_until.__getitem__)
        if self._calls > self._fresh_until[oldest]:
            self._seconds.pop(oldest, None)
            self._fresh_until[oldest] = self._calls + _FRESH_CALLS

    def table(self, least: int) -> list[float] | None:
        """The seconds for each size from `least` up. None until `least` has been measured."""
        if least not in self._seconds:
            return None
        measured = sorted(size for size in self._seconds if size >= least)
        table: list[float] = []
        for below, above in pairwise([*measured, MOST_TOKENS + 1]):
            seconds, ceiling = self._seconds[below], self._seconds.get(above, math.inf)
            growth = seconds * _UNMEASURED_GROWTH / below**0.5
            table += [
                seconds,
                *(min(seconds + growth * n, ceiling) for n in range(1, above - below)),
            ]
        return table


class DraftPlan(NamedTuple):
    lengths: list[int]
    rate: float
    """The tokens a second that this plan is expected to give, which another would have to beat."""


def draft_lengths(drafts: Sequence[Draft], costs: StepCosts) -> DraftPlan:
    """How much of each sequence's draft gives the most tokens a second, which is often none."""
    lengths = [0] * len(drafts)
    table = costs.table(len(drafts))
    if not table:
        return DraftPlan(lengths, 0.0)
    # A draft's chances only fall, so taking the likeliest tokens takes a start of each.
    likeliest = sorted(
        ((chance, at) for at, draft in enumerate(drafts) for chance in draft.chances),
        key=lambda each: -each[0],
    )
    expected = float(len(drafts))
    best, best_rate = 0, _MARGIN * expected / table[0]
    for taken, ((chance, _), seconds) in enumerate(zip(likeliest, table[1:], strict=False), 1):
        expected += chance
        if expected / seconds > best_rate:
            best, best_rate = taken, expected / seconds
    for _, at in likeliest[:best]:
        lengths[at] += 1
    return DraftPlan(lengths, best_rate)


def drafting_depth(
    acceptances: Sequence[float],
    deepest: int,
    costs: StepCosts,
    *,
    seconds_per_token: float,
    rate_to_beat: float,
) -> int:
    """How far a draft model, whose own calls take time, should look ahead. It is often 0."""
    drafting = sum(map(bool, acceptances))
    table = costs.table(len(acceptances))
    if not (table and drafting):
        return 0
    best, expected = 0, float(len(acceptances))
    for depth, seconds in enumerate(table[drafting::drafting][:deepest], 1):
        expected += sum(acceptance**depth for acceptance in acceptances)
        if (rate := expected / (seconds + depth * seconds_per_token)) > rate_to_beat:
            best, rate_to_beat = depth, rate
    return best
