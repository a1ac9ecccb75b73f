"""Deciding whose tokens the model runs next. The result is plain data, which the step acts on.

A sequence is its tokens and a count of those already in KV memory. Each step spends a budget
closing the gaps. Chunked prefill, prefix reuse and resuming after preemption are all a gap.
`policy` holds the rules for order, admission and preemption, and `TimeShares` those for time.

Background sequences stand still while an interactive prompt is read, and give up their slots and
cells to it.
"""

import math
import time
from collections.abc import Callable, Container, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

from corral.engine.cache.operations import Operation, Restore, Truncate
from corral.engine.cache.prefix_cache import Match, PrefixCache
from corral.engine.generate import policy
from corral.engine.generate.adapter_turns import AdapterTurns
from corral.engine.sequence import Chunk, Sequence
from corral.engine.time_shares import TimeShares
from corral.protocol.background import is_background


class Plan(NamedTuple):
    """What a step does: apply the operations to the KV memory, in order, then run the chunks."""

    operations: list[Operation]
    chunks: list[Chunk]


@dataclass(slots=True)
class _Round:
    """One pass over the sequences that want prefill. A newcomer is one that has no slot yet."""

    budget: int
    grants: dict[Sequence, int]
    """The tokens that each sequence is to run."""
    prefilling: list[Sequence]
    paused: Container[Sequence]
    may_preempt: bool
    blocked: set[str] = field(default_factory=set)
    """The callers that have had a sequence turned away for lack of room."""


