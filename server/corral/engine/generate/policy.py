"""The scheduler's policy: whose prefill goes first, who is admitted, and who is preempted.

These functions only read their arguments, and `Scheduler` acts on their answers.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Set
from itertools import islice
from operator import attrgetter
from typing import TypeAlias

from corral.engine.cache.prefix_cache import Match, PrefixCache
from corral.engine.cache.radix import common_length
from corral.engine.generate.shapes import TILE_TOKENS
from corral.engine.sequence import Sequence
from corral.protocol.background import is_background

MIN_TIME_SLICE_STEPS = 64
_PREFILL_TOKENS_PER_DECODE = 8
"""A time slice grows by one step for this many tokens that a switch of sequences must prefill."""
_AGEING_FACTOR = 8
"""A prompt lets shorter ones pass until the model has run this many times its uncached tokens."""
_MIN_FOLLOWED_TOKENS = 16
_MAX_CANDIDATES = 256
"""A step looks at only this many waiting sequences, so its cost does not grow with the queue."""
_RETURN_SECONDS = 120
"""Another interactive request counts as likely for this long after the last one."""
_BACKGROUND_BUDGET_DIVISOR = 4

Usage: TypeAlias = Callable[[Sequence], int]
"""How much a sequence holds of something that running sequences compete for."""


def cells_used(sequence: Sequence) -> int:
    """A shared cell counts once for each sequence that holds it."""
    return len(sequence.tokens)


def slots_used(_: Sequence) -> int:
    return 1


def held_back(running: list[Sequence], waiting: Set[str]) -> set[str]:
    """The background callers, for as long as any interactive prompt remains to be read."""
    callers = {sequence.caller for sequence in running} | waiting
    if not (background := set(filter(is_background, callers))):
        return background
    reading = {sequence.caller for sequence in running if sequence.gap > 1} | waiting
    return background if reading - background else set()


def background_budget(budget: int, seconds_since_interactive: float) -> int:
    """A request waits out the step in which it arrives, so steps are short while one is likely.

    They keep a whole tile, since a smaller call is slow and does not show the model's pace.
    """
    if seconds_since_interactive > _RETURN_SECONDS:
        return budget
    return min(budget, max(budget // _BACKGROUND_BUDGET_DIVISOR, TILE_TOKENS))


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
    slots = _held_by_caller(running, slots_used)
    candidates, background_runs = [*prefilling], any(map(is_background, slots))
    for caller, queue in waiting.items():
        could_preempt = not slots[caller] or slots[caller] + 1 < max(slots.values())
        could_preempt |= background_runs and not is_background(caller)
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
            fork = newcomer.without_partial_span(min(common, newcomer.logits_from))
            min_gain = 1 if fork == newcomer.logits_from else _MIN_FOLLOWED_TOKENS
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
    held = _held_by_caller(running, cells_used)
    equal_share = cells / len(held.keys() | waiting)
    return held[newcomer.caller] + cells_used(newcomer) <= equal_share / 2


def has_cells(
    newcomer: Sequence, match: Match, running: list[Sequence], cache: PrefixCache
) -> bool:
    """Whether a newcomer would fit beside `running`, if every other slot were evicted."""
    held = cache.cells_outside(match, {each.slot for each in running if each.slot is not None})
    promised = sum(each.claimed_cells - each.computed for each in running)
    return held + promised + newcomer.claimed_cells <= cache.memory.cells


def time_slice(admitted: Sequence) -> int:
    return MIN_TIME_SLICE_STEPS + admitted.gap // _PREFILL_TOKENS_PER_DECODE


def victims_in_background(newcomer: Sequence, running: list[Sequence]) -> list[Sequence]:
    """For an interactive newcomer, all background sequences, youngest first."""
    background = [] if newcomer.background else [s for s in running if s.background]
    return sorted(background, key=attrgetter("arrival_order"), reverse=True)


def victims_over_share(newcomer: Sequence, running: list[Sequence], usage: Usage) -> list[Sequence]:
    """The youngest sequences of callers that hold more than the newcomer's would, largest first.

    A caller's last sequence is never chosen, so that every caller makes progress.
    """
    held, slots = _held_by_caller(running, usage), _held_by_caller(running, slots_used)
    would_hold = held[newcomer.caller] + usage(newcomer)
    held_before: dict[Sequence, int] = {}
    for victim in sorted(running, key=attrgetter("arrival_order"), reverse=True):
        if held[victim.caller] > would_hold and slots[victim.caller] > 1:
            held_before[victim] = held[victim.caller]
            held[victim.caller] -= usage(victim)
            slots[victim.caller] -= 1
    return sorted(held_before, key=lambda victim: -held_before[victim])


def victims_out_of_time(
    newcomer: Sequence, match: Match, running: list[Sequence], usage: Usage
) -> list[Sequence]:
    """For a caller that runs nothing, the sequences past their time slices, furthest past first.

    A slice is extended to repay the prefill that the switch would cause: the newcomer's uncached
    tokens, and the victim's own if it must give up its cells and not only its slot.
    """
    if any(sequence.caller == newcomer.caller for sequence in running):
        return []
    uncached = len(newcomer.tokens) - match.length
    expired = (
        s for s in running if -s.steps_left >= (uncached + usage(s)) // _PREFILL_TOKENS_PER_DECODE
    )
    return sorted(expired, key=attrgetter("steps_left"))


def victim_when_full(running: list[Sequence]) -> Sequence:
    """The largest holder's youngest sequence, and a background one before any other.

    The oldest interactive sequence, or else the oldest of all, is spared, so it can finish.
    """
    held = _held_by_caller(running, cells_used)
    _, *others = sorted(running, key=attrgetter("background", "arrival_order"))
    return max(others, key=lambda s: (s.background, held[s.caller], s.arrival_order))


def _held_by_caller(running: list[Sequence], usage: Usage) -> Counter[str]:
    held = Counter[str]()
    for sequence in running:
        held[sequence.caller] += usage(sequence)
    return held
