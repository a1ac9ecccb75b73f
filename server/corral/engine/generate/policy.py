"""The scheduler's policy: whose prefill goes first, who is admitted, and who is preempted.

These functions only read their arguments, and `Scheduler` acts on their answers.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Set
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from corral.engine.cache.prefix_cache import Match, PrefixCache
from corral.engine.cache.radix import common_length
from corral.engine.sequence import Sequence

MIN_TIME_SLICE_TOKENS = 64
_PREFILL_TOKENS_PER_DECODE = 8
"""A time slice grows by one token for this many tokens that a switch of sequences must prefill."""
_AGEING_FACTOR = 8
"""A prompt lets shorter ones pass until the model has run this many times its uncached tokens."""
_MIN_FOLLOWED_TOKENS = 16
_MAX_CANDIDATES = 256
"""A step looks at only this many waiting sequences, so its cost does not grow with the queue."""


class Resource(NamedTuple):
    """Something that running sequences compete for."""

    used_by: Callable[[Sequence], int]
    freed_by_preempting: Callable[[Sequence], int]

    def by_caller(self, running: list[Sequence]) -> Counter[str]:
        held = Counter[str]()
        for sequence in running:
            held[sequence.caller] += self.used_by(sequence)
        return held


CELLS = Resource(lambda sequence: len(sequence.tokens), attrgetter("claimed_cells"))
SLOTS = Resource(lambda _: 1, lambda _: 1)


def prefill_order(
    prefilling: list[Sequence],
    waiting: Mapping[str, Collection[Sequence]],
    resting: Set[str],
    running: list[Sequence],
    parallel: int,
    cache: PrefixCache,
) -> list[Sequence]:
    """The running and waiting sequences that may get prefill, in the order of their claims.

    The caller with the fewest slots goes first, and then the shortest prompt, with ageing.
    """
    slots = Counter(map(attrgetter("caller"), running))
    candidates = [*prefilling]
    for caller, queue in waiting.items():
        could_preempt = not slots[caller] or slots[caller] + 1 < max(slots.values())
        if caller not in resting and (len(running) < parallel or could_preempt):
            candidates += islice(queue, _MAX_CANDIDATES // len(waiting) or 1)

    def claim(sequence: Sequence) -> tuple[int, int]:
        cached = sequence.computed if sequence.running else cache.match_length(sequence)
        deadline = sequence.queued_at + _AGEING_FACTOR * (len(sequence.tokens) - cached)
        return slots[sequence.caller], deadline

    return sorted(candidates, key=claim)


def find_leader(
    newcomer: Sequence, match: Match, prefilling: list[Sequence]
) -> tuple[Sequence, int] | None:
    """A sequence that is about to compute much or all of what the cache lacks of a newcomer.

    It comes with the length at which the two fork. By waiting, the newcomer gets that much free.
    """
    for leader in prefilling:
        if leader.scope == newcomer.scope:
            common = common_length(leader.tokens, newcomer.tokens)
            fork = newcomer.without_partial_span(min(common, newcomer.first_output))
            min_gain = 1 if fork == newcomer.first_output else _MIN_FOLLOWED_TOKENS
            if fork - match.length >= min_gain and leader.computed < fork:
                return leader, fork
    return None


def may_overtake(
    newcomer: Sequence, blocked: Set[str], waiting: Set[str], running: list[Sequence], cells: int
) -> bool:
    """Whether a newcomer may pass those of the `blocked` callers, which have found no room.

    Small prompts would starve a large one if they all passed it. So only another caller's may,
    and only while that caller stays within half of an equal share of the memory.
    """
    if newcomer.caller in blocked:
        return False
    held = CELLS.by_caller(running)
    equal_share = cells / len(held.keys() | waiting)
    return held[newcomer.caller] + CELLS.used_by(newcomer) <= equal_share / 2


def missing_cells(
    newcomer: Sequence, match: Match, running: list[Sequence], cache: PrefixCache
) -> int:
    """How many cells the memory lacks to admit a newcomer, even if every idle slot is evicted."""
    promised = cache.live_cells() + sum(each.claimed_cells - each.computed for each in running)
    return promised + newcomer.claimed_cells - cache.live_length(match) - cache.memory.cells


def time_slice(admitted: Sequence) -> int:
    return MIN_TIME_SLICE_TOKENS + admitted.gap // _PREFILL_TOKENS_PER_DECODE


def victim_over_share(
    newcomer: Sequence, running: list[Sequence], resource: Resource
) -> Sequence | None:
    """The largest holder's youngest sequence, if it holds more than the newcomer's caller would.

    A caller's last sequence is never chosen, so that every caller makes progress.
    """
    held, slots = resource.by_caller(running), SLOTS.by_caller(running)
    would_hold = held[newcomer.caller] + resource.used_by(newcomer)
    victims = [s for s in running if held[s.caller] > would_hold and slots[s.caller] > 1]
    return max(victims, key=lambda s: (held[s.caller], s.arrival_order), default=None)


def victim_out_of_time(
    newcomer: Sequence, match: Match, running: list[Sequence], resource: Resource, missing: int
) -> Sequence | None:
    """For a caller that runs nothing, the sequence that is furthest past its time slice.

    There is none unless the sequences that are past theirs could free all that is `missing`.
    """
    if any(sequence.caller == newcomer.caller for sequence in running):
        return None
    freed, uncached = resource.freed_by_preempting, len(newcomer.tokens) - match.length
    expired = [
        s
        for s in running
        if s.time_slice + (freed(s) + uncached) // _PREFILL_TOKENS_PER_DECODE <= 0
    ]
    if sum(map(freed, expired)) < missing:
        return None
    return min(expired, key=attrgetter("time_slice"))


def victim_when_full(running: list[Sequence]) -> Sequence:
    """The largest holder's youngest sequence. The oldest of all is spared, so it can finish."""
    held = CELLS.by_caller(running)
    _, *younger = sorted(running, key=attrgetter("arrival_order"))
    return max(younger, key=lambda s: (held[s.caller], s.arrival_order))
