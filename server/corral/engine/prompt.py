"""A prompt that has been checked and tokenized."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from corral.engine.sequence import Sequence, Span
from corral.protocol import Generate


class Window(NamedTuple):
    """When a sequence would hold more than `size` tokens, those after the first `keep` go."""

    size: int
    keep: int
    discard: int


@dataclass(slots=True)
class Prompt:
    tokens: list[int]
    spans: list[Span] = field(default_factory=list)
    boundaries: frozenset[int] = frozenset()
    echo: str = ""
    """The text to send ahead of the continuation."""
    offsets: tuple[int, ...] = ()
    """Where each token starts in `echo`, if the prompt is to be scored."""
    window: Window | None = None
    dropped: int = 0
    """Tokens that the window had no room for."""

    def sequence(self, job: Generate, scope: str, ctx_size: int) -> Sequence:
        size, most = len(self.tokens), self.window.size if self.window else ctx_size
        return Sequence(
            tokens=array("i", self.tokens),
            scope=scope,
            max_length=most if job.max_tokens is None else min(size + job.max_tokens, most),
            first_output=0 if self.offsets else size - 1,
            spans=self.spans,
            boundaries=set(self.boundaries),
            adapters=job.adapters,
        )
