"""One continuation of one prompt: it is given logits, and gives deltas."""

import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, Literal

from corral.backends.llama.batch import Floats
from corral.backends.llama.vocab import Vocab
from corral.engine.cache.state_store import Prefix
from corral.engine.drafts.tree import Draft, Path
from corral.engine.generate.constraint import Constraint
from corral.engine.generate.guesser import Guesser
from corral.engine.generate.prompt import Prompt
from corral.engine.generate.reasoning import ReasoningWatch
from corral.engine.generate.sampling import Sampler, log_probabilities
from corral.engine.generate.text import TextStream
from corral.engine.sequence import Sequence
from corral.protocol import Activity, Candidate, Delta, Finish, Generate, ScoredToken, Totals
from corral.text.markers import TAG

_TAG = TAG.encode()
_LOWEST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON cannot hold."""


@dataclass(eq=False)
class Choice:
    job: Generate
    index: int
    prompt: Prompt
    sequence: Sequence
    vocab: Vocab
    sampler: Sampler
    constraint: Constraint | None
    reasoning: ReasoningWatch | None
    guesser: Guesser | None
    """A choice without a guesser takes no drafts of any kind."""

    def __post_init__(self) -> None:
        self.prompt_prefix = Prefix(self.sequence.scope, self.sequence.tokens[:])
        """The prompt as the cache knows it, which sliding does not change."""
        self.generated = self._drafted = self._accepted = 0
        self._dropped = self.prompt.dropped
        self._text = TextStream(self.job.stop)
        self._unsent_scores: deque[ScoredToken] = deque()
        """A score is held back with its text, so that it never gives a stop string away."""
        self._started_at: float | None = None
        self._first_token_at: float | None = None
        if self.prompt.offsets:
            first = self.prompt.tokens[0]
            self._unsent_scores.append(ScoredToken(first, self.vocab.piece(first), 0, None, []))

    def overflow(self) -> tuple[int, int] | None:
        """How many tokens to keep and how many to drop after them, if the window is overfull."""
        window = self.prompt.window
        if not window or len(self.sequence.tokens) <= window.size:
            return None
        self._dropped += window.discard
        return window.keep, window.discard

    def start(self) -> None:
        """Note that the model is about to work on this choice."""
        self._started_at = self._started_at or time.perf_counter()

    @property
    def draft_room(self) -> int:
        """The most tokens that a draft may have now."""
        sequence, length = self.sequence, len(self.sequence.tokens)
        decoding = self.generated and sequence.gap == 1
        # A checkpoint at a boundary would be taken before rejected tokens are undone.
        if not decoding or length in sequence.boundaries:
            return 0
        return max(sequence.max_length - length - 1, 0)

    def advance(self, rows: Floats, draft: Draft = ()) -> list[Delta]:
        """Score prompt tokens or sample new ones, from the logits of a chunk and its draft."""
        tokens, computed = self.sequence.tokens, self.sequence.computed
        known = len(rows) - len(draft)
        for following, logits in enumerate(rows[:known], computed - known + 1):
            if following == len(tokens):
                return self._verify(rows[known - 1 :], draft)
            scores = log_probabilities(logits, self.job.logprobs or 0)
            self._keep_score(tokens[following], self.prompt.offsets[following], *scores)
        return []

    def _verify(self, rows: Floats, draft: Draft) -> list[Delta]:
        """Sample as usual, and go on for as long as the draft has the path that was sampled."""
        self._drafted += len(draft)
        row_after = {node.path: row for row, node in enumerate(draft, 1)}
        deltas = [self._generate(rows[0])]
        path: Path = ()
        while not deltas[-1].finish and (path := (*path, *deltas[-1].tokens)) in row_after:
            self._accepted += 1
            deltas.append(self._generate(rows[row_after[path]]))
        return deltas

    def count_prompt(self, totals: Totals) -> None:
        """Add the prompt's figures to `totals`, once the choice has given its first delta."""
        totals.prompt_tokens += len(self.prompt.tokens)
        totals.cached_tokens += self.sequence.reused or 0

    def activity(self) -> Activity:
        working: Final = "generating" if self.generated else "processing_prompt"
        _, prompt_ms, generation_ms = self._milliseconds()
        return Activity(
            job=self.job.id,
            kind="completion",
            state=working if self.sequence.running else "queued",
            prompt_tokens=len(self.prompt.tokens),
            completion_tokens=self.generated,
            prompt_ms=prompt_ms,
            generation_ms=generation_ms,
        )

    def _generate(self, logits: Floats) -> Delta:
        delta = Delta(self.job.id, self.index, "")
        if self._first_token_at is None:
            self._first_token_at = time.perf_counter()
            delta.text, delta.scored = self.prompt.echo, list(self._unsent_scores)
            self._unsent_scores.clear()
        if self.job.max_tokens == 0:
            delta.logits = logits[self.job.labels].tolist()
            return self._finish(delta, "limit")

        top = self.job.logprobs
        scores = None if top is None else log_probabilities(logits, top)
        token = self._choose(logits)
        self.sequence.tokens.append(token)
        self.generated += 1
        if self.guesser:
            self.guesser.lookup.see(token)
        delta.tokens = [token]
        if token in self.vocab.eog:
            return self._finish(delta, "eos")

        if scores:
            self._keep_score(token, len(self.prompt.echo) + self._text.length, *scores)
        delta.text += self._read(token)
        if self._text.word is not None:
            return self._finish(delta, "word")
        if self.constraint:
            self.constraint.accept(token)
            if self.constraint.complete:
                return self._finish(delta, "eos")
        if self.generated == self.job.max_tokens:
            return self._finish(delta, "limit")
        if len(self.sequence.tokens) == self.sequence.max_length and not self.prompt.window:
            return self._finish(delta, "context")
        self._send_scores(delta)
        return delta

    def _choose(self, logits: Floats) -> int:
        if self.reasoning and (forced := self.reasoning.forced(self._may_write)) is not None:
            return forced
        if self.constraint:
            self.constraint.mask(logits)
        return self.sampler.choose(logits)

    def _may_write(self, tokens: Collection[int]) -> bool:
        constraint = self.constraint
        return self._text.between_characters and (not constraint or constraint.allows(tokens))

    def _read(self, token: int) -> str:
        """The text that a token makes certain. Stop strings apply to the answer alone."""
        piece = self.vocab.piece(token)
        spelt = self.constraint and self.constraint.spells(token)
        is_marker = token in self.job.tagged and not spelt
        before_answer = self.reasoning.see(_TAG * is_marker + piece) if self.reasoning else 0
        stops = () if before_answer else self.job.stop
        if is_marker:
            return self._text.push_marker(piece.decode(), may_stop=not before_answer)
        if token in self.vocab.control:
            # A control token is no text, but clients do name them as stop strings.
            marker = piece.decode(errors="replace")
            return self._text.push_marker(marker) if marker in stops else ""
        if not before_answer:
            return self._text.push(piece)
        passed = self._text.pass_through(piece[:before_answer])
        return passed + self._text.push(piece[before_answer:])

    def _keep_score(self, token: int, offset: int, logprobs: Floats, likeliest: list[int]) -> None:
        own, *alternatives = (
            Candidate(each, self.vocab.piece(each), max(float(logprobs[each]), _LOWEST_LOGPROB))
            for each in (token, *likeliest)
        )
        self._unsent_scores.append(ScoredToken(token, own.piece, offset, own.logprob, alternatives))

    def _send_scores(self, delta: Delta) -> None:
        released = len(self.prompt.echo) + self._text.released
        while self._unsent_scores and self._unsent_scores[0].offset < released:
            delta.scored.append(self._unsent_scores.popleft())

    def _finish(self, delta: Delta, reason: Literal["eos", "word", "limit", "context"]) -> Delta:
        if self.guesser and self.generated:
            self.guesser.history.replies.add(self.sequence.tokens[-self.generated :])
        delta.text += self._text.flush()
        self._send_scores(delta)
        if reason != "word":
            delta.scored += self._unsent_scores
        queued_ms, prompt_ms, generation_ms = self._milliseconds()
        delta.finish = Finish(
            reason=reason,
            word=self._text.word,
            cached_tokens=self.sequence.reused or 0,
            completion_tokens=self.generated,
            reasoning_tokens=self.reasoning.tokens if self.reasoning else 0,
            dropped_tokens=self._dropped,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            queued_ms=queued_ms,
            prompt_ms=prompt_ms,
            generation_ms=generation_ms,
        )
        return delta

    def _milliseconds(self) -> tuple[float, float, float]:
        """The time spent so far in the queue, in prefill and in decode."""
        now = time.perf_counter()
        started, first = self._started_at or now, self._first_token_at or now
        return (started - self.prompt.read_at) * 1e3, (first - started) * 1e3, (now - first) * 1e3
