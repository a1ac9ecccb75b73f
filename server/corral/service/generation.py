"""A request for text, and its reply as a stream of updates. Every dialect speaks through these."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.parser.reply import Call, ContentText, Part, ReasoningText, ReplyParser, join_parts
from corral.config.overflow import OverflowOptions
from corral.config.sampling import SamplingOptions
from corral.pool.replies import SCORE_BYTES, Replies, scores_in
from corral.protocol import Delta, Finish, Infill, Rendered, ScoredToken, Text
from corral.service.context import VISIT
from corral.service.metrics import metrics_of
from corral.service.threads import LARGE_BYTES, run_in_thread

FinishCause: TypeAlias = Literal["eos", "calls", "word", "limit", "context"]
"""`calls` is an end of the model's own after tool calls, all of which are then whole."""

_MOST_AT_ONCE = 128
_MOST_BYTES_AT_ONCE = 2**20
_SCORES_WORDED_AT_ONCE = 1024
_LOOSE_PARTS = 64
_TOKEN_BYTES, _CHARACTER_BYTES = 40, 6
"""The memory of a reply that is kept to its end, beside that of its log probabilities."""

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    model: str | None
    prompt: Conversation | Infill | list[Text] | list[Rendered]
    sampling: SamplingOptions
    output: OutputFormat | None = None
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    echo: bool = False
    labels: Sequence[int] = ()
    cache_prompt: bool = True
    cache_salt: str = ""
    overflow: OverflowOptions = field(default_factory=OverflowOptions)
    lora: Sequence[tuple[int, float]] | None = None
    """Adapters by id and scale. None leaves those of the model's name."""
    slot: int = 0
    prediction: str = ""
    hides_reasoning: bool = False
    """The model may reason, but the reply leaves that out."""


@dataclass(slots=True)
class Update:
    """What is new in one choice."""

    choice: int
    parts: list[Part]
    tokens: list[int]
    scored: list[ScoredToken]
    finish: FinishCause | None
    stop_word: str | None
    dropped_tokens: int = 0
    """What a sliding context lost, known at the finish."""
    logits: Sequence[float] = ()
    """Of the request's labels, at the finish."""

    @property
    def words(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is ContentText])

    @property
    def thoughts(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is ReasoningText])

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if type(part) is Call]


