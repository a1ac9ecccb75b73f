"""Adding drafts to a step, as far as they promise more than they cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from corral.backends.llama.batch import Floats
from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.drafts import costs
from corral.engine.drafts.tree import Path, likeliest_nodes
from corral.engine.generate import branches
from corral.engine.generate.choice import Choice
from corral.engine.generate.consulting import Consulting
from corral.engine.generate.guesser import Guesser
from corral.engine.generate.runner import Runner
from corral.engine.sequence import Chunk, Sequence

_MOST_FORKS = 10
_MOST_RECYCLING = 8
"""With more sequences in decode, a call has no room for guesses as unsure as recycled ones."""


class Drafting:
    def __init__(self, cache: PrefixCache, runner: Runner) -> None:
        self._cache, self._runner = cache, runner
        limit = cache.memory.undo_limit
        self._longest = costs.MOST_TOKENS if limit is None else limit
        # A recurrent state can be undone only within one pass, and uneven drafts need several.
        self._most_sequences = costs.MOST_SEQUENCES if limit is None else min(limit, 1)
        # Branches are sequences of uneven shapes, and an MTP head follows only one line of states.
        has_head = runner.drafter and runner.drafter.reads_states
        can_fork = runner.mixes_shapes and cache.memory.rewinds and not has_head
        self._most_forks = _MOST_FORKS if can_fork else 0
        self._guessers: dict[Sequence, Guesser] = {}
        self.consulting = Consulting(runner.drafter) if runner.drafter else None
        self._node_seconds = costs.Timing()
        """The time that each token of a call takes here, to be guessed and to be learnt from."""
        self._spent, self._rows = 0.0, 0

    def add_to(self, chunks: list[Chunk], choices: dict[Sequence, Choice]) -> list[Chunk]:
        if self._rows:
            self._node_seconds.note(self._spent / self._rows)
        self._guessers, self._spent, self._rows = {}, 0.0, 0
        decodes = [chunk for chunk in chunks if chunk.size == 1]
        if not 0 < len(decodes) <= self._most_sequences:
            return chunks
        for choice in (choices[chunk.sequence] for chunk in decodes):
            if choice.guesser and (room := min(choice.draft_room, self._longest)):
                choice.guesser.begin(room, recycles=len(decodes) <= _MOST_RECYCLING)
                self._guessers[choice.sequence] = choice.guesser
        table, waited = self._table(len(decodes), beside_prefill=len(decodes) < len(chunks)), 0.0
        if not (table and self._guessers):
            return chunks
        if self.consulting:
            started = time.perf_counter()
            self.consulting.improve(self._guessers.values(), table, len(decodes))
            waited = time.perf_counter() - started
        with self._timed():
            return self._with_drafts(chunks, len(decodes), costs.after_waiting(table, waited))

    def fork(self, call: list[Chunk]) -> None:
        with self._timed():
            for chunk in call:
                branches.fork(self._runner.context, chunk)

    def merge(self, chunk: Chunk, sampled: Path) -> None:
        """Every chunk that was forked must be merged, even if its call failed."""
        with self._timed():
            branches.merge(self._runner.context, chunk, sampled[:-1])

    def learn(self, chunk: Chunk, rows: Floats, sampled: Path) -> None:
        if guesser := self._guessers.get(chunk.sequence):
            self._rows += len(rows)
            with self._timed():
                guesser.end(chunk.draft, rows, sampled)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._spent += time.perf_counter() - started

    def _table(self, sequences: int, *, beside_prefill: bool) -> list[float]:
        """The seconds of the step with no drafted token, with one, and so on."""
        calls = self._runner.costs.table(sequences)
        # Prefill already keeps the cores busy, so beside it no token is checked for nothing.
        mixed = beside_prefill and self._runner.mixes_shapes
        least = self._runner.budget.seconds_per_token if mixed else 0.0
        return [
            max(seconds, calls[0] + nodes * least) + nodes * self._node_seconds.value
            for nodes, seconds in enumerate(calls)
        ]

    def _with_drafts(self, chunks: list[Chunk], sequences: int, table: list[float]) -> list[Chunk]:
        spare = self._cache.spare_slots(self._most_forks if sequences <= _MOST_RECYCLING else 0)
        forks = len(spare) // len(self._guessers)
        trees = [likeliest_nodes(guesser.guess, forks) for guesser in self._guessers.values()]
        plan = costs.best_drafts(trees, sequences, table)
        nodes = sum(map(len, plan))
        if not (nodes and self._cache.make_room(sum(chunk.size for chunk in chunks) + nodes)):
            return chunks
        drafts, unused = dict(zip(self._guessers, plan, strict=True)), iter(spare)

        def drafted(chunk: Chunk) -> Chunk:
            draft = drafts.get(chunk.sequence, ())
            slots = islice(unused, max((node.branch for node in draft), default=0))
            return chunk._replace(draft=draft, spare_slots=tuple(slots))

        return list(map(drafted, chunks))
