"""The continuous-batching engine. A step is: plan, run, sample, commit."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from corral.engine.cache import PrefixCache
from corral.engine.choice import Choice
from corral.engine.scheduler import Chunk, Scheduler, Sequence
from corral.engine.shapes import PromptBudget, split_calls
from corral.errors import CorralError
from corral.llama.batch import Floats
from corral.llama.context import DecoderContext, NoRoom
from corral.protocol import AnyEvent, Delta, Failed, Status

_LOGITS_PER_THREAD = 1_000_000
"""With fewer logits than this to read, handing them to another thread costs more than it saves."""


class Generator:
    def __init__(
        self,
        context: DecoderContext,
        parallel: int,
        threads: int,
        turn: AbstractContextManager[object],
    ) -> None:
        """`turn` is held while the model computes."""
        self._context = context
        self._turn = turn
        self._cache = PrefixCache(context)
        self._scheduler = Scheduler(self._cache, parallel)
        self._budget = PromptBudget(most=context.batch_size - parallel)
        self._threads = threads
        self._samplers = ThreadPoolExecutor(threads, thread_name_prefix="sampler")
        self._choices: dict[Sequence, Choice] = {}
        self._jobs: dict[int, set[Sequence]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._choices)

    def add(self, choices: list[Choice]) -> None:
        for choice in choices:
            self._choices[choice.sequence] = choice
            self._jobs.setdefault(choice.job.id, set()).add(choice.sequence)
            self._scheduler.add(choice.sequence)

    def cancel(self, job: int) -> None:
        for sequence in list(self._jobs.get(job, ())):
            self._remove(sequence)

    def status(self, job: int) -> Status:
        live = self._cache.live_cells
        activities = [choice.activity() for choice in self._choices.values()]
        cached = self._cache.used_cells - live
        return Status(job, activities, live, cached, self._scheduler.preemptions)

    def step(self) -> list[AnyEvent]:
        budget = self._budget.tokens(streaming=self._scheduler.generating > 0)
        events: list[AnyEvent] = []
        try:
            for call in split_calls(self._scheduler.plan(budget)):
                events += self._sample(self._run(call))
        except NoRoom:
            self._scheduler.make_room()
        for event in events:
            if isinstance(event, Failed):
                self.cancel(event.job)
        return events

    def _run(self, call: list[Chunk]) -> list[tuple[Choice, Floats]]:
        """Compute the chunks, and return each choice that has logits to read."""
        runs = []
        for chunk in call:
            sequence, start, end = chunk
            assert sequence.slot is not None
            self._choices[sequence].start()
            runs.append((sequence.slot, sequence.tokens[start:end], start, chunk.outputs))
        with self._turn:
            started = time.perf_counter()
            logits = self._context.decode(runs)
            self._budget.observe(sum(chunk.size for chunk in call), time.perf_counter() - started)
        results = []
        for chunk in call:
            if outputs := chunk.outputs:
                results.append((self._choices[chunk.sequence], logits[:outputs]))
                logits = logits[outputs:]
            self._scheduler.commit(chunk)
        return results

    def _sample(self, results: list[tuple[Choice, Floats]]) -> list[Delta | Failed]:
        size = sum(rows.size for _, rows in results)
        threads = min(self._threads, len(results), size // _LOGITS_PER_THREAD)
        if threads > 1:
            shares = [results[first::threads] for first in range(threads)]
            advanced = [pair for share in self._samplers.map(_advance, shares) for pair in share]
        else:
            advanced = _advance(results)
        for choice, event in advanced:
            if isinstance(event, Delta) and event.ending:
                self._remove(choice.sequence)
        return [event for _, event in advanced]

    def _remove(self, sequence: Sequence) -> None:
        job = self._choices.pop(sequence).job.id
        self._scheduler.remove(sequence)
        self._jobs[job].remove(sequence)
        if not self._jobs[job]:
            del self._jobs[job]


def _advance(results: list[tuple[Choice, Floats]]) -> list[tuple[Choice, Delta | Failed]]:
    advanced: list[tuple[Choice, Delta | Failed]] = []
    for choice, rows in results:
        try:
            if delta := choice.advance(rows):
                advanced.append((choice, delta))
        except CorralError as error:
            advanced.append((choice, Failed.of(choice.job.id, error)))
    return advanced