class Scheduler:
    def __init__(
        self, cache: PrefixCache, parallel: int, now: Callable[[], float] = time.monotonic
    ) -> None:
        assert parallel < cache.memory.slots, "a newcomer needs a slot beside the one it reuses"
        self.preemptions = 0
        self._cache = cache
        self._parallel = parallel
        self._now = now
        self._waiting: dict[str, dict[Sequence, None]] = {}
        """Each caller's queue, oldest first."""
        self._running: list[Sequence] = []
        self._arrivals = count()
        self._clock = 0
        """The tokens run so far. Prompts age by work, not by seconds, to suit any machine."""
        self._shares = TimeShares()
        self._adapter_turns = AdapterTurns(self._shares)
        self._interactive_at = -math.inf
        """When the engine last worked for an interactive caller."""

    @property
    def decoding(self) -> bool:
        return any(sequence.gap == 1 for sequence in self._running)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival_order, sequence.queued_at = next(self._arrivals), self._clock
        self._waiting.setdefault(sequence.caller, {})[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of its queue or its slot. What it computed stays in the cache."""
        if sequence.slot is None:
            del self._waiting[sequence.caller][sequence]
            if not self._waiting[sequence.caller]:
                del self._waiting[sequence.caller]
        else:
            self._running.remove(sequence)
            self._cache.release(sequence.slot)
            sequence.slot, sequence.computed = None, 0
            self._adapter_turns.leave(sequence, self._running)

    def plan(self, budget: int, paused: Container[Sequence] = ()) -> Plan:
        """Plan a token for each sequence in decode, and about `budget` tokens of prefill.

        The `paused` sequences, which wait for a stored state, keep their slots but get no tokens.
        """
        callers = self._running_callers() | self._waiting.keys()
        held_back = policy.held_back(self._running, self._waiting.keys())
        if not held_back and any(map(is_background, callers)):
            budget = policy.background_budget(budget, self._now() - self._interactive_at)
        resting = self._shares.resting(callers - held_back)
        while not (chunks := self._plan_chunks(budget, resting | held_back, paused)) and resting:
            # No other caller can run, so plan again with the resting ones that owe least awake.
            resting = self._shares.resting(resting)
        return Plan(self._cache.take_operations(), chunks)

    def mark_computed(self, chunk: Chunk) -> None:
        sequence, start, end, *_ = chunk
        assert sequence.slot is not None
        self._cache.extend(sequence.slot, sequence.scope, sequence.tokens[start:end])
        if sequence.reused is None:
            sequence.reused = start
        sequence.computed = end
        sequence.logits_from = max(sequence.logits_from, end)
        self._clock += end - start
        if end == len(sequence.tokens):
            sequence.steps_left -= 1
        if end in sequence.boundaries and not self._cache.memory.rewinds:
            self._cache.checkpoint(sequence.slot, sequence.position(end))

    def accept_draft(self, sequence: Sequence, accepted: int) -> None:
        """Keep the cells of a draft's first `accepted` tokens, and free those of the rest."""
        assert sequence.slot is not None
        if accepted:
            self.mark_computed(Chunk(sequence, sequence.computed, sequence.computed + accepted))
        self._cache.operations.append(Truncate(sequence.slot, sequence.position(sequence.computed)))

    def rematch(self, sequence: Sequence) -> None:
        """Start a sequence from the longest prefix that the cache has for it, in a new slot."""
        if sequence.slot is not None:
            self._cache.release(sequence.slot)
        match = self._cache.match(sequence)
        sequence.slot, sequence.computed = self._cache.acquire(match, sequence.caller), match.length
        sequence.steps_left = policy.time_slice(sequence)

    def slide(self, sequence: Sequence, keep: int, discard: int) -> None:
        """Drop tokens from the midst of a running sequence, in place or by computing it again."""
        assert sequence.slot is not None
        del sequence.tokens[keep : keep + discard]
        sequence.logits_from -= discard
        sequence.boundaries.clear()
        if scope := self._cache.shift(sequence.slot, keep, discard):
            sequence.scope = scope
            sequence.computed -= discard
        else:
            self._requeue(sequence)

    def rotate_adapters(self) -> None:
        self._adapter_turns.rotate(self._running)

    def must_rest(self, caller: str) -> bool:
        """Whether a caller has had more than its share of the time."""
        return caller in self._shares.resting(self._running_callers() | {caller})

    def charge(self, spent: Mapping[str, float], *, single_token: bool = False) -> None:
        """Note the seconds that a step took for each caller."""
        self._shares.charge(spent, self._running_callers(), single_token=single_token)
        if not all(map(is_background, spent)):
            self._interactive_at = self._now()

    def _running_callers(self) -> set[str]:
        return {sequence.caller for sequence in self._running}

    def _plan_chunks(
        self, budget: int, resting: Set[str], paused: Container[Sequence], may_preempt: bool = True
    ) -> list[Chunk]:
        adapters = self._adapter_turns.current
        awake = [sequence for sequence in self._running if sequence.caller not in resting]
        grants = {s: 1 for s in awake if s.gap == 1 and s.adapters == adapters}
        if (prefilling := [s for s in awake if s.gap > 1]) or self._waiting:
            self._share_budget(_Round(budget, grants, prefilling, paused, may_preempt), resting)
        if not grants:
            self._end_background_adapter_turn()
        chunks = [Chunk(s, s.computed, s.chunk_end(n)) for s, n in grants.items() if s.running]
        while sum(chunk.size for chunk in chunks) > self._cache.free_cells:
            if not self._cache.evict():
                self._preempt(policy.victim_when_full(self._running))
                chunks = [chunk for chunk in chunks if chunk.sequence.running]
        if not chunks and (grants or adapters != self._adapter_turns.current):
            # Preemption took all that was granted, or the whole adapter set, so others can run.
            # Newcomers do not preempt again, or a victim could be admitted and preempted for ever.
            return self._plan_chunks(budget, resting, paused, may_preempt=False)
        return chunks

    def _end_background_adapter_turn(self) -> None:
        """Switch at once to an interactive sequence's adapters, if none has the current ones."""
        interactive = [sequence for sequence in self._running if not sequence.background]
        current = self._adapter_turns.current
        if interactive and all(sequence.adapters != current for sequence in interactive):
            self._adapter_turns.rotate(interactive)

    def _share_budget(self, round_: _Round, resting: Set[str]) -> None:
        """Grant prefill in the policy's order, and admit waiting sequences as their turns come."""
        order = policy.prefill_order(
            round_.prefilling, self._waiting, resting, self._running, self._parallel, self._cache
        )
        newcomers = {sequence for sequence in order if not sequence.running}
        for sequence in order:
            if round_.budget > 0:
                is_new = sequence in newcomers
                self._grant(self._follow_or_admit(sequence, round_) if is_new else sequence, round_)
            elif self._cache.memory.rewinds:
                break
            elif sequence in newcomers:
                # The budget is spent, but a leader must not pass a fork without a checkpoint.
                match = self._cache.match(sequence)
                if found := policy.find_leader(sequence, match, round_.prefilling):
                    leader, fork = found
                    leader.boundaries.add(fork)

    def _grant(self, sequence: Sequence, round_: _Round) -> None:
        can_run = sequence.running and sequence.adapters == self._adapter_turns.current
        if can_run and sequence not in round_.grants and sequence not in round_.paused:
            round_.grants[sequence] = sequence.chunk_end(round_.budget) - sequence.computed
            round_.budget -= round_.grants[sequence]

    def _follow_or_admit(self, newcomer: Sequence, round_: _Round) -> Sequence:
        """Return who gets a newcomer's turn at the budget: its leader, or else the newcomer."""
        memory = self._cache.memory
        may_enter = not round_.blocked or policy.may_overtake(
            newcomer, round_.blocked, self._waiting.keys(), self._running, memory.cells
        )
        if not may_enter and memory.rewinds and all(s in round_.grants for s in round_.prefilling):
            return newcomer  # Every possible leader has its grant, so matching would be wasted.
        match = self._cache.match(newcomer)
        if found := policy.find_leader(newcomer, match, round_.prefilling):
            leader, fork = found
            if not memory.rewinds:
                leader.boundaries.add(fork)  # The leader will leave a checkpoint there.
            return leader
        if may_enter and self._make_way(newcomer, match, round_.may_preempt):
            self._admit(newcomer)
        else:
            round_.blocked.add(newcomer.caller)
        round_.prefilling = [s for s in (*round_.prefilling, newcomer) if s.running]
        return newcomer

    def _make_way(self, newcomer: Sequence, match: Match, may_preempt: bool) -> bool:
        """Return whether a newcomer fits. Nobody is preempted unless that makes it fit."""
        has_cells = partial(policy.has_cells, newcomer, match, cache=self._cache)
        for usage, fits in (policy.cells_used, has_cells), (policy.slots_used, self._has_slot):
            if fits(self._running):
                continue
            peers = [
                s for s in self._running if may_preempt and s.background == newcomer.background
            ]
            background = policy.victims_in_background(newcomer, self._running)
            over_share = policy.victims_over_share(newcomer, peers, usage)
            out_of_time = policy.victims_out_of_time(newcomer, match, peers, usage)
            victims = dict.fromkeys(background + over_share + out_of_time)
            if not (victims and fits([s for s in self._running if s not in victims])):
                return False
            for victim in victims:
                self._preempt(victim)
                if victim not in background + over_share:  # It has had its turn, so it goes last.
                    victim.queued_at = self._clock
                if fits(self._running):
                    break
        return True

    def _has_slot(self, running: list[Sequence]) -> bool:
        return len(running) < self._parallel

    def _admit(self, newcomer: Sequence) -> None:
        # The restore is queued first, since what `rematch` evicts could push its state out of RAM.
        self._cache.operations.append(Restore(newcomer))
        self.remove(newcomer)
        self._running.append(newcomer)
        self.rematch(newcomer)
        self._adapter_turns.join(newcomer)

    def _preempt(self, sequence: Sequence) -> None:
        self._requeue(sequence)
        self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Put a running sequence first in its caller's queue. Its cells stay until evicted."""
        self.remove(sequence)
        self._waiting[sequence.caller] = {sequence: None} | self._waiting.get(sequence.caller, {})
