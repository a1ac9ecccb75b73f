"""The prefix cache: hands out slots, and keeps finished ones until their room is needed."""

from typing import NamedTuple, Protocol

from corral.engine.radix import RadixTree, Tokens


class Memory(Protocol):
    """A KV memory in which slots share cells. `DecoderContext` is the real one."""

    cells: int
    slots: int

    @property
    def rewinds(self) -> bool: ...
    def can_resume(self, slot: int, position: int) -> bool: ...
    def share(self, source: int, target: int, length: int) -> None: ...
    def clear(self, slot: int) -> None: ...


class Match(NamedTuple):
    """The longest computed prefix that a sequence can start from."""

    length: int = 0
    slot: int | None = None


class PrefixCache:
    """A slot is free, live (a sequence runs in it) or idle (it holds a finished one)."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._tree = RadixTree()
        self._free = list(reversed(range(memory.slots)))
        self._live: set[int] = set()
        self._idle: dict[int, None] = {}
        """Least recently used first."""

    @property
    def used_cells(self) -> int:
        return self._tree.cells

    @property
    def free_cells(self) -> int:
        return self.memory.cells - self._tree.cells

    @property
    def live_cells(self) -> int:
        return self._tree.cells_of(self._live)

    def match(self, scope: str, tokens: Tokens, limit: int) -> Match:
        for length, owners in self._tree.matches(scope, tokens, limit):
            for slot in sorted(owners, key=self._tree.length):
                if self.memory.can_resume(slot, length):
                    return Match(length, slot)
        return Match()

    def live_length(self, match: Match) -> int:
        """How much of a match running sequences hold already, so that it takes no more room."""
        if match.slot is None:
            return 0
        return min(match.length, self._tree.shared_length(match.slot, self._live))

    def acquire(self, match: Match) -> int:
        """A live slot that holds the match. Two slots must be free or idle."""
        length, source = match
        if source in self._idle and self._tree.length(source) == length:
            del self._idle[source]
            if self.memory.rewinds:  # A longer slot serves every request that this one would.
                self._live.add(source)
                return source
            self._idle[source] = None
        if not self._free:
            self._drop(next(slot for slot in self._idle if slot != source))
        slot = self._free.pop()
        self._live.add(slot)
        if source is not None:
            self.memory.share(source, slot, length)
            self._tree.share(source, slot, length)
        return slot

    def extend(self, slot: int, scope: str, tokens: Tokens) -> None:
        """Note that the model has added `tokens` to a live slot."""
        self._tree.extend(slot, scope, tokens)

    def release(self, slot: int) -> None:
        self._live.remove(slot)
        self._idle[slot] = None

    def evict(self) -> bool:
        """Drop the least recently used idle slot, if there is one."""
        if not self._idle:
            return False
        self._drop(next(iter(self._idle)))
        return True

    def _drop(self, slot: int) -> None:
        del self._idle[slot]
        self.memory.clear(slot)
        self._tree.remove(slot)
        self._free.append(slot)
