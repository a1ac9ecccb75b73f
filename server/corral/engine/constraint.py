"""Holding one sequence to a grammar."""

import numpy as np
from llguidance import LLMatcher

from corral.errors import CorralError
from corral.llama.batch import Floats


class Constraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Whether only the end of the text may follow."""
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def allowed(self, tokens: list[int]) -> int:
        """How many of `tokens` could come next."""
        return self._matcher.validate_tokens(tokens)

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        np.putmask(logits, ~allowed, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        # A failed matcher allows only the end of the text, which would pass for a clean stop.
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise CorralError(
                f"The reply could not be held to its format: {cause}", code="constraint_failed"
            )
