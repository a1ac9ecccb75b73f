"""Following a sequence in and out of its reasoning, and ending that when its budget is spent."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from corral.protocol import ReasoningRules

_RECENT_BYTES = 400
"""This much recent text holds any tag, or the head of a tool call with the longest name."""


class ReasoningWatch:
    def __init__(self, rules: ReasoningRules, closing: Sequence[int]) -> None:
        """`closing` are the tokens that end reasoning early."""
        self.tokens = 0
        self._rules = rules
        self._open, self._close = rules.open.encode(), rules.close.encode()
        self._call_heads = [re.compile(pattern.encode()) for pattern in rules.call_heads]
        self._headers = re.compile(rules.headers.encode())
        self._closing = closing
        self._forcing: deque[int] = deque()
        self._phase: Literal["before", "inside", "closed", "answer"]
        self._phase = "inside" if rules.opened else "before"
        self._recent = b""

    def forced(self, may_write: Callable[[Sequence[int]], bool]) -> int | None:
        """The token that must come next, if the budget is spent and the closing may be written."""
        budget = self._rules.budget
        spent = self._phase == "inside" and budget is not None and self.tokens >= budget
        if spent and not self._forcing and may_write(self._closing):
            self._forcing += self._closing
        return self._forcing.popleft() if self._forcing else None

    def see(self, piece: bytes) -> int:
        """Read a token, tagged if it is a marker. Return how many bytes precede the answer."""
        self._recent = self._recent[-_RECENT_BYTES:] + piece
        if self._phase == "inside":
            self.tokens += 1
            if self._close in self._recent:
                self._phase, self._recent = "closed", self._recent.partition(self._close)[2]
            else:
                if any(head.search(self._recent) for head in self._call_heads):
                    self._phase, self._recent = "answer", b""
                return len(piece)
        if self._opens():
            self._phase, self._recent = "inside", b""
            return len(piece)
        begun = self._recent.lstrip()
        if begun and self._phase != "answer" and self._headers.match(begun):
            return len(piece)
        if self._phase == "closed":  # The line breaks after the closing tag are no part of either.
            answer = self._recent.lstrip(b"\n")
            self._phase = "before" if answer else "closed"
            return len(piece) - len(answer)
        if not self._open.startswith(begun):
            self._phase = "answer"
        return 0

    def _opens(self) -> bool:
        if self._rules.opens_anywhere:
            return self._open in self._recent
        return self._phase != "answer" and self._recent.lstrip().startswith(self._open)
