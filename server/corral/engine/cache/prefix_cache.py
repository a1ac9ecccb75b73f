"""The prefix cache: it hands out slots, and keeps finished ones until their room is needed."""

import uuid
from typing import NamedTuple, Protocol

from corral.engine.cache.operations import Clear, Offload, Operation, Share, Shift
from corral.engine.cache.radix import RadixTree, Tokens
from corral.engine.cache.state_store import Prefix
from corral.engine.sequence import Sequence

_KEPT_IDLE_SLOTS = 20
"""No prefix is evicted for a draft's branches unless more than this many are kept."""


class Memory(Protocol):
    """A KV memory in which slots share cells. `DecoderContext` is the real one."""

    cells: int
    slots: int

    @property
    def rewinds(self) -> bool:
        """Whether a slot can resume at any length. Sliding-window and recurrent ones cannot."""

    @property
    def shifts(self) -> bool:
        """Whether `shift` can drop cells from the midst of a slot."""

    @property
    def undo_limit(self) -> int | None:
        """How many tokens of the latest call `truncate` can take back. None means any number."""

    def can_resume(self, slot: int, position: int, beyond: int) -> bool:
        """Whether a slot that has `beyond` cells after `position` can continue from there."""

    def share(self, source: int, target: int, position: int) -> None: ...
    def clear(self, slot: int) -> None: ...
    def truncate(self, slot: int, position: int) -> None: ...
    def shift(self, slot: int, keep: int, discard: int) -> None: ...
    def save(self, slot: int) -> bytearray: ...
    def restore(self, slot: int, state: bytearray) -> bool: ...


class Match(NamedTuple):
    """The longest computed prefix that a sequence can start from, and a slot that holds it."""

    length: int = 0
    slot: int | None = None
    position: int = 0


