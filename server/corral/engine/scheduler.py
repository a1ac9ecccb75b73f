"""Deciding whose tokens the model runs next. No model is needed to run or test it.

A sequence is its tokens and a count of those already in KV memory. Each step spends a budget
closing the gaps. Prefill in chunks, prefix reuse and resuming after preemption are all a gap.
"""

from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

from corral.engine.cache import Match, PrefixCache
from corral.engine.radix import Tokens, common_length

GROWTH = 64
"""Cells set aside at admission for each sequence's next tokens."""
WORTH_WAITING = 16
"""A sequence waits if another is about to compute at least this many of its tokens."""
PATIENCE = 8
"""A prompt lets shorter ones pass until the model has run this many times its length."""
LOOKAHEAD = 256
"""How far into the queue a step looks, so that its cost does not grow with the queue."""


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: Tokens
    scope: str
    max_length: int
    """The most tokens that it will ever hold."""
    first_output: int
    """The first position whose logits are still needed. Nothing from there on can be reused."""
    computed: int = 0
    slot: int | None = None
    reused: int | None = None
    """How many tokens it found computed when it was first admitted."""
    arrival: int = 0
    arrived_at: int = 0
    """The scheduler's clock at arrival."""

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reserve(self) -> int:
        """The cells that it will soon need, beyond those that it has."""
        return min(len(self.tokens) + GROWTH, self.max_length) - self.computed


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, to be run in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def outputs(self) -> int:
        return max(0, self.end - max(self.start, self.sequence.first_output))


class Scheduler:
    def __init__(self, cache: PrefixCache, parallel: int) -> None:
        assert parallel < cache.memory.slots, "a newcomer needs a slot beside the one it reuses"
        self.preemptions = 0
        self._cache = cache
        self._parallel = parallel
        self._waiting: dict[Sequence, None] = {}
        """Oldest first."""
        self._running: list[Sequence] = []
        self._arrivals = count()
        self._clock = 0
        """Tokens run so far. Ageing by work, not by seconds, suits any speed of machine."""

    @property
    def generating(self) -> int:
        """How many sequences wait only for their next token."""
        return sum(sequence.gap == 1 for sequence in self._running)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, sequence.arrived_at = next(self._arrivals), self._clock
        self._waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Finish or cancel a sequence. What it computed stays in the cache."""
        if sequence.slot is None:
            del self._waiting[sequence]
        else:
            self._running.remove(sequence)
            self._cache.release(sequence.slot)
            sequence.slot, sequence.computed = None, 0

    def plan(self, budget: int) -> list[Chunk]:
        """A token for every generating sequence, and up to `budget` tokens of prompts."""
        grants = {sequence: 1 for sequence in self._running if sequence.gap == 1}
        self._grant_prompts(grants, budget)
        while sum(n for s, n in grants.items() if s.slot is not None) > self._cache.free_cells:
            self.make_room()
        return [
            Chunk(s, s.computed, s.computed + n) for s, n in grants.items() if s.slot is not None
        ]

    def commit(self, chunk: Chunk) -> None:
        """Note that the model has run `chunk`."""
        sequence, start, end = chunk
        assert sequence.slot is not None
        self._cache.extend(sequence.slot, sequence.scope, sequence.tokens[start:end])
        sequence.computed = end
        sequence.first_output = max(sequence.first_output, end)
        self._clock += chunk.size

    def make_room(self) -> None:
        """Drop an idle prefix or, if there is none, send the youngest sequence back to wait."""
        if self._cache.evict():
            return
        assert len(self._running) > 1, "a lone sequence always fits"
        youngest = max(self._running, key=attrgetter("arrival"))
        self.remove(youngest)
        self._waiting = {youngest: None} | self._waiting
        self.preemptions += 1

    def _grant_prompts(self, grants: dict[Sequence, int], budget: int) -> None:
        prefilling = [sequence for sequence in self._running if sequence.gap > 1]
        admitting = len(self._running) < self._parallel
        newcomers = list(islice(self._waiting, LOOKAHEAD)) if admitting else []
        for sequence in sorted(prefilling + newcomers, key=self._deadline):
            if not budget:
                return
            if sequence.slot is None:
                if not admitting:
                    continue
                match = self._match(sequence)
                if leader := self._leader(sequence, match, prefilling):
                    sequence = leader  # The follower's turn goes to the work that it waits for.
                elif self._fits(sequence, match):
                    self._admit(sequence, match)
                    prefilling.append(sequence)
                else:
                    admitting = False  # or small requests would keep a large one out for ever
                    continue
            if sequence not in grants:
                grants[sequence] = min(sequence.gap, budget)
                budget -= grants[sequence]

    def _deadline(self, sequence: Sequence) -> int:
        """Orders prompts by what remains of them, shortest first, with ageing."""
        done = self._match(sequence).length if sequence.slot is None else sequence.computed
        return sequence.arrived_at + PATIENCE * (len(sequence.tokens) - done)

    def _match(self, sequence: Sequence) -> Match:
        return self._cache.match(sequence.scope, sequence.tokens, sequence.first_output)

    def _leader(self, sequence: Sequence, match: Match, others: list[Sequence]) -> Sequence | None:
        """Another sequence that is still computing much, or all, of what this one lacks."""
        if not self._cache.memory.rewinds:
            return None  # The leader would have moved past the fork before it could be joined.
        rest = sequence.first_output - match.length
        for other in others:
            if other.scope == sequence.scope:
                gain = min(common_length(other.tokens, sequence.tokens) - match.length, rest)
                if gain >= WORTH_WAITING or gain == rest > 0:
                    return other
        return None

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        if len(self._running) >= self._parallel:
            return False
        promised = self._cache.live_cells + sum(other.reserve for other in self._running)
        needed = sequence.reserve - self._cache.live_length(match)
        return promised + needed <= self._cache.memory.cells

    def _admit(self, sequence: Sequence, match: Match) -> None:
        del self._waiting[sequence]
        self._running.append(sequence)
        sequence.slot, sequence.computed = self._cache.acquire(match), match.length
        if sequence.reused is None:
            sequence.reused = match.length
