"""Deciding whose tokens the model runs next. No model is needed to run or test it.

A sequence is its tokens and a count of those already in KV memory. Each step spends a budget
closing the gaps. Prefill in chunks, prefix reuse and resuming after preemption are all a gap.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from itertools import count, islice
from operator import attrgetter

from corral.engine.cache.prefix_cache import Match, PrefixCache
from corral.engine.cache.radix import common_length
from corral.engine.generate.adapter_turns import AdapterTurns
from corral.engine.sequence import Chunk, Sequence
from corral.engine.time_shares import TimeShares

WORTH_WAITING = 16
"""A sequence waits if another is about to compute at least this many of its tokens."""
PATIENCE = 8
"""A prompt lets shorter ones pass until the model has run this many times its length."""
TURN = 64
"""The fewest tokens that a key's last sequence generates before it makes way for another key."""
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
        self._waiting: dict[str, dict[Sequence, None]] = {}
        """By caller, oldest first."""
        self._running: list[Sequence] = []
        self._arrivals = count()
        self._clock = 0
        """Tokens run so far. Ageing by work, not by seconds, suits any speed of machine."""
        self._shares = TimeShares()
        self._turns = AdapterTurns(self._shares)

    @property
    def generating(self) -> int:
        """How many sequences wait only for their next token."""
        return sum(sequence.gap == 1 for sequence in self._running)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival, sequence.arrived_at = next(self._arrivals), self._clock
        self._waiting.setdefault(sequence.caller, {})[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Finish or cancel a sequence. What it computed stays in the cache."""
        if sequence.slot is None:
            self._stop_waiting(sequence)
            return
        self._running.remove(sequence)
        self._cache.release(sequence.slot)
        sequence.slot, sequence.computed = None, 0
        self._turns.leave(sequence, self._running)

    def pass_turn(self) -> None:
        """Let the next adapter set run, if another waits."""
        self._turns.pass_on(self._running)

    def plan(self, budget: int) -> list[Chunk]:
        """A token for every generating sequence, and about `budget` tokens of prompts."""
        callers = self._running_callers() | self._waiting.keys()
        while callers:
            resting = self._shares.ahead(callers)
            if chunks := self._plan(budget, resting):
                return chunks
            callers = resting  # The others have nothing that can run now.
        return []

    def is_ahead(self, caller: str) -> bool:
        """Whether a key has had more than its share of the time."""
        return caller in self._shares.ahead(self._running_callers() | {caller})

    def charge(self, spent: Mapping[str, float], *, single_token: bool = False) -> None:
        """Note the seconds that a step took for each key."""
        if single_token:
            self._shares.note_single_token(sum(spent.values()))
        self._shares.charge(spent, self._running_callers())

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
        if end == len(sequence.tokens):
            sequence.turn_left -= 1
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

    def _running_callers(self) -> set[str]:
        return {sequence.caller for sequence in self._running}

    def _plan(self, budget: int, resting: Set[str]) -> list[Chunk]:
        adapters = self._turns.current
        awake = [sequence for sequence in self._running if sequence.caller not in resting]
        grants = {s: 1 for s in awake if s.gap == 1 and s.adapters == adapters}
        self._grant_prompts(grants, budget, [s for s in awake if s.gap > 1], resting)
        chunks = [Chunk(s, s.computed, s.chunk_end(n)) for s, n in grants.items() if _runs(s)]
        while sum(chunk.size for chunk in chunks) > self._cache.free_cells:
            self._make_room()
            chunks = [chunk for chunk in chunks if _runs(chunk.sequence)]
        # Preemption may have taken all that was granted, or the whole of the current adapter set.
        disturbed = grants or adapters != self._turns.current
        return chunks or (self._plan(budget, resting) if disturbed else [])

    def _make_room(self) -> None:
        """Drop an idle prefix or, if there is none, preempt a sequence other than the oldest."""
        if self._cache.evict():
            return
        assert len(self._running) > 1, "a lone sequence always fits"
        cells = self._holdings(_cells)
        _, *younger = sorted(self._running, key=attrgetter("arrival"))
        self._preempt(max(younger, key=lambda s: (cells[s.caller], s.arrival)))

    def _holdings(self, measure: Callable[[Sequence], int]) -> Counter[str]:
        """How much of something each key's running sequences have."""
        held = Counter[str]()
        for sequence in self._running:
            held[sequence.caller] += measure(sequence)
        return held

    def _preempt(self, sequence: Sequence) -> None:
        self._send_back(sequence)
        self.preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._waiting[sequence.caller] = {sequence: None} | self._waiting.get(sequence.caller, {})

    def _stop_waiting(self, sequence: Sequence) -> None:
        del self._waiting[sequence.caller][sequence]
        if not self._waiting[sequence.caller]:
            del self._waiting[sequence.caller]

    def _grant_prompts(
        self,
        grants: dict[Sequence, int],
        budget: int,
        prefilling: list[Sequence],
        resting: Set[str],
    ) -> None:
        rewinds = self._cache.memory.rewinds
        blocked: set[str] = set()  # These keys have a newcomer that found no room.
        for sequence, is_newcomer in self._in_order(prefilling, resting):
            if budget <= 0 and rewinds:
                break  # Otherwise followers must still say where their leaders are to stop.
            if is_newcomer:
                held_back = self._held_back(sequence, blocked)
                if held_back and rewinds and all(other in grants for other in prefilling):
                    continue  # It cannot be admitted, and no prompt is left for it to help on.
                match = self._cache.match(sequence)
                if leader := self._follow(sequence, match, prefilling):
                    sequence = leader  # The follower's turn goes to the work that it waits for.
                elif not held_back and budget > 0 and self._make_way(sequence, match):
                    self._admit(sequence, match)
                    prefilling = [*filter(_runs, prefilling), sequence]
                else:
                    blocked.add(sequence.caller)
                    prefilling = [*filter(_runs, prefilling)]
            in_turn = _runs(sequence) and sequence.adapters == self._turns.current
            if budget > 0 and in_turn and sequence not in grants:
                grants[sequence] = sequence.chunk_end(budget) - sequence.computed
                budget -= grants[sequence]

    def _in_order(
        self, prefilling: list[Sequence], resting: Set[str]
    ) -> list[tuple[Sequence, bool]]:
        """The prompts to consider, and which of them wait. The key with fewest slots is first."""
        if not (prefilling or self._waiting):
            return []
        slots = Counter(map(attrgetter("caller"), self._running))
        prompts, has_slot = [*prefilling], len(self._running) < self._parallel
        for caller, waiting in self._waiting.items():
            may_enter = has_slot or not slots[caller] or slots[caller] + 1 < max(slots.values())
            if may_enter and caller not in resting:
                prompts += islice(waiting, LOOKAHEAD // len(self._waiting) or 1)
        prompts.sort(key=lambda sequence: (slots[sequence.caller], self._deadline(sequence)))
        return [(sequence, not _runs(sequence)) for sequence in prompts]

    def _held_back(self, newcomer: Sequence, blocked: Set[str]) -> bool:
        """Whether it waits behind a newcomer that found no room, which would otherwise starve.

        Another key passes while it stays within half of an equal share of the memory.
        """
        if not blocked or newcomer.caller in blocked:
            return bool(blocked)
        held = self._holdings(_cells)
        keys = len(held.keys() | self._waiting.keys())
        return 2 * keys * (held[newcomer.caller] + _cells(newcomer)) > self._cache.memory.cells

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

    def _make_way(self, newcomer: Sequence, match: Match) -> bool:
        """Whether it has cells and a slot, once other keys have given way."""
        while (lacking := self._lacking_cells(newcomer, match)) > 0:
            if not (
                self._preempt_for(newcomer, _cells)
                or self._end_a_turn(newcomer, match, _promised_cells, lacking)
            ):
                return False
        return (
            len(self._running) < self._parallel
            or self._preempt_for(newcomer, _slots)
            or self._end_a_turn(newcomer, match, _slots, 1)
        )

    def _lacking_cells(self, newcomer: Sequence, match: Match) -> int:
        promised = self._cache.live_cells + sum(other.reserve for other in self._running)
        needed = newcomer.reserve - self._cache.live_length(match)
        return promised + needed - self._cache.memory.cells

    def _preempt_for(self, newcomer: Sequence, measure: Callable[[Sequence], int]) -> bool:
        """Preempt the youngest of the largest holder, if that has more than the newcomer's would.

        A key keeps its last sequence, so that it always makes progress.
        """
        held, slots = self._holdings(measure), self._holdings(_slots)
        least = held[newcomer.caller] + measure(newcomer)
        victims = [s for s in self._running if held[s.caller] > least and slots[s.caller] > 1]
        if victims:
            self._preempt(max(victims, key=lambda s: (held[s.caller], s.arrival)))
        return bool(victims)

    def _end_a_turn(
        self, newcomer: Sequence, match: Match, measure: Callable[[Sequence], int], lacking: int
    ) -> bool:
        """For a key that runs nothing, preempt a sequence that has had its turn, if such suffice.

        The more there is to compute after the change, the longer a turn lasts.
        """
        if newcomer.caller in self._running_callers():
            return False
        unread = len(newcomer.tokens) - match.length
        over = [s for s in self._running if s.turn_left + (measure(s) + unread) // PATIENCE <= 0]
        if sum(map(measure, over)) < lacking:
            return False
        self._preempt(victim := min(over, key=attrgetter("turn_left")))
        victim.arrived_at = self._clock  # It goes behind the keys that have waited meanwhile.
        return True

    def _admit(self, sequence: Sequence, match: Match) -> None:
        self._recall(sequence, match)
        match = self._cache.match(sequence)
        self._stop_waiting(sequence)
        self._running.append(sequence)
        sequence.slot, sequence.computed = self._cache.acquire(match, sequence.caller), match.length
        sequence.turn_left = TURN + sequence.gap // PATIENCE
        if sequence.reused is None:
            sequence.reused = match.length
        self._turns.join(sequence)


def _runs(sequence: Sequence) -> bool:
    return sequence.slot is not None


def _cells(sequence: Sequence) -> int:
    return len(sequence.tokens)


def _promised_cells(sequence: Sequence) -> int:
    return sequence.computed + sequence.reserve


def _slots(_: Sequence) -> int:
    return 1
