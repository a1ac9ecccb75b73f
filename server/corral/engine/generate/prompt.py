"""A prompt that has been checked and tokenized."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from corral.engine.cache.radix import Tokens
from corral.engine.sequence import Sequence, Span
from corral.protocol import Generate


class Window(NamedTuple):
    """A sequence that outgrows `size` tokens drops the `discard` after its first `keep`."""

    size: int
    keep: int
    discard: int


@dataclass(slots=True)
class Prompt:
    tokens: Tokens
    spans: list[Span] = field(default_factory=list)
    boundaries: frozenset[int] = frozenset()
    echo: str = ""
    """The text to send ahead of the continuation, if the prompt is to be scored."""
    offsets: tuple[int, ...] = ()
    """Where each token starts in `echo`."""
    unscored_echo: str = ""
    """An echo without scores. It can be megabytes long, so choices share it in a delta apart."""
    window: Window | None = None
    dropped: int = 0
    """How many of the prompt's tokens were dropped to fit the window."""
    read_at: float = field(default_factory=time.perf_counter)
    """When its choices began to wait, though they may be made later."""

    def sequence(self, job: Generate, scope: str, ctx_size: int) -> Sequence:
        size, most = len(self.tokens), self.window.size if self.window else ctx_size
        return Sequence(
            tokens=self.tokens[:],
            scope=scope,
            max_length=most if job.max_tokens is None else min(size + job.max_tokens, most),
            logits_from=0 if self.offsets else size - 1,
            spans=self.spans,
            boundaries=set(self.boundaries),
            adapters=job.adapters,
            caller=job.caller,
        )

    def release_media(self) -> None:
        """Free the pixels that were never encoded, because the cache had their cells."""
        for span in self.spans:
            span.media.medium.release()
