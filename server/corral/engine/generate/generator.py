"""The continuous-batching engine. A step is: plan, run, sample, commit."""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from corral.backends.llama.batch import Floats
from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.cache.tiers import Tiers
from corral.engine.generate.choice import Choice
from corral.engine.generate.drafting import Drafting
from corral.engine.generate.job import GenerationJob
from corral.engine.generate.named_states import NamedStates
from corral.engine.generate.prompt import Prompt
from corral.engine.generate.runner import Runner
from corral.engine.generate.scheduler import Scheduler
from corral.engine.generate.shapes import split_calls
from corral.engine.sequence import Chunk, Sequence
from corral.errors import CorralError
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
    seconds: float = 0.0


class Generator:
    def __init__(
        self,
        runner: Runner,
        cache: PrefixCache,
        tiers: Tiers,
        shares_cores: Callable[[], bool],
        *,
        parallel: int,
        threads: int,
    ) -> None:
        """`shares_cores` says whether another model is at work on the same CPU."""
        self.states = NamedStates(cache, tiers)
        self._runner = runner
        self._cache = cache
        self._drafting = Drafting(cache, runner.costs, runner.drafter)
        self._tiers = tiers
        self._scheduler = Scheduler(cache, parallel, tiers.recall)
        self._shares_cores = shares_cores
        self._threads = threads
        self._samplers = ThreadPoolExecutor(threads, thread_name_prefix="sampler")
        self._choices: dict[Sequence, Choice] = {}
        self._unanswered: dict[Sequence, Prompt] = {}
        """The prompts of the choices that have given no delta yet."""
        self._jobs: dict[int, GenerationJob] = {}
        self._chores: list[tuple[str, Callable[[], None]]] = []
        self._callers: set[str] = set()
        """Every key that has sent a job."""
        self._parallel = parallel
        self._totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._choices or self._chores)

    def add(self, job: GenerationJob) -> None:
        self._jobs[job.request.id] = job
        self._callers.add(job.request.caller)
        # The rest join the back of the queue as these end, so a large job keeps nobody out.
        for _ in range(min(self._parallel, len(job.held))):
            self._begin_choice(job)

    def add_chore(self, caller: str, chore: Callable[[], None]) -> None:
        """Have slow work on the KV memory done between two steps, in a key's share of the time."""
        self._chores.append((caller, chore))

    def cancel(self, job: int) -> None:
        if running := self._jobs.get(job):
            running.held.clear()
            for sequence in list(running.sequences):
                self._remove(sequence)

    def status(self, job: int) -> Status:
        live = self._cache.live_cells
        activities = [choice.activity() for choice in self._choices.values()]
        activities += [held for each in self._jobs.values() for held in each.held_activities()]
        cached = self._cache.used_cells - live
        preemptions, shared = self._scheduler.preemptions, self._cache.shared_cells
        return Status(job, activities, live, cached, preemptions, shared, self._totals)

    def finish(self) -> None:
        if self._tiers.disk:
            self._tiers.disk.finish()

    def step(self) -> list[AnyEvent]:
        self._do_a_chore()
        # Beside other keys or models, steps stay short for the one whose request may come next.
        shared = len(self._callers) > 1 or self._shares_cores()
        self._runner.begin_step(shared=shared)
        if self._runner.adapters_had_their_turn():
            self._scheduler.pass_turn()
        chunks = self._scheduler.plan(self._prompt_budget(shared=shared))
        self._tiers.clear_idle()
        events: list[AnyEvent] = []
        spent = defaultdict[str, float](float)
        for call in split_calls(self._drafting.add_to(chunks, self._choices)):
            try:
                events += self._compute(call, spent)
            except CorralError as error:
                events += self._fail(call, error)
        self._scheduler.charge(spent, single_token=[chunk.size for chunk in chunks] == [1])
        for event in events:
            if isinstance(event, Failed):
                self.cancel(event.job)
        self._slide([chunk.sequence for chunk in chunks])
        return events

    def _do_a_chore(self) -> None:
        for at, (caller, chore) in enumerate(self._chores):
            if not self._scheduler.is_ahead(caller):
                del self._chores[at]
                started = time.perf_counter()
                chore()
                self._scheduler.charge({caller: time.perf_counter() - started})
                return

    def _prompt_budget(self, *, shared: bool) -> int:
        budget = self._runner.budget.tokens(shared or self._scheduler.generating > 0)
        scoring = budget > self._runner.most_outputs and any(
            prompt.offsets for prompt in self._unanswered.values()
        )
        return self._runner.most_outputs if scoring else budget

    def _compute(self, call: list[Chunk], spent: dict[str, float]) -> list[AnyEvent]:
        """Run and sample a call, and add its seconds to what each key has `spent`."""
        started = time.perf_counter()
        results = self._run(call)
        per_token = (time.perf_counter() - started) / sum(chunk.size for chunk in call)
        for chunk in call:
            spent[chunk.sequence.caller] += per_token * chunk.size
        self._sample(results)
        events: list[AnyEvent] = []
        for result in results:
            spent[result.choice.sequence.caller] += result.seconds
            events += self._settle(result)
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
        if not self._runner.ready(call):
            return []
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

    def _sample(self, results: list[_Result]) -> None:
        size = sum(result.rows.size for result in results)
        threads = min(self._threads, len(results), size // _LOGITS_PER_THREAD)
        if threads > 1:
            shares = [results[first::threads] for first in range(threads)]
            list(self._samplers.map(_advance, shares, [threads] * threads))
        else:
            _advance(results, 1)

    def _settle(self, result: _Result) -> list[AnyEvent]:
        """Act on what a choice has made of its logits, and return the events to send."""
        choice, sequence = result.choice, result.choice.sequence
        events: list[AnyEvent] = list(result.events)
        choice.count(self._totals)
        if result.draft:
            self._scheduler.settle_draft(sequence, accepted=len(events) - 1)
        if not (events and isinstance(last := events[-1], Delta)):
            return events
        if prompt := self._unanswered.pop(sequence, None):
            prompt.release_media()
            if prompt.unscored_echo:
                events.insert(0, Delta(last.job, last.choice, prompt.unscored_echo))
        if last.finish:
            if answer := self._jobs[last.job].answer:
                events = [answer]
            self.states.label(choice)
            self._remove(sequence)
        return events

    def _slide(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            choice = self._choices.get(sequence)
            if choice and sequence.slot is not None and (cut := choice.overflow()):
                self._scheduler.slide(sequence, *cut)

    def _begin_choice(self, job: GenerationJob) -> None:
        choice = next(job.choices)
        self._choices[choice.sequence] = choice
        self._unanswered[choice.sequence] = job.held.popleft()
        job.sequences.add(choice.sequence)
        self._scheduler.add(choice.sequence)

    def _remove(self, sequence: Sequence) -> None:
        job = self._jobs[self._choices.pop(sequence).job.id]
        self._unanswered.pop(sequence, None)
        self._scheduler.remove(sequence)
        self._drafting.forget(sequence)
        job.sequences.remove(sequence)
        if sequence.scope != job.scope:  # It has slid, and no later prompt can have its scope.
            self._tiers.forget_scope(sequence.scope)
        if job.held:
            self._begin_choice(job)
        elif not job.sequences:
            del self._jobs[job.request.id]
            if job.request.cache_scope is None:
                self._tiers.forget_scope(job.scope)


def _advance(results: list[_Result], threads: int) -> None:
    """`threads` do this at once, so each holds the step up by only a part of its time."""
    for result in results:
        started = time.perf_counter()
        try:
            result.events += result.choice.advance(result.rows, result.draft)
        except CorralError as error:
            result.events.append(Failed.of(result.choice.job.id, error))
        result.seconds = (time.perf_counter() - started) / threads
