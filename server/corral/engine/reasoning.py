"""Counting a sequence's reasoning, and ending it when its budget is spent."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

from corral.protocol import ReasoningRules


class ReasoningWatch:
    def __init__(self, rules: ReasoningRules, closing: Sequence[int]) -> None:
        """`closing` are the tokens that end reasoning early."""
        self.tokens = 0
        self._open, self._close = rules.open.encode(), rules.close.encode()
        self._budget = rules.budget
        self._closing = deque(closing)
        self._phase: Literal["before", "inside", "after"] = "inside" if rules.opened else "before"
        self._forcing = False
        self._recent = b""

    @property
    def thinking(self) -> bool:
        return self._phase == "inside"

    def forced(self, *, between_characters: bool) -> int | None:
        """The token that must come next, if the budget is spent."""
        spent = self._budget is not None and self.tokens >= self._budget
        self._forcing |= self.thinking and spent and between_characters
        return (
            self._closing.popleft() if self._forcing and self.thinking and self._closing else None
        )

    def see(self, piece: bytes) -> None:
        if self._phase == "before":
            self._recent = (self._recent + piece).lstrip()
            if self._recent.startswith(self._open):
                self._phase = "inside"
            elif not self._open.startswith(self._recent):
                self._phase = "after"
        elif self._phase == "inside":
            self.tokens += 1
            self._recent = self._recent[-len(self._close) :] + piece
            if self._close in self._recent:
                self._phase = "after"