@dataclass(frozen=True, slots=True)
class Usage:
    """Each prompt is counted once. Times are those of the slowest choice."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    prompt_ms: float
    generation_ms: float
    first_token_ms: float
    total_ms: float


class Generation:
    """A job that the worker has accepted."""

    def __init__(
        self,
        model: str,
        replies: Replies,
        *,
        prompts: int,
        n: int,
        prompt_tokens: int,
        parser: Callable[[], ReplyParser] | None,
        hides_reasoning: bool = False,
    ) -> None:
        """Without a parser, all of the text is words."""
        self.model = model
        self.choices = prompts * n
        self.prompt_tokens = prompt_tokens
        self._replies = replies
        self._n = n
        self._hides_reasoning = hides_reasoning
        self._new_parser = parser
        self._parsers: list[ReplyParser] = []
        self._endings: dict[int, Finish] = {}
        self._metrics, self._visit = metrics_of(model), VISIT.get()
        self._seconds_to_worker = self._visit.seconds

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        """Each item is what has arrived since the last, so a late reader catches up quickly."""
        if (parser := self._new_parser) and not self._parsers:
            # Each reads the message that is continued, which can be most of the request.
            parsers = (parser() for _ in range(self.choices))
            slow = self._visit.body_bytes * self.choices > LARGE_BYTES
            self._parsers = await run_in_thread(list, parsers) if slow else list(parsers)
        memory = self._visit.memory
        while not self.finished:
            updates = [self._update(await self._replies.next(Delta))]
            enough = memory.reply_bytes - _MOST_BYTES_AT_ONCE
            while (
                self._replies.ready and len(updates) < _MOST_AT_ONCE and memory.reply_bytes > enough
            ):
                updates.append(self._update(await self._replies.next(Delta)))
            self._measure(updates)
            yield updates
            if self._replies.ready:  # Catching up must not keep the event loop from the others.
                await asyncio.sleep(0)
        self._replies.close()

    @property
    def finished(self) -> bool:
        return len(self._endings) == self.choices

    async def kept(self) -> AsyncIterator[list[Update]]:
        """The same, for a reader that keeps all of the reply, which counts against its key."""
        async for updates in self:
            self._visit.memory.count_reply(sum(map(_size_kept, updates)))
            if error := self._visit.memory.eviction:
                raise error
            yield updates

    async def fold(self) -> list[Update]:
        """The whole reply, as one update for each choice."""
        wholes = [Update(choice, [], [], [], None, None) for choice in range(self.choices)]
        loose: list[list[Part]] = [[] for _ in wholes]
        async for updates in self.kept():
            for update in updates:
                whole, parts = wholes[update.choice], loose[update.choice]
                whole.tokens += update.tokens
                whole.scored += update.scored
                parts += update.parts
                # A part for each token would take twenty times the memory of its text.
                if update.finish or len(parts) > _LOOSE_PARTS:
                    whole.parts += join_parts(parts)
                    parts.clear()
                if update.finish:
                    update.parts = join_parts(whole.parts)
                    update.tokens, update.scored = whole.tokens, whole.scored
                    wholes[update.choice] = update
        return wholes

    def usage(self) -> Usage:
        """Known once every choice has ended."""
        return self._usage

    @cached_property
    def _usage(self) -> Usage:
        endings = [self._endings[choice] for choice in range(self.choices)]
        by_prompt = [endings[at : at + self._n] for at in range(0, self.choices, self._n)]
        return Usage(
            prompt_tokens=self.prompt_tokens,
            # What one choice takes from its sibling was computed for this request.
            cached_tokens=sum(min(e.cached_tokens for e in siblings) for siblings in by_prompt),
            completion_tokens=sum(e.completion_tokens for e in endings),
            reasoning_tokens=sum(e.reasoning_tokens for e in endings),
            drafted_tokens=sum(e.drafted_tokens for e in endings),
            accepted_tokens=sum(e.accepted_tokens for e in endings),
            prompt_ms=max(e.prompt_ms for e in endings),
            generation_ms=max(e.generation_ms for e in endings),
            first_token_ms=max(e.queued_ms + e.prompt_ms for e in endings),
            total_ms=max(e.queued_ms + e.prompt_ms + e.generation_ms for e in endings),
        )

    def _measure(self, updates: list[Update]) -> None:
        metrics, visit = self._metrics, self._visit
        metrics.output_began(visit)
        tokens = sum([len(update.tokens) for update in updates])
        metrics.generated_tokens.inc(tokens)
        visit.count("generated_tokens", tokens)
        if self.finished:  # The two go in together, so that their ratio is always the hit rate.
            cached = self.usage().cached_tokens
            metrics.prompt_tokens.inc(self.prompt_tokens)
            metrics.cached_tokens.inc(cached)
            visit.count("prompt_tokens", self.prompt_tokens)
            visit.count("cached_tokens", cached)

    def _update(self, delta: Delta) -> Update:
        parser, ending = self._parsers[delta.choice] if self._parsers else None, delta.finish
        parts: list[Part] = [ContentText(delta.text)] if delta.text else []
        if parser:
            parts = parser.feed(delta.text, last=ending is not None)
        if self._hides_reasoning:
            parts = [part for part in parts if type(part) is not ReasoningText]
        update = Update(delta.choice, parts, delta.tokens, delta.scored, None, None)
        if ending:
            self._endings[delta.choice] = ending
            self._metrics.choice_ended(ending, self._seconds_to_worker)
            update.dropped_tokens, update.logits = ending.dropped_tokens, delta.logits
            update.finish, update.stop_word = ending.reason, ending.word
            if parser and parser.calls and ending.reason == "eos":
                update.finish = "calls"
            elif parser and parser.in_call and ending.reason == "word":
                update.finish, update.stop_word = "limit", None  # Half a call is no clean stop.
        return update


def _size_kept(update: Update) -> int:
    text = _CHARACTER_BYTES * sum([len(part.text) for part in update.parts])
    return text + _TOKEN_BYTES * len(update.tokens) + SCORE_BYTES * scores_in(update.scored)


async def worded(wording: Callable[[Update], T], updates: list[Update]) -> list[T]:
    """Each score has up to a hundred alternatives, so a long reply's can take seconds to word."""
    long = sum([scores_in(update.scored) for update in updates]) > _SCORES_WORDED_AT_ONCE
    return await run_in_thread(list, map(wording, updates)) if long else list(map(wording, updates))
