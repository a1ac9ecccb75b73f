"""Counting a job's tokens and time, for its reply, the log, the metrics, usage and rate limits."""

from typing import NamedTuple

from corral.pool.model import ServedModel
from corral.pool.replies import Replies
from corral.protocol import Accepted, Audio, Delta, Event, Finish, Generate, Transcript
from corral.service.accounts.usage import Counts, UsageBook
from corral.service.context import RequestContext
from corral.service.status.metrics import metrics_of, totals_of
from corral.service.status.timeline import Phases


class Usage(NamedTuple):
    """Each prompt is counted once. Prompt and generation times are those of the slowest choice."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    phases: Phases
    first_token_ms: float
    total_ms: float


class Meter:
    """It sees events as they arrive, so that it also counts those that the client never reads."""

    usage: Usage
    """A generation has it once every choice has finished."""

    def __init__(
        self, context: RequestContext, model: ServedModel, replies: Replies, book: UsageBook
    ) -> None:
        self.prompt_tokens = 0
        self._context, self._model, self._replies, self._book = context, model, replies, book
        self._metrics = metrics_of(model.name)
        job = replies.job
        self._prompts, self._n = (len(job.prompts), job.n) if isinstance(job, Generate) else (0, 1)
        self._finishes: dict[int, Finish] = {}
        self._requests = self._generated = 0
        self._first_token_ms = 0.0
        replies.when_event = self._see
        replies.when_over.append(self._record)

    def _see(self, event: Event) -> None:
        if isinstance(event, Accepted):
            self._accept(event.prompt_tokens)
        elif isinstance(event, Delta | Audio | Transcript):
            self._first_token_ms = self._first_token_ms or self._note_first_token()
            if isinstance(event, Delta):
                self._count_delta(event)
            elif isinstance(event, Transcript):
                self._count_generated(sum(len(each.tokens) for each in event.segments))

    def _accept(self, tokens: int) -> None:
        context, timeline = self._context, self._context.timeline
        if timeline.accepted_at is None:
            # Requests that arrive together are all let in, before any one's tokens are known.
            if refusal := context.limits and context.limits.tokens.refusal():
                self._replies.cancel(refusal)
                return
            timeline.accepted_at, self._requests = context.milliseconds, 1
        self.prompt_tokens = tokens
        self._spend("prompt_tokens", tokens)
        if not self._prompts:
            self._metrics.prompt_tokens.inc(tokens)

    def _note_first_token(self) -> float:
        context, now = self._context, self._context.milliseconds
        if context.timeline.first_token_at is None and not context.is_background:
            context.timeline.first_token_at = now
            self._metrics.first_token.observe(now / 1e3)
            for worker in self._model.instance.workers[:1]:
                totals_of(worker).first_tokens += 1
                totals_of(worker).first_token_seconds += now / 1e3
        return now

    def _count_generated(self, tokens: int) -> None:
        self._generated += tokens
        self._metrics.generated_tokens.inc(tokens)
        self._spend("generated_tokens", tokens)

    def _count_delta(self, delta: Delta) -> None:
        self._count_generated(len(delta.tokens))
        if delta.finish:
            self._finishes[delta.choice] = delta.finish
            if not self._context.is_background:  # Its waits would hide those of interactive ones.
                self._metrics.choice_finished(delta.finish, self._context.seconds)
            if len(self._finishes) == self._prompts * self._n:
                self._finish()

    def _spend(self, log_field: str, tokens: int) -> None:
        self._context.count(log_field, tokens)
        if limits := self._context.limits:
            limits.tokens.spend(tokens)

    def _finish(self) -> None:
        context, finishes, now = self._context, self._finishes.values(), self._context.milliseconds
        prompt_ms = max(each.prompt_ms for each in finishes)
        generation_ms = max(each.generation_ms for each in finishes)
        self.usage = usage = Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self._cached_tokens(),
            completion_tokens=self._generated,
            reasoning_tokens=sum(each.reasoning_tokens for each in finishes),
            drafted_tokens=sum(each.drafted_tokens for each in finishes),
            accepted_tokens=sum(each.accepted_tokens for each in finishes),
            phases=Phases.of(now, context.timeline.load_ms, prompt_ms, generation_ms),
            first_token_ms=self._first_token_ms,
            total_ms=now,
        )
        context.timeline.final = usage.phases
        context.count("cached_tokens", usage.cached_tokens)
        # Both are counted together, so that their ratio is the hit rate.
        self._metrics.prompt_tokens.inc(usage.prompt_tokens)
        self._metrics.cached_tokens.inc(usage.cached_tokens)

    def _cached_tokens(self) -> int:
        """What one choice takes from its sibling was computed for this request."""
        least: dict[int, int] = {}
        for choice, finish in self._finishes.items():
            prompt, cached = choice // self._n, finish.cached_tokens
            least[prompt] = min(least.get(prompt, cached), cached)
        return sum(least.values())

    def _record(self, _: Replies) -> None:
        del self._replies  # A cycle would keep the job's prompts and pictures in memory.
        counts = Counts(self._requests, self.prompt_tokens, self._cached_tokens(), self._generated)
        if any(counts):
            self._book.add(self._context.caller, self._model.name, counts)
