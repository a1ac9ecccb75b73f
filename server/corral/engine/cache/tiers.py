"""Applying the prefix cache's operations, and moving states between KV memory, RAM and disk."""

from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from corral.engine.cache import operations as op
from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.prefix_cache import Match, PrefixCache
from corral.engine.cache.state_file import Unusable
from corral.engine.cache.state_store import Prefix, RamStateStore, StateStore
from corral.engine.sequence import Sequence
from corral.errors import InvalidRequest

_MIN_MOVED_TOKENS = 64
"""Fewer tokens are computed again about as fast as their state is moved."""
_MIN_WRITTEN_TOKENS = 256
_READ_WAIT_SECONDS = 0.002


@dataclass
class Tiers:
    cache: PrefixCache
    ram: RamStateStore | None
    disk: DiskStateStore | None
    crowded: bool = field(kw_only=True)
    """Whether attention reads every cell, so that idle ones slow each step."""

    def __post_init__(self) -> None:
        self.restoring: dict[Sequence, tuple[Prefix, Future[bytearray | None]]] = {}
        """The sequences that wait for a stored state, each with the read that is under way."""
        self._stores: list[StateStore] = [store for store in (self.ram, self.disk) if store]
        self._memory = self.cache.memory

    def apply(self, operations: list[op.Operation]) -> None:
        memory = self._memory
        for operation in operations:
            match operation:
                case op.Share(source, target, position):
                    memory.share(source, target, position)
                case op.Truncate(slot, position):
                    memory.truncate(slot, position)
                case op.Clear(slot):
                    memory.clear(slot)
                case op.Shift(slot, keep, discard, shares_cells):
                    # Restoring a slot's own state gives it cells that no other slot shares.
                    if shares_cells and not memory.restore(slot, memory.save(slot)):
                        raise AssertionError("a state that was just saved did not restore")
                    memory.shift(slot, keep, discard)
                case op.Offload():
                    self._offload(*operation)
                case op.Restore(sequence):
                    self._begin_restore(sequence)

    def flush(self) -> None:
        """Apply the operations that the cache has queued since the last plan."""
        if self.cache.operations:
            self.apply(self.cache.take_operations())

    def finish_restores(self) -> Iterator[Sequence]:
        """Load each state that has been read into its sequence's slot, and yield the sequence.

        The slot then holds the stored prefix, or less if loading failed, so it needs a new match.
        """
        for sequence, (entry, read) in list(self.restoring.items()):
            if not read.done():
                continue
            del self.restoring[sequence]
            if not (state := read.result()):
                self._begin_restore(sequence)  # The entry is gone now, so the next best is tried.
            elif sequence.slot is not None:
                self._load(sequence.slot, entry, state)
                yield sequence

    def wait_for_a_read(self) -> None:
        """Wait only briefly, because new jobs and cancellations wait for the step to end."""
        wait([read for _, read in self.restoring.values()], _READ_WAIT_SECONDS, FIRST_COMPLETED)

    def cancel_restore(self, sequence: Sequence) -> None:
        if sequence in self.restoring:
            self.restoring.pop(sequence)[1].cancel()

    def adopt(self, prefix: Prefix, state: bytearray, caller: str) -> None:
        """Load a state into an idle slot, or raise the reason why that cannot be done."""
        if not self.cache.has_room(len(prefix.tokens)):
            raise InvalidRequest(f"The KV memory has no room for {len(prefix.tokens)} more tokens.")
        slot = self.cache.acquire(Match(), caller)
        loaded = self._load(slot, prefix, state)
        self.cache.release(slot)
        if not loaded:
            raise Unusable("llama.cpp rejected its state")

    def find(self, wanted: Prefix) -> Iterable[tuple[Prefix, bytearray]]:
        """States that hold all of `wanted`. A stored one is read by the thread that iterates."""
        self.flush()
        for slot, prefix in self.cache.idle_prefixes(wanted.scope).items():
            if prefix.extends(wanted):
                return [(prefix, self._memory.save(slot))]
        found = [(store, e) for store in self._stores for e in store.entries() if e.extends(wanted)]
        return ((entry, state) for store, entry in found if (state := store.read(entry).result()))

    def forget(self, scope: str, tokens: Iterable[int] = ()) -> None:
        """Drop every state of a scope that starts with `tokens`, or that they start with."""
        unwanted = Prefix(scope, array("i", tokens))

        def related(prefix: Prefix) -> bool:
            return prefix.extends(unwanted) or unwanted.extends(prefix)

        for slot, prefix in self.cache.idle_prefixes(scope).items():
            if related(prefix):
                self.cache.drop(slot)
        self.flush()  # A queued `Offload` would otherwise store such a state afterwards.
        for store in self._stores:
            for entry in filter(related, store.entries()):
                store.discard(entry)
        for sequence in [s for s, (entry, _) in self.restoring.items() if related(entry)]:
            self.cancel_restore(sequence)

    def save_to_disk(self, sequence: Sequence) -> None:
        if self.disk and sequence.slot is not None:
            self.flush()
            # A long chat is written again each time that it has grown by an eighth.
            min_gain = max(_MIN_WRITTEN_TOKENS, sequence.computed // 8)
            self._save(self.disk, sequence.slot, self.cache.prefix(sequence.slot), min_gain)

    def evict_if_crowded(self) -> None:
        cache, slack = self.cache, 2 * _MIN_MOVED_TOKENS
        while self.crowded and cache.used_cells > 1.25 * cache.live_cells() + slack:
            cache.evict()

    def _begin_restore(self, sequence: Sequence) -> None:
        self.cancel_restore(sequence)  # A read may be left from before a preemption.
        if not sequence.running:
            return
        wanted = Prefix(sequence.scope, sequence.tokens[: sequence.logits_from])
        rewinds = self._memory.rewinds
        found = [(*hit, store) for store in self._stores for hit in store.matches(wanted, rewinds)]
        for length, entry, store in sorted(found, key=lambda each: -each[0]):
            repays = _repays_reading(entry, gain=length - sequence.computed)
            if repays and self.cache.has_room(len(entry.tokens), replacing=sequence.slot):
                self.restoring[sequence] = entry, store.read(entry)
                return

    def _load(self, slot: int, prefix: Prefix, state: bytearray) -> bool:
        """Replace what a live slot holds. A failure leaves the slot as it was, or empty."""
        if not self.cache.make_room(len(prefix.tokens), replacing=slot):
            return False
        self.flush()
        if loaded := self._memory.restore(slot, state):
            self.cache.extend(slot, prefix.scope, prefix.tokens)
        else:  # Every prompt that matches the state would otherwise read it again.
            for store in self._stores:
                store.discard(prefix)
        return loaded

    def _offload(self, slot: int, prefix: Prefix, unshared_cells: int) -> None:
        if not self.ram:
            return
        # All of a state is copied, so it must add a fair part to what is kept elsewhere.
        min_gain = max(_MIN_MOVED_TOKENS, len(prefix.tokens) // 8)
        if not self._memory.rewinds:  # A longer slot cannot replace this one, whatever they share.
            self._save(self.ram, slot, prefix, min_gain)
        elif unshared_cells >= min_gain:
            self._save(self.ram, slot, prefix, _MIN_MOVED_TOKENS)

    def _save(self, store: StateStore, slot: int, prefix: Prefix, min_gain: int) -> None:
        """Store a slot's state, if that adds `min_gain` tokens to what the store can supply."""
        size, rewinds = len(prefix.tokens), self._memory.rewinds
        outgrown = []
        for length, entry in store.matches(prefix, rewinds):
            if size - length < min_gain and _repays_reading(entry, length) and store.refresh(entry):
                return
            # A state replaces its own prefixes, except those that it is too long to be read for.
            if rewinds and length == len(entry.tokens) and _repays_reading(prefix, length):
                outgrown.append(entry)
        if size >= min_gain:
            store.put(prefix, self._memory.save(slot), outgrown)


def _repays_reading(entry: Prefix, gain: int) -> bool:
    """All of an entry is read, however little of it is used, so a long one must save more."""
    return gain >= max(_MIN_MOVED_TOKENS, len(entry.tokens) // 32)
