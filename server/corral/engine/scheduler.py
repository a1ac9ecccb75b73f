"""Deciding whose tokens the model runs next. No model is needed to run or test it.

A sequence is its tokens and a count of those already in KV memory. Each step spends a budget
closing the gaps. Prefill in chunks, prefix reuse and resuming after preemption are all a gap.
"""

from collections.abc import Callable
from itertools import count, islice
from operator import attrgetter

from corral.engine.cache import Match, PrefixCache
from corral.engine.radix import common_length
from corral.engine.sequence import Chunk, Sequence
from corral.protocol import Adapters

WORTH_WAITING = 16
"""A sequence waits if another is about to compute at least this many of its tokens."""
PATIENCE = 8
"""A prompt lets shorter ones pass until the model has run this many times its length."""
LOOKAHEAD = 256
"""How far into the queue a step looks, so that its cost does not grow with the queue."""


class Scheduler:
    def __init__(
        self,
        cache: PrefixCache,
        parallel: int,
        recall: Callable[[Sequence, Match], None] = lambda sequence, match: None,
    ) -> None:
        """`recall` may bring a longer prefix than the match into the cache, at admission."""
        assert parallel < cache.memory.slots, "a newcomer needs a slot beside the one it reuses"
        self.preemptions = 0
        self._cache = cache
        self._parallel = parallel
        self._recall = recall
        self._waiting: dict[Sequence, None] = {}
        """Oldest first."""
        self._running: list[Sequence] = []
        self._arrivals = count()
        self._clock = 0
        """Tokens run so far. Ageing by work, not by seconds, suits any speed of machine."""
        self._turns: list[Adapters] = []
        """The running sequences' adapter sets. A step runs those of the first alone."""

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
            return
        self._running.remove(sequence)
        self._cache.release(sequence.slot)
        sequence.slot, sequence.computed = None, 0
        if all(other.adapters != sequence.adapters for other in self._running):
            self._turns.remove(sequence.adapters)

    def pass_turn(self) -> None:
        """Let the next adapter set run, if another waits."""
        self._turns = self._turns[1:] + self._turns[:1]

    def plan(self, budget: int) -> list[Chunk]:
        """A token for every generating sequence, and about `budget` tokens of prompts."""
        grants = {s: 1 for s in self._running if s.gap == 1 and s.adapters == self._turns[0]}
        self._grant_prompts(grants, budget)
        chunks = [Chunk(s, s.computed, s.chunk_end(size)) for s, size in grants.items()]
        while sum(chunk.size for chunk in chunks) > self._cache.free_cells:
            self._make_room()
            chunks = [chunk for chunk in chunks if chunk.sequence.slot is not None]
        return chunks or (self.plan(budget) if grants else [])

    def commit(self, chunk: Chunk) -> None:
        """Note that the model has run `chunk`."""
        sequence, start, end, _ = chunk
        assert sequence.slot is not None
        if start == end:
            return
        self._cache.extend(sequence.slot, sequence.scope, sequence.tokens[start:end])
        sequence.computed = end
        sequence.first_output = max(sequence.first_output, end)
        self._clock += chunk.size
        if end in sequence.boundaries and not self._cache.memory.rewinds:
            self._cache.checkpoint(sequence.slot, sequence.position(end))

    def settle_draft(self, sequence: Sequence, accepted: int) -> None:
        """Keep the cells of the drafted tokens that the sequence has taken, and free the rest."""
        assert sequence.slot is not None
        self.commit(Chunk(sequence, sequence.computed, sequence.computed + accepted))
        self._cache.memory.truncate(sequence.slot, sequence.position(sequence.computed))

    def slide(self, sequence: Sequence, keep: int, discard: int) -> None:
        """Drop tokens from the midst of a running sequence, in place or by computing it again."""
        assert sequence.slot is not None
        del sequence.tokens[keep : keep + discard]
        sequence.first_output -= discard
        sequence.boundaries.clear()
        if scope := self._cache.shift(sequence.slot, keep, discard):
            sequence.scope = scope
            sequence.computed -= discard
        else:
            self._send_back(sequence)

    def spoil(self, sequence: Sequence) -> None:
        """Note that a call failed part of the way, which leaves its slots in an unknown state."""
        assert sequence.slot is not None
        self._cache.spoil(sequence.slot)

    def _make_room(self) -> None:
        """Drop an idle prefix or, if there is none, send the youngest sequence back to wait."""
        if self._cache.evict():
            return
        assert len(self._running) > 1, "a lone sequence always fits"
        self._send_back(max(self._running, key=attrgetter("arrival")))
        self.preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._waiting = {sequence: None} | self._waiting

    def _grant_prompts(self, grants: dict[Sequence, int], budget: int) -> None:
        prefilling = [sequence for sequence in self._running if sequence.gap > 1]
        admitting = len(self._running) < self._parallel
        newcomers = list(islice(self._waiting, LOOKAHEAD)) if admitting else []
        for sequence in sorted(prefilling + newcomers, key=self._deadline):
            if budget <= 0 and self._cache.memory.rewinds:
                break  # Otherwise followers must still say where their leaders are to stop.
            if sequence.slot is None:
                if (
                    not admitting
                    and all(other in grants for other in prefilling)
                    and self._cache.memory.rewinds
                ):
                    break  # No turn is left to give or to lend.
                match = self._cache.match(sequence)
                if leader := self._follow(sequence, match, prefilling):
                    sequence = leader  # The follower's turn goes to the work that it waits for.
                elif admitting and budget > 0 and self._fits(sequence, match):
                    self._admit(sequence, match)
                    prefilling.append(sequence)
                else:
                    admitting = False  # or small requests would keep a large one out for ever
                    continue
            if budget > 0 and sequence not in grants and sequence.adapters == self._turns[0]:
                grants[sequence] = sequence.chunk_end(budget) - sequence.computed
                budget -= grants[sequence]

    def _deadline(self, sequence: Sequence) -> int:
        """Orders prompts by what remains of them, shortest first, with ageing."""
        done = self._cache.match_length(sequence) if sequence.slot is None else sequence.computed
        return sequence.arrived_at + PATIENCE * (len(sequence.tokens) - done)

    def _follow(self, sequence: Sequence, match: Match, others: list[Sequence]) -> Sequence | None:
        """Another sequence that is still computing much, or all, of what this one lacks."""
        for other in others:
            if other.scope != sequence.scope:
                continue
            common = common_length(other.tokens, sequence.tokens)
            fork = sequence.whole(min(common, sequence.first_output))
            gain = fork - match.length
            worthwhile = gain >= WORTH_WAITING or (gain > 0 and fork == sequence.first_output)
            if worthwhile and other.computed < fork:
                if not self._cache.memory.rewinds:
                    other.boundaries.add(fork)
                return other
        return None

    def _fits(self, sequence: Sequence, match: Match) -> bool:
        if len(self._running) >= self._parallel:
            return False
        promised = self._cache.live_cells + sum(other.reserve for other in self._running)
        needed = sequence.reserve - self._cache.live_length(match)
        return promised + needed <= self._cache.memory.cells

    def _admit(self, sequence: Sequence, match: Match) -> None:
        self._recall(sequence, match)
        match = self._cache.match(sequence)
        del self._waiting[sequence]
        self._running.append(sequence)
        sequence.slot, sequence.computed = self._cache.acquire(match), match.length
        if sequence.reused is None:
            sequence.reused = match.length
        if sequence.adapters not in self._turns:
            self._turns.append(sequence.adapters)
