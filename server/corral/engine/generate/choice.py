"""One continuation of one prompt: it is given logits, and gives deltas."""

import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from corral.backends.llama.batch import Floats
from corral.backends.llama.vocab import Vocab
from corral.engine.cache.state_store import Saved
from corral.engine.drafts.draft import Draft
from corral.engine.drafts.lookup import Lookup
from corral.engine.generate.constraint import Constraint
from corral.engine.generate.prompt import Prompt
from corral.engine.generate.reasoning import ReasoningWatch
from corral.engine.generate.sampling import Sampler, log_probabilities
from corral.engine.generate.text import TextStream
from corral.engine.sequence import Sequence
from corral.protocol import Activity, Candidate, Delta, Finish, Generate, ScoredToken, Totals
from corral.text.markers import TAG

_TAG = TAG.encode()
_PADDING = 3
_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot hold."""


@dataclass(frozen=True, slots=True)
class Steering:
    """What has a say in one sequence's tokens."""

    sampler: Sampler
    constraint: Constraint | None = None
    reasoning: ReasoningWatch | None = None
    lookup: Lookup | None = None
    """None if the sequence takes no drafts."""


class Choice:
    def __init__(
        self,
        job: Generate,
        index: int,
        prompt: Prompt,
        sequence: Sequence,
        steering: Steering,
        vocab: Vocab,
    ) -> None:
        self.job = job
        self.sequence = sequence
        self.asked = Saved(sequence.scope, sequence.tokens[:])
        """The prompt as the cache knows it. Sliding changes the sequence's own."""
        self.generated = 0
        self._dropped = prompt.dropped
        self._drafted = self._accepted = self._counted = 0
        self._index = index
        self._prompt = prompt
        self._steering = steering
        self._vocab = vocab
        self._text = TextStream(job.stop)
        self._unsent: deque[ScoredToken] = deque()
        """Scores wait with their text, so that they never give a stop string away."""
        self._created = prompt.read_at
        self._started: float | None = None
        self._first_token: float | None = None
        if prompt.offsets:
            first = prompt.tokens[0]
            self._unsent.append(ScoredToken(first, vocab.piece(first), 0, None, []))

    def overflow(self) -> tuple[int, int] | None:
        """How many tokens to keep and how many to drop after them, if the window is overfull."""
        window = self._prompt.window
        if not window or len(self.sequence.tokens) <= window.size:
            return None
        self._dropped += window.discard
        return window.keep, window.discard

    def start(self) -> None:
        """Note that the model is about to work on this choice."""
        self._started = self._started or time.perf_counter()

    @property
    def draft_room(self) -> int:
        """The most tokens that a draft may have now."""
        sequence = self.sequence
        # A checkpoint at a boundary would be taken before the wrong guesses are undone.
        able = (
            self._steering.lookup
            and sequence.gap == 1
            and len(sequence.tokens) not in sequence.boundaries
        )
        return (
            max(sequence.max_length - len(sequence.tokens) - 1, 0) if able and self.generated else 0
        )

    def draft(self, longest: int, guess: Draft | None = None) -> Draft:
        """What may follow the token that is about to be computed: `guess`, or else lookup's."""
        lookup, constraint = self._steering.lookup, self._steering.constraint
        if not (lookup and (most := min(self.draft_room, longest))):
            return Draft([], [])
        draft = Draft(guess.tokens[:most], guess.chances[:most]) if guess else lookup.draft(most)
        tokens, chances = constraint.draft(draft, most) if constraint else draft
        # A guess that is sure to fail can still make a call a size that runs faster.
        padding = max(min(_PADDING, most - len(chances)), 0)
        return Draft(tokens + [0] * padding, chances + [0.0] * padding)

    def advance(self, rows: Floats, draft: tuple[int, ...] = ()) -> list[Delta]:
        """Take the logits of the positions that were computed last, and of any draft after them."""
        tokens, computed = self.sequence.tokens, self.sequence.computed
        known = len(rows) - len(draft)
        for following, logits in enumerate(rows[:known], computed - known + 1):
            if following == len(tokens):
                return self._generate_along(rows[known - 1 :], draft)
            scores = log_probabilities(logits, self.job.logprobs or 0)
            self._keep_score(tokens[following], self._prompt.offsets[following], *scores)
        return []

    def _generate_along(self, rows: Floats, draft: tuple[int, ...]) -> list[Delta]:
        self._drafted += len(draft)
        deltas = [self._generate(rows[0])]
        for guess, logits in zip(draft, rows[1:], strict=True):
            if deltas[-1].finish or deltas[-1].tokens != [guess]:
                break
            self._accepted += 1
            deltas.append(self._generate(logits))
        return deltas

    def count(self, totals: Totals) -> None:
        """Add what has happened since the last count."""
        if self._first_token and not self._counted:
            totals.prompt_tokens += len(self._prompt.tokens)
            totals.cached_tokens += self.sequence.reused or 0
            totals.first_tokens += 1
            totals.first_token_seconds += self._first_token - self._created
        totals.generated_tokens += self.generated - self._counted
        self._counted = self.generated

    def activity(self) -> Activity:
        state: Literal["queued", "processing_prompt", "generating"] = "generating"
        if self.sequence.slot is None:
            state = "queued"
        elif not self.generated:
            state = "processing_prompt"
        _, prompt_ms, generation_ms = self._milliseconds()
        return Activity(
            job=self.job.id,
            kind="completion",
            state=state,
            prompt_tokens=len(self._prompt.tokens),
            completion_tokens=self.generated,
            prompt_ms=prompt_ms,
            generation_ms=generation_ms,
        )

    def _generate(self, logits: Floats) -> Delta:
        delta = Delta(self.job.id, self._index, "")
        if self._first_token is None:
            self._first_token = time.perf_counter()
            delta.text, delta.scored = self._prompt.echo, list(self._unsent)
            self._unsent.clear()
        if self.job.max_tokens == 0:
            delta.logits = logits[self.job.labels].tolist()
            return self._end(delta, "limit")

        top = self.job.logprobs
        scores = None if top is None else log_probabilities(logits, top)
        token = self._choose(logits)
        self.sequence.tokens.append(token)
        self.generated += 1
        if self._steering.lookup:
            self._steering.lookup.see(token)
        delta.tokens = [token]
        if token in self._vocab.endings:
            return self._end(delta, "eos")

        if scores:
            self._keep_score(token, len(self._prompt.echo) + self._text.length, *scores)
        delta.text += self._read(token)
        if self._text.word is not None:
            return self._end(delta, "word")
        if constraint := self._steering.constraint:
            constraint.accept(token)
            if constraint.complete:
                return self._end(delta, "eos")
        if self.generated == self.job.max_tokens:
            return self._end(delta, "limit")
        if len(self.sequence.tokens) == self.sequence.max_length and not self._prompt.window:
            return self._end(delta, "context")
        self._send_scores(delta)
        return delta

    def _choose(self, logits: Floats) -> int:
        constraint, reasoning = self._steering.constraint, self._steering.reasoning
        if reasoning and (forced := reasoning.forced(self._may_write)) is not None:
            return forced
        if constraint:
            constraint.mask(logits)
        return self._steering.sampler.choose(logits)

    def _may_write(self, tokens: Collection[int]) -> bool:
        constraint = self._steering.constraint
        return self._text.between_characters and (not constraint or constraint.allows(tokens))

    def _read(self, token: int) -> str:
        """The text that a token makes certain. Stop strings apply to the answer alone."""
        piece = self._vocab.piece(token)
        constraint, reasoning = self._steering.constraint, self._steering.reasoning
        is_marker = token in self.job.tagged and not (constraint and constraint.spells(token))
        before_answer = reasoning.see(_TAG * is_marker + piece) if reasoning else 0
        stops = () if before_answer else self.job.stop
        if is_marker:
            return self._text.push_marker(piece.decode(), may_stop=not before_answer)
        if token in self._vocab.control:
            # A control token is no text, but clients do name them as stop strings.
            marker = piece.decode(errors="replace")
            return self._text.push_marker(marker) if marker in stops else ""
        if not before_answer:
            return self._text.push(piece)
        passed = self._text.pass_through(piece[:before_answer])
        return passed + self._text.push(piece[before_answer:])

    def _keep_score(self, token: int, offset: int, logprobs: Floats, likeliest: list[int]) -> None:
        def candidate(token: int) -> Candidate:
            return Candidate(
                token, self._vocab.piece(token), max(float(logprobs[token]), _LOWEST_LOGPROB)
            )

        own, alternatives = candidate(token), [candidate(other) for other in likeliest]
        self._unsent.append(ScoredToken(token, own.piece, offset, own.logprob, alternatives))

    def _send_scores(self, delta: Delta) -> None:
        released = len(self._prompt.echo) + self._text.released
        while self._unsent and self._unsent[0].offset < released:
            delta.scored.append(self._unsent.popleft())

    def _end(self, delta: Delta, reason: Literal["eos", "word", "limit", "context"]) -> Delta:
        delta.text += self._text.flush()
        self._send_scores(delta)
        if reason != "word":
            delta.scored += self._unsent
        queued_ms, prompt_ms, generation_ms = self._milliseconds()
        delta.finish = Finish(
            reason=reason,
            word=self._text.word,
            cached_tokens=self.sequence.reused or 0,
            completion_tokens=self.generated,
            reasoning_tokens=self._steering.reasoning.tokens if self._steering.reasoning else 0,
            dropped_tokens=self._dropped,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            queued_ms=queued_ms,
            prompt_ms=prompt_ms,
            generation_ms=generation_ms,
        )
        return delta

    def _milliseconds(self) -> tuple[float, float, float]:
        """Time so far in the queue, on the prompt and generating."""
        now = time.perf_counter()
        started, first = self._started or now, self._first_token or now
        return (started - self._created) * 1e3, (first - started) * 1e3, (now - first) * 1e3
