"""The prefix cache: hands out slots, and keeps finished ones until their room is needed."""

import uuid
from collections.abc import Callable
from typing import NamedTuple, Protocol

from corral.engine.cache.radix import RadixTree, Tokens
from corral.engine.sequence import Sequence


class Memory(Protocol):
    """A KV memory in which slots share cells. `DecoderContext` is the real one."""

    cells: int
    slots: int

    @property
    def rewinds(self) -> bool: ...
    @property
    def shifts(self) -> bool: ...
    @property
    def undo_limit(self) -> int | None: ...
    def can_resume(self, slot: int, position: int, beyond: int) -> bool: ...
    def share(self, source: int, target: int, position: int) -> None: ...
    def clear(self, slot: int) -> None: ...
    def truncate(self, slot: int, position: int) -> None: ...
    def shift(self, slot: int, keep: int, discard: int) -> None: ...
    def save(self, slot: int) -> bytearray: ...
    def restore(self, slot: int, state: bytearray) -> bool: ...


class Match(NamedTuple):
    """The longest computed prefix that a sequence can start from."""

    length: int = 0
    slot: int | None = None
    position: int = 0


class PrefixCache:
    """A slot is free, live (a sequence runs in it) or idle (it holds a prefix for later)."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.before_eviction: Callable[[int], None] = lambda slot: None
        self._tree = RadixTree()
        self._free = list(reversed(range(memory.slots)))
        self._live: set[int] = set()
        self._idle: dict[int, None] = {}
        """Least recently used first."""
        self._callers = [""] * memory.slots
        """For each slot, the key whose request last filled it."""
        self._spoilt: set[int] = set()
        """Live slots whose cells are not what their tokens would give, and so are not kept."""

    @property
    def used_cells(self) -> int:
        return self._tree.cells

    @property
    def free_cells(self) -> int:
        return self.memory.cells - self._tree.cells

    @property
    def live_cells(self) -> int:
        return self._tree.cells_of(self._live)

    @property
    def shared_cells(self) -> int:
        return self._tree.cells_of(self._live, least=2)

    def contents(self, slot: int) -> tuple[str, Tokens]:
        """A slot's scope and tokens."""
        return self._tree.contents(slot)

    def caller(self, slot: int) -> str:
        return self._callers[slot]

    def length(self, slot: int) -> int:
        return self._tree.length(slot)

    def holders(self, scope: str, tokens: Tokens) -> list[int]:
        """The idle slots that hold all of `tokens`, shortest first."""
        matches = self._tree.matches(scope, tokens, len(tokens))
        slots = {slot for length, owners in matches if length == len(tokens) for slot in owners}
        return sorted(slots & self._idle.keys(), key=self._tree.length)

    def match(self, sequence: Sequence) -> Match:
        tree = self._tree
        for common, owners in tree.matches(sequence.scope, sequence.tokens, sequence.first_output):
            length = sequence.whole(common)
            position = sequence.position(length)
            for slot in sorted(owners, key=tree.length) if length else ():
                if self.memory.can_resume(slot, position, beyond=tree.length(slot) - length):
                    return Match(length, slot, position)
        return Match()

    def match_length(self, sequence: Sequence) -> int:
        """Cheaper than `match` where any slot would do, since many may hold the same prefix."""
        if not self.memory.rewinds:
            return self.match(sequence).length
        found = self._tree.matches(sequence.scope, sequence.tokens, sequence.first_output)
        return sequence.whole(found[0][0]) if found else 0

    def live_length(self, match: Match) -> int:
        """How much of a match running sequences hold already, so that it takes no more room."""
        if match.slot is None:
            return 0
        return min(match.length, self._tree.shared_length(match.slot, self._live))

    def acquire(self, match: Match, caller: str = "") -> int:
        """A live slot that holds the match. Two slots must be free or idle."""
        source = match.slot
        if source in self._idle and self._tree.length(source) == match.length:
            del self._idle[source]
            if self.memory.rewinds:  # A longer slot serves every request that this one would.
                self._live.add(source)
                self._callers[source] = caller
                return source
            self._idle[source] = None
        slot = self._copy(match, caller)
        self._live.add(slot)
        return slot

    def extend(self, slot: int, scope: str, tokens: Tokens) -> None:
        """Note that the model has added `tokens` to a live slot."""
        self._tree.extend(slot, scope, tokens)

    def checkpoint(self, slot: int, position: int) -> None:
        """Keep a live slot's present state, which its memory could not come back to."""
        if self._free or self._idle:
            whole = Match(self._tree.length(slot), slot, position)
            self._idle[self._copy(whole, self._callers[slot])] = None

    def adopt(self, scope: str, tokens: Tokens, state: bytearray, caller: str) -> bool:
        """Put a saved state in an idle slot, if running sequences leave room for it."""
        if self.live_cells + len(tokens) > self.memory.cells:
            return False
        while self.free_cells < len(tokens) or not self._free:
            self.evict()
        slot = self._free.pop()
        if not self.memory.restore(slot, state):
            self._free.append(slot)
            return False
        self._tree.extend(slot, scope, tokens)
        self._idle[slot], self._callers[slot] = None, caller
        return True

    def shift(self, slot: int, keep: int, discard: int) -> str | None:
        """Drop cells from the midst of a live slot, and return its new scope. None if it cannot."""
        if not self.memory.shifts:
            return None
        # Shifting moves a cell for all of its owners, so the slot first needs cells of its own.
        while (shared := self._shared_length(slot)) > self.free_cells:
            if not self.evict():
                return None
        if shared and not self.memory.restore(slot, self.memory.save(slot)):
            raise AssertionError("a state that was just saved, and has room, did not restore")
        self.memory.shift(slot, keep, discard)
        scope, (_, tokens) = uuid.uuid4().hex, self._tree.contents(slot)
        self._tree.remove(slot)
        self._tree.extend(slot, scope, tokens[:keep] + tokens[keep + discard :])
        self.spoil(slot)
        return scope

    def private_length(self, slot: int) -> int:
        """The cells that dropping a slot would free."""
        return self._tree.length(slot) - self._shared_length(slot)

    def spoil(self, slot: int) -> None:
        self._spoilt.add(slot)

    def forget(self, scope: str, tokens: Tokens) -> None:
        """Drop the idle slots that hold all of `tokens`, or nothing but a start of them."""
        for length, owners in self._tree.matches(scope, tokens, len(tokens)):
            for slot in owners & self._idle.keys():
                if length in (len(tokens), self._tree.length(slot)):
                    self.drop(slot)

    def forget_scope(self, scope: str) -> None:
        for slot in self._tree.slots_in(scope) & self._idle.keys():
            self.drop(slot)

    def release(self, slot: int) -> None:
        self._live.remove(slot)
        self._idle[slot] = None
        if slot in self._spoilt or not self._tree.length(slot):
            self._spoilt.discard(slot)
            self.drop(slot)

    def evict(self, spare: int | None = None) -> bool:
        """Drop an idle slot but `spare`, if there is one: the largest holder's least recent."""
        held: dict[str, list[int]] = {}
        for slot in self._idle:
            if slot != spare:
                held.setdefault(self._callers[slot], []).append(slot)
        if not held:
            return False
        slot, *_ = max(held.values(), key=self._share) if len(held) > 1 else held.popitem()[1]
        self.before_eviction(slot)
        self.drop(slot)
        return True

    def drop(self, slot: int) -> None:
        del self._idle[slot]
        self.memory.clear(slot)
        self._tree.remove(slot)
        self._free.append(slot)

    def _share(self, slots: list[int]) -> float:
        """How much of the memory some slots take, in cells or in slots, whichever is more."""
        cells = self._tree.cells_of(set(slots))
        return max(cells / self.memory.cells, len(slots) / self.memory.slots)

    def _copy(self, match: Match, caller: str) -> int:
        if not self._free:
            self.evict(spare=match.slot)
        slot = self._free.pop()
        self._callers[slot] = caller
        if match.slot is not None:
            self.memory.share(match.slot, slot, match.position)
            self._tree.share(match.slot, slot, match.length)
        return slot

    def _shared_length(self, slot: int) -> int:
        return self._tree.shared_length(slot, (self._live | self._idle.keys()) - {slot})
