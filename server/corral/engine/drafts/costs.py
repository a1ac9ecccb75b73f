"""Deciding how far to draft, from what steps have been measured to cost.

A draft is checked by choosing each token as ever, from logits that one call gave for all of them.
It survives as long as it agrees, so it changes the speed of a reply and never its distribution.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from corral.engine.drafts.draft import Draft

MOST_TOKENS = 32
"""In a call that holds drafts."""
MOST_SEQUENCES = 16
"""With more, a call is as efficient as drafts could make it."""

_MARGIN = 1.05
"""What a draft must promise, since both its cost and its chances are estimates."""
_FRESH_CALLS = 500
_FRESH_CALLS_AT_FIRST = 20
"""A single timing may have been a slow one, and would keep its size from being tried again."""
_UNMEASURED_GROWTH = 0.15
"""Hopeful, so that a size which has not been measured gets tried."""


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
        """From `least` tokens up to the most. None until that first size has been measured."""
        if least not in self._seconds:
            return None
        sizes, table = sorted(self._seconds), []
        for tokens in range(least, MOST_TOKENS + 1):
            at = bisect_left(sizes, tokens)
            if at < len(sizes) and sizes[at] == tokens:
                table.append(self._seconds[tokens])
            else:
                below = sizes[at - 1]
                hoped = self._seconds[below] * (
                    1 + _UNMEASURED_GROWTH * (tokens - below) / below**0.5
                )
                table.append(min(hoped, self._seconds[sizes[at]]) if at < len(sizes) else hoped)
        return table


class Plan(NamedTuple):
    lengths: list[int]
    rate: float
    """The tokens a second that another plan would have to promise."""


def draft_lengths(drafts: Sequence[Draft], costs: StepCosts) -> Plan:
    """How much of each sequence's draft gives the most tokens a second, which is often none."""
    lengths = [0] * len(drafts)
    table = costs.table(len(drafts))
    if not table:
        return Plan(lengths, 0.0)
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
    return Plan(lengths, best_rate)


def guessing_depth(
    acceptances: Sequence[float],
    deepest: int,
    costs: StepCosts,
    *,
    seconds_per_guess: float,
    rate_to_beat: float,
) -> int:
    """How far a draft model, whose guesses cost time themselves, should look ahead. Often 0."""
    guessing = sum(map(bool, acceptances))
    table = costs.table(len(acceptances))
    if not (table and guessing):
        return 0
    best, expected = 0, float(len(acceptances))
    for depth, seconds in enumerate(table[guessing::guessing][:deepest], 1):
        expected += sum(acceptance**depth for acceptance in acceptances)
        if (rate := expected / (seconds + depth * seconds_per_guess)) > rate_to_beat:
            best, rate_to_beat = depth, rate
    return best
