"""A sequence, which is all that the scheduler knows of a choice, and the chunks that it runs in."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corral.engine.cache.radix import Tokens
from corral.engine.drafts.tree import Draft
from corral.protocol import Adapters
from corral.protocol.background import is_background

_RESERVED_TOKENS = 64
"""Admission keeps this many cells free for the next tokens of each running sequence."""


class Span(NamedTuple):
    """The cells of a picture's tile or of a sound, which are computed whole or not at all.

    Their tokens are negative numbers drawn from the content's hash, so they match as text does.
    """

    start: int
    end: int
    positions: int
    """A model that lays a picture out in two dimensions gives it fewer positions than cells."""
    media: Any


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: Tokens
    scope: str
    """Only sequences with the same cache scope share cells."""
    max_length: int
    logits_from: int
    """The first token whose logits are still needed. It advances, and no cache match passes it."""
    spans: list[Span] = field(default_factory=list)
    boundaries: set[int] = field(default_factory=set)
    """The lengths at which other prompts are likely to fork from this one. Chunks end there."""
    adapters: Adapters = ()
    caller: str = ""
    computed: int = 0
    """How many of the tokens are in the KV memory."""
    slot: int | None = None
    reused: int | None = None
    """How many tokens the cache had supplied when the sequence first ran."""
    arrival_order: int = 0
    queued_at: int = 0
    """How many tokens the scheduler had run when the sequence began to wait."""
    steps_left: int = 0
    """The decode steps left in its time slice. Below zero, it counts those beyond the slice."""

    @property
    def running(self) -> bool:
        return self.slot is not None

    @property
    def background(self) -> bool:
        return is_background(self.caller)

    @property
    def gap(self) -> int:
        """The tokens that remain to be computed: one in decode, and more in prefill."""
        return len(self.tokens) - self.computed

    @property
    def claimed_cells(self) -> int:
        """The cells that it has or will soon need."""
        return min(len(self.tokens) + _RESERVED_TOKENS, self.max_length)

    def position(self, length: int) -> int:
        """The model's position for the token that follows the first `length`."""
        return length - sum(s.end - s.start - s.positions for s in self.spans if s.end <= length)

    def without_partial_span(self, length: int) -> int:
        return next((s.start for s in self.spans if s.start < length < s.end), length)

    def span_at(self, start: int) -> Span | None:
        return next((span for span in self.spans if span.start == start), None)

    def chunk_end(self, size: int) -> int:
        """Where the next chunk ends if it may have `size` tokens. A span is never cut."""
        start = self.computed
        if span := self.span_at(start):
            return span.end
        stops = (*self.boundaries, *(span.start for span in self.spans))
        return min(start + size, len(self.tokens), *(stop for stop in stops if stop > start))


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, and a draft of the next ones, to run in one step."""

    sequence: Sequence
    start: int
    end: int
    draft: Draft = ()
    spare_slots: tuple[int, ...] = ()
    """The slots that are lent to the draft's branches."""

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def outputs(self) -> int:
        """How many rows of logits the model must return for it."""
        return max(0, self.end - max(self.start, self.sequence.logits_from)) + len(self.draft)
