"""The continuous-batching engine. A step is: plan, run, sample, commit."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from corral.backends.llama.batch import Floats
from corral.engine.cache.state_store import Prefix
from corral.engine.cache.tiers import Tiers
from corral.engine.generate.choice import Choice
from corral.engine.generate.drafting import Drafting
from corral.engine.generate.job import GenerationJob
from corral.engine.generate.named_states import NamedStates
from corral.engine.generate.runner import Runner
from corral.engine.generate.scheduler import Scheduler
from corral.engine.generate.shapes import split_calls
from corral.engine.sequence import Chunk, Sequence
from corral.errors import CorralError
from corral.protocol import AnyEvent, Delta, Failed, Status, Totals
from corral.protocol.background import is_background

_LOGITS_PER_THREAD = 1_000_000
"""With fewer logits than this to read, handing them to another thread costs more than it saves."""


@dataclass(slots=True)
class _Output:
    """The logits that a call gave one choice, and then the events and seconds of sampling them."""

    choice: Choice
    logits: Floats
    chunk: Chunk
    events: list[AnyEvent] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(eq=False)
class Generator:
    runner: Runner
    tiers: Tiers
    shares_cores: Callable[[], bool]
    """It says whether another model is at work on the same CPU."""
    parallel: int
    threads: int

    def __post_init__(self) -> None:
        self.states = NamedStates(self.tiers)
        self._cache = self.tiers.cache
        self._scheduler = Scheduler(self._cache, self.parallel)
        self.drafting = Drafting(self._cache, self.runner)
        self._samplers = ThreadPoolExecutor(self.threads, thread_name_prefix="sampler")
        self._jobs: dict[int, GenerationJob] = {}
        self._choices: dict[Sequence, Choice] = {}
        self._unanswered: set[Choice] = set()
        """The choices that have given no delta yet."""
        self._chores: list[tuple[str, Callable[[], None]]] = []
        self._callers_seen: set[str] = set()
        """Those with interactive work. An idle one may return, and would wait out a long step."""
        self._totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._choices or self._chores)

    def callers(self) -> Iterator[str]:
        yield from (job.request.caller for job in self._jobs.values())
        yield from (caller for caller, _ in self._chores)

    def add(self, job: GenerationJob) -> None:
        self._jobs[job.request.id] = job
        if job.request.reads_ahead:
            self.states.label_next_turn(job.request, Prefix(job.scope, job.unqueued[0].tokens))
        elif not is_background(job.request.caller):
            self._callers_seen.add(job.request.caller)
        # Further choices are queued only as these finish, so a large job keeps nobody out.
        for _ in range(min(self.parallel, len(job.unqueued))):
            self._queue_choice(job)

    def add_chore(self, caller: str, chore: Callable[[], None]) -> None:
        """Have slow work on the KV memory done between two steps, in a caller's share of time."""
        self._chores.append((caller, chore))

    def cancel(self, job: int) -> None:
        if running := self._jobs.get(job):
            running.unqueued.clear()
            for sequence in list(running.sequences):
                self._remove(sequence)

    def status(self, job: int) -> Status:
        activities = [c.activity() for c in self._choices.values() if not c.job.reads_ahead]
        for each in self._jobs.values():
            activities += each.unqueued_activities()
        live, shared = self._cache.live_cells(), self._cache.live_cells(sharers=2)
        idle, preemptions = self._cache.used_cells - live, self._scheduler.preemptions
        return Status(job, activities, live, idle, preemptions, shared, self._totals)

    def finish(self) -> None:
        if self.tiers.disk:
            self.tiers.disk.finish()

    def step(self) -> list[AnyEvent]:
        self._do_a_chore()
        chunks = self._plan()
        events: list[AnyEvent] = []
        spent = defaultdict[str, float](float)
        drafted = self.drafting.add_to(chunks, self._choices)
        for call in split_calls(drafted, mixes_shapes=self.runner.mixes_shapes):
            try:
                outputs = self._run(call, spent)
                self._sample(outputs)
                for output in outputs:
                    events += self._commit(output, spent)
            except CorralError as error:
                events += self._fail(call, error)
        self._end_step(chunks, events, spent)
        return events

    def _do_a_chore(self) -> None:
        for at, (caller, chore) in enumerate(self._chores):
            if not self._scheduler.must_rest(caller):
                del self._chores[at]
                started = time.perf_counter()
                chore()
                self._scheduler.charge({caller: time.perf_counter() - started})
                return

    def _plan(self) -> list[Chunk]:
        """Have the scheduler plan the step, and make the KV memory ready for its chunks."""
        scheduler, tiers = self._scheduler, self.tiers
        tiers.flush()  # The cache asks the memory where a slot can resume, so it must be current.
        # Beside other callers or models, steps stay short, since their request may come next.
        shared = len(self._callers_seen) > 1 or self.shares_cores()
        shared |= bool(self._callers_seen) and any(map(is_background, self.callers()))
        if self.runner.media:
            self.runner.media.begin_step(shared=shared)
        if self.runner.adapter_turn_is_over():
            scheduler.rotate_adapters()
        for sequence in tiers.finish_restores() if tiers.restoring else ():
            scheduler.rematch(sequence)
        operations, chunks = scheduler.plan(self._prefill_budget(shared), paused=tiers.restoring)
        tiers.apply(operations)
        tiers.evict_if_crowded()
        if tiers.restoring and not chunks:
            tiers.wait_for_a_read()
        elif tiers.restoring and any(chunk.sequence in tiers.restoring for chunk in chunks):
            # A newcomer was granted tokens that a stored state will supply. So this step only
            # decodes, and the next plan shares the prefill budget out without that sequence.
            return [chunk for chunk in chunks if chunk.sequence.gap == 1]
        return chunks

    def _prefill_budget(self, shared: bool) -> int:
        budget = self.runner.budget.tokens(streaming=shared or self._scheduler.decoding)
        # A prompt that is scored needs a row of logits for each of its tokens.
        most_rows = self.runner.most_outputs
        if budget > most_rows and any(choice.prompt.offsets for choice in self._unanswered):
            return most_rows
        return budget

    def _run(self, call: list[Chunk], spent: dict[str, float]) -> list[_Output]:
        """Compute one call's chunks, and divide its seconds among their callers by tokens."""
        self.tiers.flush()
        self.drafting.fork(call)
        started, outputs = time.perf_counter(), []
        for chunk in call:
            self._choices[chunk.sequence].start()
        if (logits := self.runner.run(call)) is not None:
            for chunk in call:
                choice = self._choices[chunk.sequence]
                if rows := chunk.outputs:
                    outputs.append(_Output(choice, logits[:rows], chunk))
                    logits = logits[rows:]
                self._scheduler.mark_computed(chunk)
                if chunk.end in chunk.sequence.boundaries and choice.job.cache_scope is not None:
                    self.tiers.save_to_disk(chunk.sequence)
        per_token = (time.perf_counter() - started) / sum(chunk.size for chunk in call)
        for chunk in call:
            spent[chunk.sequence.caller] += per_token * chunk.size
        return outputs

    def _sample(self, outputs: list[_Output]) -> None:
        size = sum(output.logits.size for output in outputs)
        threads = min(self.threads, len(outputs), size // _LOGITS_PER_THREAD)
        if threads > 1:
            shares = [outputs[first::threads] for first in range(threads)]
            list(self._samplers.map(_sample_each, shares, [threads] * threads))
        else:
            _sample_each(outputs, 1)

    def _commit(self, output: _Output, spent: dict[str, float]) -> list[AnyEvent]:
        """Act on the tokens that a choice has sampled, and return the events to send."""
        choice, sequence, events = output.choice, output.choice.sequence, output.events
        spent[sequence.caller] += output.seconds
        sampled = tuple(t for event in events if isinstance(event, Delta) for t in event.tokens)
        self.drafting.learn(output.chunk, output.logits, sampled)
        if output.chunk.draft:
            self.drafting.merge(output.chunk, sampled)
            self._scheduler.accept_draft(sequence, accepted=len(events) - 1)
        if not (events and isinstance(last := events[-1], Delta)):
            return events
        self._totals.generated_tokens += len(events) if last.tokens else 0
        if choice in self._unanswered:
            self._unanswered.remove(choice)
            if not choice.job.reads_ahead:
                choice.count_prompt(self._totals)
            choice.prompt.release_media()
            if echo := choice.prompt.unscored_echo:
                events.insert(0, Delta(last.job, last.choice, echo))
        if last.finish:
            if answer := self._jobs[last.job].answer:
                events = [answer]
            if not sequence.background:
                self.states.label(choice)
            self._remove(sequence)
        return events

    def _fail(self, call: list[Chunk], error: CorralError) -> list[Failed]:
        for chunk in call:  # A call that fails part of the way leaves its slots in unknown states.
            assert chunk.sequence.slot is not None
            self._cache.forbid_reuse(chunk.sequence.slot)
            self.drafting.merge(chunk, sampled=())
        jobs = {self._choices[chunk.sequence].job.id for chunk in call}
        return [Failed.of(job, error) for job in jobs]

    def _end_step(
        self, chunks: list[Chunk], events: list[AnyEvent], spent: dict[str, float]
    ) -> None:
        """Charge the callers, cancel failed jobs, and slide sequences that outgrew their window."""
        self._scheduler.charge(spent, single_token=len(chunks) == 1 and chunks[0].size == 1)
        for event in events:
            if isinstance(event, Failed):
                self.cancel(event.job)
        for chunk in chunks:
            if (choice := self._choices.get(chunk.sequence)) and (cut := choice.overflow()):
                self._scheduler.slide(chunk.sequence, *cut)

    def _queue_choice(self, job: GenerationJob) -> None:
        choice = next(job.choices)
        self._choices[choice.sequence] = choice
        self._unanswered.add(choice)
        job.unqueued.popleft()
        job.sequences.add(choice.sequence)
        self._scheduler.add(choice.sequence)

    def _remove(self, sequence: Sequence) -> None:
        choice = self._choices.pop(sequence)
        job = self._jobs[choice.job.id]
        self._unanswered.discard(choice)
        self._scheduler.remove(sequence)
        self.tiers.cancel_restore(sequence)
        if self.runner.drafter:
            self.runner.drafter.forget(sequence)
        job.sequences.remove(sequence)
        if sequence.scope != job.scope:  # Sliding gave it a scope that no later prompt can have.
            self.tiers.forget(sequence.scope)
        if job.unqueued:
            self._queue_choice(job)
        elif not job.sequences:
            del self._jobs[job.request.id]
            if job.request.cache_scope is None:
                self.tiers.forget(job.scope)


def _sample_each(outputs: list[_Output], threads: int) -> None:
    """`threads` do this at once, so each holds the step up by only a part of its time."""
    for output in outputs:
        started = time.perf_counter()
        try:
            output.events += output.choice.advance(output.logits, output.chunk.draft)
        except CorralError as error:
            output.events.append(Failed.of(output.choice.job.id, error))
        output.seconds = (time.perf_counter() - started) / threads
