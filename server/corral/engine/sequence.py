"""What the scheduler knows of a piece of work."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corral.engine.cache.radix import Tokens
from corral.protocol import Adapters

GROWTH = 64
"""Cells set aside at admission for each sequence's next tokens."""


class Span(NamedTuple):
    """The cells of a picture's tile or of a sound, which are computed whole or not at all.

    Their tokens are negative numbers drawn from the content's hash, so prefixes match as ever.
    """

    start: int
    end: int
    positions: int
    """Fewer than the cells where a model lays a picture out in two dimensions."""
    media: Any


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: Tokens
    scope: str
    max_length: int
    """The most cells that it will ever hold."""
    first_output: int
    """The first position whose logits are still needed. Nothing from there on can be reused."""
    spans: list[Span] = field(default_factory=list)
    boundaries: set[int] = field(default_factory=set)
    """Lengths from which later requests are likely to go on. A chunk ends at each."""
    adapters: Adapters = ()
    caller: str = ""
    computed: int = 0
    slot: int | None = None
    reused: int | None = None
    """How many tokens it found computed when it was first admitted."""
    arrival: int = 0
    arrived_at: int = 0
    """The scheduler's clock at arrival."""
    turn_left: int = 0
    """The steps that it may still generate for, before a key that has no slot can take its own."""

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reserve(self) -> int:
        """The cells that it will soon need, beyond those that it has."""
        return min(len(self.tokens) + GROWTH, self.max_length) - self.computed

    def position(self, length: int) -> int:
        """The model's position for the token that follows the first `length`."""
        return length - sum(s.end - s.start - s.positions for s in self.spans if s.end <= length)

    def whole(self, length: int) -> int:
        """`length`, or less if it would end inside a span."""
        return next((s.start for s in self.spans if s.start < length < s.end), length)

    def span_at(self, start: int) -> Span | None:
        return next((span for span in self.spans if span.start == start), None)

    def chunk_end(self, size: int) -> int:
        """Where the next chunk ends if it may have `size` tokens. A span takes what it needs."""
        start = self.computed
        if span := self.span_at(start):
            return span.end
        stops = (*self.boundaries, *(span.start for span in self.spans))
        return min(start + size, len(self.tokens), *(stop for stop in stops if stop > start))


class Chunk(NamedTuple):
    """Tokens `start` to `end` of a sequence, to be run in one step."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()
    """Guesses at the tokens after them, which the model runs too."""

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def outputs(self) -> int:
        return max(0, self.end - max(self.start, self.sequence.first_output)) + len(self.draft)
