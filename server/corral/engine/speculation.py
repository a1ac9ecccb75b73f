"""Deciding how far to draft, from what steps have been measured to cost.

A draft is checked by choosing each token as ever, from logits that one call gave for all of them.
It survives as long as it agrees, so it changes the speed of a reply and never its distribution.
"""

from bisect import bisect_left
from collections.abc import Sequence

from corral.engine.lookup import Draft

MOST_TOKENS = 32
"""In a call that holds drafts."""
MOST_SEQUENCES = 16
"""With more, a call is as efficient as drafts could make it."""

_MARGIN = 1.05
"""What a draft must promise, since both its cost and its chances are estimates."""
_FRESH_CALLS = 500
_UNMEASURED_GROWTH = 0.15
"""Hopeful, so that a size which has not been measured gets tried."""


class StepCosts:
    """Seconds for a call, by its tokens. On a CPU this is neither linear nor even monotonic."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._measured_at: dict[int, int] = {}
        self._calls = 0

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens > MOST_TOKENS:
            return
        self._calls += 1
        known = self._seconds.get(tokens, seconds)
        # Other programs only ever slow a call down, so a slow one is believed less.
        self._seconds[tokens] = known + (min(seconds, 1.5 * known) - known) / 4
        self._measured_at[tokens] = self._calls
        # Costs move with the length of the context. One old figure at a time is tried again.
        oldest = min(self._measured_at, key=self._measured_at.__getitem__)
        if self._calls - self._measured_at[oldest] > _FRESH_CALLS:
            del self._seconds[oldest], self._measured_at[oldest]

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


def draft_lengths(drafts: Sequence[Draft], costs: StepCosts) -> list[int]:
    """How much of each sequence's draft gives the most tokens a second, which is often none."""
    lengths = [0] * len(drafts)
    table = costs.table(len(drafts))
    if not table:
        return lengths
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
    return lengths