class PrefixCache:
    """A slot is free, live (a sequence runs in it) or idle (it holds a prefix for later).

    The cache only keeps the books, and never changes the memory. It queues an operation for each
    change, and those must be applied, in order, before the memory is next computed on or saved.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.operations: list[Operation] = []
        self._tree = RadixTree()
        self._free = list(reversed(range(memory.slots)))
        self._live: set[int] = set()
        self._idle: dict[int, None] = {}
        """The idle slots, least recently used first."""
        self._callers = [""] * memory.slots
        self._unreusable: set[int] = set()
        self._shared_from: dict[int, int] = {}
        """For each target of a queued `Share`, the slot that has its cells in the memory now."""

    @property
    def used_cells(self) -> int:
        return self._tree.cells

    @property
    def free_cells(self) -> int:
        return self.memory.cells - self._tree.cells

    def live_cells(self, sharers: int = 1) -> int:
        """The cells that at least `sharers` live slots hold."""
        return self._tree.cells_of(self._live, sharers)

    def take_operations(self) -> list[Operation]:
        operations, self.operations = self.operations, []
        self._shared_from.clear()
        return operations

    def prefix(self, slot: int) -> Prefix:
        return Prefix(*self._tree.contents(slot), self._callers[slot])

    def idle_prefixes(self, scope: str) -> dict[int, Prefix]:
        """What each idle slot of a scope holds, shortest first."""
        slots = sorted(self._tree.slots_in(scope) & self._idle.keys(), key=self._tree.length)
        return {slot: self.prefix(slot) for slot in slots}

    def match(self, sequence: Sequence) -> Match:
        tree = self._tree
        for common, slots in tree.matches(sequence.scope, sequence.tokens, sequence.logits_from):
            length = sequence.without_partial_span(common)
            position = sequence.position(length)
            for slot in sorted(slots, key=tree.length) if length else ():
                # The books cannot say what a sliding window has lost, since any call may reuse its
                # old cells. So the memory is asked, which only looks a number up.
                holder = self._shared_from.get(slot, slot)
                if self.memory.can_resume(holder, position, beyond=tree.length(slot) - length):
                    return Match(length, slot, position)
        return Match()

    def match_length(self, sequence: Sequence) -> int:
        """The length of `match`, without the cost of choosing a slot where any would do."""
        if not self.memory.rewinds:
            return self.match(sequence).length
        found = self._tree.matches(sequence.scope, sequence.tokens, sequence.logits_from)
        return sequence.without_partial_span(found[0][0]) if found else 0

    def cells_outside(self, match: Match, slots: set[int]) -> int:
        """The cells that `slots` hold, less those that a sequence with this match would share."""
        shared = 0 if match.slot is None else self._tree.shared_length(match.slot, slots)
        return self._tree.cells_of(slots) - min(match.length, shared)

    def acquire(self, match: Match, caller: str = "") -> int:
        """Return a live slot that holds the match. Two slots must be free or idle."""
        slot = match.slot
        if slot in self._idle and self._tree.length(slot) == match.length:
            del self._idle[slot]
            if self.memory.rewinds:  # The slot is taken over, since it can still serve its prefix.
                self._live.add(slot)
                self._callers[slot] = caller
                return slot
            self._idle[slot] = None  # It stays as a checkpoint, now the most recently used.
        slot = self._fork(match, caller)
        self._live.add(slot)
        return slot

    def spare_slots(self, most: int) -> list[int]:
        """Up to `most` free slots, which may be used until the next plan and must be left empty."""
        while len(self._free) < most and len(self._idle) > _KEPT_IDLE_SLOTS:
            self.evict()
        return self._free[:most]

    def extend(self, slot: int, scope: str, tokens: Tokens) -> None:
        """Note that `tokens` have been computed or restored at the end of a live slot."""
        self._tree.extend(slot, scope, tokens)

    def checkpoint(self, slot: int, position: int) -> None:
        """Keep a live slot's present state in an idle one, for a memory that cannot rewind."""
        if self._free or self._idle:
            whole = Match(self._tree.length(slot), slot, position)
            self._idle[self._fork(whole, self._callers[slot])] = None

    def shift(self, slot: int, keep: int, discard: int) -> str | None:
        """Drop cells from the midst of a live slot, and return its new scope. None if it cannot."""
        if not self.memory.shifts:
            return None
        # Shifting moves a cell for every slot that shares it, so this one needs its own cells.
        while (shared := self._shared_length(slot)) > self.free_cells:
            if not self.evict():
                return None
        self.operations.append(Shift(slot, keep, discard, shares_cells=shared > 0))
        scope, (_, tokens) = uuid.uuid4().hex, self._tree.contents(slot)
        self._tree.remove(slot)
        self._tree.extend(slot, scope, tokens[:keep] + tokens[keep + discard :])
        self.forbid_reuse(slot)
        return scope

    def forbid_reuse(self, slot: int) -> None:
        """Have a live slot dropped on release, because its cells no longer match its tokens."""
        self._unreusable.add(slot)

    def release(self, slot: int) -> None:
        self._live.remove(slot)
        self._idle[slot] = None
        if slot in self._unreusable or not self._tree.length(slot):
            self._unreusable.discard(slot)
            self.drop(slot)

    def has_room(self, cells: int, replacing: int | None = None) -> bool:
        """Whether `cells` more would fit beside all live slots but `replacing`."""
        return self._tree.cells_of(self._live - {replacing}) + cells <= self.memory.cells

    def make_room(self, cells: int, replacing: int | None = None) -> bool:
        """Empty the live slot `replacing` and evict until `cells` are free, if that can suffice."""
        if not self.has_room(cells, replacing):
            return False
        if replacing is not None:
            self._clear(replacing)
        while self.free_cells < cells:
            self.evict()
        return True

    def evict(self, spare: int | None = None) -> bool:
        """Evict the least recent idle slot, except `spare`, of the caller that holds most."""
        held: dict[str, list[int]] = {}
        for slot in self._idle:
            if slot != spare:
                held.setdefault(self._callers[slot], []).append(slot)
        if not held:
            return False
        slot, *_ = max(held.values(), key=self._usage) if len(held) > 1 else held.popitem()[1]
        unshared = self._tree.length(slot) - self._shared_length(slot)
        self.operations.append(Offload(slot, self.prefix(slot), unshared))
        self.drop(slot)
        return True

    def drop(self, slot: int) -> None:
        """Free an idle slot without saving its state."""
        del self._idle[slot]
        self._clear(slot)
        self._free.append(slot)

    def _clear(self, slot: int) -> None:
        self.operations.append(Clear(slot))
        self._tree.remove(slot)

    def _fork(self, match: Match, caller: str) -> int:
        """Take a free slot, and have it share the match's cells."""
        if not self._free:
            self.evict(spare=match.slot)
        slot = self._free.pop()
        self._callers[slot] = caller
        if match.slot is not None:
            self.operations.append(Share(match.slot, slot, match.position))
            self._shared_from[slot] = self._shared_from.get(match.slot, match.slot)
            self._tree.share(match.slot, slot, match.length)
        return slot

    def _usage(self, slots: list[int]) -> float:
        """The fraction of the memory that `slots` take, in cells or in slots, whichever is more."""
        cells = self._tree.cells_of(set(slots))
        return max(cells / self.memory.cells, len(slots) / self.memory.slots)

    def _shared_length(self, slot: int) -> int:
        return self._tree.shared_length(slot, (self._live | self._idle.keys()) - {slot})
