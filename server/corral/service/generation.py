"""A model's reply as a stream of updates, which each dialect puts into its own shape."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import InitVar, dataclass
from typing import Literal, TypeAlias, TypeVar

from corral.chat.parser.reply import Call, ContentText, Part, ReasoningText, ReplyParser, join_parts
from corral.pool.replies import SCORE_BYTES, Replies, scores_in
from corral.protocol import Delta, Generate, ScoredToken
from corral.service.accounts.meter import Meter, Usage
from corral.service.context import RequestContext
from corral.service.threads import LARGE_BYTES

FinishCause: TypeAlias = Literal["eos", "calls", "word", "limit", "context"]
"""`calls` means that the model ended its reply itself, after tool calls that are all whole."""

_MOST_UPDATES, _MOST_BYTES = 128, 2**20
"""The most that a reader is given at once."""
_SCORES_FOR_A_THREAD = 1024
_MOST_UNJOINED_PARTS = 64
_TOKEN_BYTES, _CHARACTER_BYTES = 40, 6
"""The memory of a reply that is kept to its end, beside that of its log probabilities."""

T = TypeVar("T")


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
    """How many tokens a sliding context lost. It is set at the finish."""
    logits: Sequence[float] = ()
    """The logits of the request's `labels`. They are set at the finish."""

    @property
    def content(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is ContentText])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is ReasoningText])

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if type(part) is Call]


@dataclass(eq=False)
class Generation:
    """A job that the worker has accepted."""

    context: RequestContext
    model: str
    job: InitVar[Generate]
    replies: Replies
    meter: Meter
    new_parser: Callable[[], ReplyParser] | None
    """Without a parser, all of the text is content."""
    hides_reasoning: bool

    def __post_init__(self, job: Generate) -> None:
        self.choices = self._open_choices = len(job.prompts) * job.n
        self.prompt_tokens = self.meter.prompt_tokens
        self._parsers: list[ReplyParser] = []
        self.when_read: Callable[[Delta, Update], None] | None = None
        """A callback for each delta, with the update that has been made of it."""

    async def __aiter__(self) -> AsyncIterator[list[Update]]:
        """Each item is what has arrived since the last, so a late reader catches up quickly."""
        if (parser := self.new_parser) and not self._parsers:
            # Each parser reads the message that is continued, which can be most of the request.
            parsers = (parser() for _ in range(self.choices))
            slow = self.context.body_bytes * self.choices > LARGE_BYTES
            self._parsers = (
                await self.context.run_in_thread(list, parsers) if slow else list(parsers)
            )
        memory, replies = self.context.memory, self.replies
        while not self.finished:
            updates = [self._update(await replies.next(Delta))]
            floor = memory.reply_bytes - _MOST_BYTES  # Reading an event frees its bytes.
            while replies.ready and len(updates) < _MOST_UPDATES and memory.reply_bytes > floor:
                updates.append(self._update(await replies.next(Delta)))
            yield updates
            if replies.ready:  # Catching up must not keep the event loop from the others.
                await asyncio.sleep(0)
        replies.close()
        # The callback holds the job and its media, and a transcription has hundreds of jobs.
        with suppress(ValueError):  # An eviction has taken it already.
            memory.when_evicted.remove(replies.cancel)

    @property
    def finished(self) -> bool:
        return not self._open_choices

    async def kept(self) -> AsyncIterator[list[Update]]:
        """The updates, for a reader that keeps them all. They count toward its key's memory."""
        async for updates in self:
            self.context.memory.count_reply(sum(map(_size_kept, updates)))
            if error := self.context.memory.eviction:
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
                if update.finish or len(parts) > _MOST_UNJOINED_PARTS:
                    whole.parts += join_parts(parts)
                    parts.clear()
                if update.finish:
                    update.parts = join_parts(whole.parts)
                    update.tokens, update.scored = whole.tokens, whole.scored
                    wholes[update.choice] = update
        return wholes

    async def formatted(self, formatter: Callable[[Update], T], updates: list[Update]) -> list[T]:
        """Each token has up to a hundred alternatives, so a long reply can take seconds."""
        results = map(formatter, updates)
        slow = sum([scores_in(update.scored) for update in updates]) > _SCORES_FOR_A_THREAD
        return await self.context.run_in_thread(list, results) if slow else list(results)

    @property
    def usage(self) -> Usage:
        """It is known once every choice has finished."""
        return self.meter.usage

    def _update(self, delta: Delta) -> Update:
        parser, finish = self._parsers[delta.choice] if self._parsers else None, delta.finish
        parts: list[Part] = [ContentText(delta.text)] if delta.text else []
        if parser:
            parts = parser.feed(delta.text, last=finish is not None)
        if self.hides_reasoning:
            parts = [part for part in parts if type(part) is not ReasoningText]
        update = Update(delta.choice, parts, delta.tokens, delta.scored, None, None)
        if finish:
            self._open_choices -= 1
            update.dropped_tokens, update.logits = finish.dropped_tokens, delta.logits
            update.finish, update.stop_word = finish.reason, finish.word
            if parser and parser.calls and finish.reason == "eos":
                update.finish = "calls"
            elif parser and parser.in_call and finish.reason == "word":
                update.finish, update.stop_word = "limit", None  # The call was cut short.
        if self.when_read:
            self.when_read(delta, update)
        return update


def _size_kept(update: Update) -> int:
    text = _CHARACTER_BYTES * sum([len(part.text) for part in update.parts])
    return text + _TOKEN_BYTES * len(update.tokens) + SCORE_BYTES * scores_in(update.scored)
