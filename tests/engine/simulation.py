"""A KV memory with no model behind it, which fails on anything that llama.cpp would get wrong."""

import pickle
from array import array
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass

from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.cache.state_store import RamStateStore
from corral.engine.cache.tiers import Tiers
from corral.engine.generate.scheduler import Scheduler
from corral.engine.sequence import Sequence, Span

SPAN = [-1, -2, -3, -4, -5]
"""The cells of a picture."""


@dataclass(eq=False)
class Cell:
    history: tuple
    """Every token that the cell was computed from, its own last."""
    scope: str


class SimulatedMemory:
    def __init__(self, cells, slots, kind):
        self.cells, self.slots, self.kind = cells, slots, kind
        self.rewinds = kind == "full"
        self.is_behind = lambda: False
        self.held = {slot: [] for slot in range(slots)}

    @property
    def used(self):
        return len({cell for cells in self.held.values() for cell in cells})

    def can_resume(self, slot, position, beyond):
        assert position <= len(self.held[slot])
        assert self.is_behind() or beyond == len(self.held[slot]) - position
        return {"full": True, "window": beyond <= 3, "recurrent": beyond == 0}[self.kind]

    def share(self, source, target, length):
        assert not self.held[target]
        assert 0 < length <= len(self.held[source])
        assert self.can_resume(source, length, beyond=len(self.held[source]) - length)
        assert self.held[source][length - 1].history[-1] not in SPAN[:-1], "a span was cut"
        self.held[target] = self.held[source][:length]

    def clear(self, slot):
        self.held[slot] = []

    def save(self, slot):
        return bytearray(pickle.dumps(self.held[slot]))

    def restore(self, slot, state):
        assert not self.held[slot]
        self.held[slot] = pickle.loads(state)
        assert self.used <= self.cells
        return True

    def decode(self, slot, tokens, start, scope):
        cells = self.held[slot]
        assert len(cells) == start
        for token in tokens:
            cells.append(Cell((*(cells[-1].history if cells else ()), token), scope))


class SlowStore(RamStateStore):
    """Its reads finish only when it is told to finish them."""

    def __init__(self):
        super().__init__(most_bytes=10**6)
        self.reads = []

    def read(self, entry):
        self.reads.append((read := Future(), super().read(entry).result()))
        return read

    def finish_reads(self):
        for read, state in self.reads:
            if not read.done():
                read.set_result(state)


class Simulation:
    """Drives a scheduler as the engine does, and checks every step."""

    def __init__(self, cells=400, slots=12, parallel=8, kind="full", store=None):
        self.memory = SimulatedMemory(cells, slots, kind)
        self.cache = PrefixCache(self.memory)
        self.memory.is_behind = lambda: bool(self.cache.operations)
        self.store, self.tiers = store, Tiers(self.cache, store, None, crowded=False)
        self.scheduler = Scheduler(self.cache, parallel, now=lambda: self.seconds)
        self.parallel = parallel
        self.active = []
        self.finished = []
        self.tokens_run = 0
        self.seconds, self.seconds_per_token = 0.0, 0.2
        self._outputs = {}

    def add(self, prompt, generate, scope="", scored=False, boundaries=(), adapters=(), caller=""):
        logits_from = 0 if scored else len(prompt) - 1
        sequence = Sequence(
            array("i", prompt), f"{caller}{scope}{adapters}", len(prompt) + generate, logits_from
        )
        starts = (at for at, token in enumerate(prompt) if token == SPAN[0])
        sequence.spans = [Span(start, start + len(SPAN), len(SPAN), None) for start in starts]
        sequence.boundaries, sequence.adapters = set(boundaries), adapters
        sequence.caller = caller
        self.scheduler.add(sequence)
        self.active.append(sequence)
        self._outputs[sequence] = logits_from
        return sequence

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        self.tiers.cancel_restore(sequence)
        self.active.remove(sequence)

    def step(self, budget=32):
        oldest = self.active[0]
        may_wait = oldest.slot is None or len({each.caller for each in self.active}) > 1
        chunks = self._plan(budget)
        if not chunks and self.tiers.restoring:
            self.store.finish_reads()
            return []
        assert chunks, "work waits, and none was planned"
        assert oldest.slot is not None or may_wait, "a lone caller's oldest was preempted"
        assert sum(chunk.size for chunk in chunks if chunk.size > 1) < budget + len(SPAN)
        assert len({chunk.sequence.adapters for chunk in chunks}) == 1
        for sequence, start, end, *_ in chunks:
            tokens = sequence.tokens[start:end].tolist()
            assert tokens == SPAN or min(tokens) >= 0, "a span was cut, or mixed with text"
        slots = [sequence.slot for sequence in self.active if sequence.slot is not None]
        assert len(set(slots)) == len(slots) <= self.parallel

        for sequence, start, end, *_ in chunks:
            self.memory.decode(sequence.slot, sequence.tokens[start:end], start, sequence.scope)
        assert self.memory.used <= self.memory.cells
        for chunk in chunks:
            self._commit(chunk)
        self._charge(chunks)
        self.tiers.flush()
        assert self.cache.used_cells == self.memory.used
        return chunks

    def drain(self, budget=32):
        for _ in range(20_000):
            if not self.active:
                return
            self.step(budget)
        raise AssertionError("the work never ended")

    def _plan(self, budget):
        self.tiers.flush()
        self.scheduler.rotate_adapters()
        for sequence in self.tiers.finish_restores():
            self.scheduler.rematch(sequence)
        before = self._snapshot()
        operations, chunks = self.scheduler.plan(budget, paused=self.tiers.restoring)
        assert self._snapshot() == before, "planning touched the memory or the store"
        self.tiers.apply(operations)
        return [chunk for chunk in chunks if chunk.sequence not in self.tiers.restoring]

    def _snapshot(self):
        return dict(self.memory.held), self.store and (self.store.entries(), len(self.store.reads))

    def _charge(self, chunks):
        """A step takes a second to read the weights, and a little more for each token."""
        tokens = Counter()
        for chunk in chunks:
            tokens[chunk.sequence.caller] += chunk.size
        seconds = 1 + self.seconds_per_token * tokens.total()
        spent = {caller: seconds * own / tokens.total() for caller, own in tokens.items()}
        self.scheduler.charge(spent, single_token=tokens.total() == 1)
        self.seconds += seconds

    def _commit(self, chunk):
        sequence = chunk.sequence
        cells = self.memory.held[sequence.slot]
        assert cells[-1].history == tuple(sequence.tokens[: chunk.end]), "it saw other tokens"
        assert {cell.scope for cell in cells} == {sequence.scope}
        if chunk.outputs:
            assert chunk.end - chunk.outputs == self._outputs[sequence], "logits lost or repeated"
            self._outputs[sequence] = chunk.end
        self.scheduler.mark_computed(chunk)
        self.tokens_run += chunk.size
        if not sequence.gap:
            if len(sequence.tokens) < sequence.max_length:
                sequence.tokens.append(sum(sequence.tokens) % 3)
            if len(sequence.tokens) == sequence.max_length:
                self.cancel(sequence)
                self.finished.append(sequence)
