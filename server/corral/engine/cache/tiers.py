"""Moving prefixes between the KV memory and the shelves."""

from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.prefix_cache import Match, PrefixCache
from corral.engine.cache.state_store import RamStateStore, Saved, StateStore
from corral.engine.sequence import Sequence

WORTH_MOVING = 64
"""Tokens. Fewer are computed again about as fast."""
WORTH_WRITING = 256


class Tiers:
    def __init__(
        self,
        cache: PrefixCache,
        host: RamStateStore | None,
        disk: DiskStateStore | None,
        *,
        crowded: bool,
    ) -> None:
        """`crowded` says that attention pays for every cell, the idle ones too."""
        self._crowded = crowded
        self.disk = disk
        self._shelves: list[StateStore] = [shelf for shelf in (host, disk) if shelf]
        self._cache = cache
        self._host = host
        self._rewinds = cache.memory.rewinds
        if host:
            cache.before_eviction = self._park

    def recall(self, sequence: Sequence, match: Match) -> None:
        """Bring back a saved prefix that is well longer than `match`."""
        wanted = Saved(sequence.scope, sequence.tokens)
        found = [
            (*shelf.best(wanted, sequence.first_output, rewinds=self._rewinds), shelf)
            for shelf in self._shelves
        ]
        for length, entry, shelf in sorted(found, key=lambda each: -each[0]):
            # All of an entry is read, however little of it matches.
            if entry and length - match.length >= max(WORTH_MOVING, len(entry.tokens) // 32):
                state = shelf.read(entry)
                if state and self._cache.adopt(entry.scope, entry.tokens, state, sequence.caller):
                    return

    def find(self, wanted: Saved) -> tuple[Saved, bytearray] | None:
        """A state that holds all of `wanted`, from wherever it is."""
        for slot in self._cache.holders(wanted.scope, wanted.tokens):
            return Saved(*self._cache.contents(slot)), self._cache.memory.save(slot)
        for shelf in self._shelves:
            for entry in shelf.entries():
                if wanted.starts(entry) and (state := shelf.read(entry)):
                    return entry, state
        return None

    def forget(self, unwanted: Saved) -> None:
        """Drop every state that holds all of `unwanted`, or nothing but a start of it."""
        self._cache.forget(unwanted.scope, unwanted.tokens)
        for shelf in self._shelves:
            for entry in shelf.entries():
                if entry.starts(unwanted) or unwanted.starts(entry):
                    shelf.discard(entry)

    def forget_scope(self, scope: str) -> None:
        """Drop the states of a scope that no request can have again. None of them is on disk."""
        self._cache.forget_scope(scope)
        if self._host:
            for entry in self._host.entries():
                if entry.scope == scope:
                    self._host.discard(entry)

    def reached_boundary(self, sequence: Sequence) -> None:
        if self.disk and sequence.slot is not None:
            # A long chat is written again each time that it has grown by an eighth.
            self._shelve(self.disk, sequence.slot, max(WORTH_WRITING, sequence.computed // 8))

    def clear_idle(self) -> None:
        """Keep idle cells few, where every step pays for them."""
        cache = self._cache
        while self._crowded and cache.used_cells > 1.25 * cache.live_cells + 2 * WORTH_MOVING:
            cache.evict()

    def _park(self, slot: int) -> None:
        assert self._host is not None
        # All of a state is copied, though other slots may go on holding most of it.
        least = max(WORTH_MOVING, self._cache.length(slot) // 8)
        if not self._rewinds:  # A longer slot holds a checkpoint's cells, but cannot stand for it.
            self._shelve(self._host, slot, least)
        elif self._cache.private_length(slot) >= least:
            self._shelve(self._host, slot, WORTH_MOVING)

    def _shelve(self, shelf: StateStore, slot: int, least_gain: int) -> None:
        entry = Saved(*self._cache.contents(slot), self._cache.caller(slot))
        size = len(entry.tokens)
        held, holder = shelf.best(entry, size, rewinds=self._rewinds)
        if holder and size - held < least_gain and shelf.refresh(holder):
            return
        if size >= least_gain:
            outgrown = [old for old in shelf.entries() if self._rewinds and old.starts(entry)]
            shelf.put(entry, self._cache.memory.save(slot), outgrown)
