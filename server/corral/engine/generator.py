"""The continuous-batching engine. A step is: plan, run, sample, commit."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from corral.engine.cache import PrefixCache
from corral.engine.choice import Choice
from corral.engine.drafting import Drafting
from corral.engine.named_states import NamedStates
from corral.engine.runner import Runner
from corral.engine.scheduler import Scheduler
from corral.engine.sequence import Chunk, Sequence
from corral.engine.shapes import split_calls
from corral.engine.tiers import Tiers
from corral.errors import CorralError
from corral.llama.batch import Floats
from corral.protocol import AnyEvent, Delta, Failed, Status, Totals

_LOGITS_PER_THREAD = 1_000_000
"""With fewer logits than this to read, handing them to another thread costs more than it saves."""


@dataclass(slots=True)
class _Result:
    """What a call gave one choice, and what the choice made of it."""

    choice: Choice
    rows: Floats
    draft: tuple[int, ...]
    events: list[Delta | Failed] = field(default_factory=list)


class Generator:
    def __init__(
        self, runner: Runner, cache: PrefixCache, tiers: Tiers, *, parallel: int, threads: int
    ) -> None:
        self.states = NamedStates(cache, tiers)
        self._runner = runner
        self._cache = cache
        self._drafting = Drafting(cache, runner.costs, runner.drafter)
        self._tiers = tiers
        self._scheduler = Scheduler(cache, parallel, tiers.recall)
        self._threads = threads
        self._samplers = ThreadPoolExecutor(threads, thread_name_prefix="sampler")
        self._choices: dict[Sequence, Choice] = {}
        self._jobs: dict[int, set[Sequence]] = {}
        self._held: dict[int, deque[Sequence]] = {}
        self._parallel = parallel
        self._totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._choices)

    def add(self, choices: list[Choice]) -> None:
        """Those of one job."""
        for choice in choices:
            self._choices[choice.sequence] = choice
            self._jobs.setdefault(choice.job.id, set()).add(choice.sequence)
        # The rest join the back of the queue as these end, so a large job keeps nobody out.
        sequences = [choice.sequence for choice in choices]
        for sequence in sequences[: self._parallel]:
            self._scheduler.add(sequence)
        if held := sequences[self._parallel :]:
            self._held[choices[0].job.id] = deque(held)

    def cancel(self, job: int) -> None:
        for sequence in self._held.pop(job, ()):
            del self._choices[sequence]
            self._jobs[job].remove(sequence)
        for sequence in list(self._jobs.get(job, ())):
            self._remove(sequence)

    def status(self, job: int) -> Status:
        live = self._cache.live_cells
        activities = [choice.activity() for choice in self._choices.values()]
        cached = self._cache.used_cells - live
        preemptions, shared = self._scheduler.preemptions, self._cache.shared_cells
        return Status(job, activities, live, cached, preemptions, shared, self._totals)

    def finish(self) -> None:
        if self._tiers.disk:
            self._tiers.disk.finish()

    def step(self) -> list[AnyEvent]:
        if self._runner.adapters_had_their_turn():
            self._scheduler.pass_turn()
        chunks = self._scheduler.plan(self._runner.budget.tokens(self._scheduler.generating > 0))
        self._tiers.clear_idle()
        events: list[AnyEvent] = []
        for call in split_calls(self._drafting.add_to(chunks, self._choices)):
            try:
                events += self._sample(self._run(call))
            except CorralError as error:
                events += self._fail(call, error)
        for event in events:
            if isinstance(event, Failed):
                self.cancel(event.job)
        self._slide([chunk.sequence for chunk in chunks])
        return events

    def _fail(self, call: list[Chunk], error: CorralError) -> list[Failed]:
        for chunk in call:
            self._scheduler.spoil(chunk.sequence)
        jobs = {self._choices[chunk.sequence].job.id for chunk in call}
        return [Failed.of(job, error) for job in jobs]

    def _run(self, call: list[Chunk]) -> list[_Result]:
        """Compute the chunks, and return each choice that has logits to read."""
        for chunk in call:
            self._choices[chunk.sequence].start()
        logits, results = self._runner.run(call), []
        for chunk in call:
            choice = self._choices[chunk.sequence]
            if outputs := chunk.outputs:
                results.append(_Result(choice, logits[:outputs], chunk.draft))
                logits = logits[outputs:]
            self._scheduler.commit(chunk)
            if chunk.end in chunk.sequence.boundaries and choice.job.cache_scope is not None:
                self._tiers.reached_boundary(chunk.sequence)
        return results

    def _sample(self, results: list[_Result]) -> list[Delta | Failed]:
        size = sum(result.rows.size for result in results)
        threads = min(self._threads, len(results), size // _LOGITS_PER_THREAD)
        if threads > 1:
            shares = [results[first::threads] for first in range(threads)]
            list(self._samplers.map(_advance, shares))
        else:
            _advance(results)
        for result in results:
            sequence, last = result.choice.sequence, next(reversed(result.events), None)
            result.choice.count(self._totals)
            if result.draft:
                self._scheduler.settle_draft(sequence, accepted=len(result.events) - 1)
            if isinstance(last, Delta) and last.ending:
                self.states.label(result.choice)
                self._remove(sequence)
        return [event for result in results for event in result.events]

    def _slide(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            choice = self._choices.get(sequence)
            if choice and sequence.slot is not None and (cut := choice.overflow()):
                self._scheduler.slide(sequence, *cut)

    def _remove(self, sequence: Sequence) -> None:
        job = self._choices.pop(sequence).job.id
        self._scheduler.remove(sequence)
        self._drafting.forget(sequence)
        self._jobs[job].remove(sequence)
        if held := self._held.get(job):
            self._scheduler.add(held.popleft())
        elif not self._jobs[job]:
            del self._jobs[job]
            self._held.pop(job, None)


def _advance(results: list[_Result]) -> None:
    for result in results:
        try:
            result.events += result.choice.advance(result.rows, result.draft)
        except CorralError as error:
            result.events.append(Failed.of(result.choice.job.id, error))
