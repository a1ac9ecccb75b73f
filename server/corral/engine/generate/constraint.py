"""Holding one sequence to a grammar."""

from collections.abc import Collection, Mapping

import numpy as np
from llguidance import LLMatcher

from corral.backends.llama.batch import Floats
from corral.engine.drafts.punctuation import AFTER_FORCED, Punctuation
from corral.engine.drafts.tree import Guesses, with_guess
from corral.errors import InvalidRequest

_LEAST_LEFT = 0.05


class Constraint:
    def __init__(
        self, matcher: LLMatcher, spellings: Mapping[int, list[int]], punctuation: Punctuation
    ) -> None:
        """`spellings` has ordinary tokens for each marker that is also text, such as `<code>`.

        llguidance takes a marker only where a grammar names it. The model knows no other way to
        write that text, so here the marker stands for its spelling wherever that is allowed.
        """
        self._matcher = matcher
        self._spellings = spellings
        self._punctuation = punctuation
        self._previous = AFTER_FORCED
        self._allowed = np.ones(0, np.bool_)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._spellings, self._punctuation)

    def allows(self, tokens: Collection[int]) -> bool:
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def spells(self, token: int) -> bool:
        """Whether `token` is a marker that the grammar allows here only as its spelling."""
        return token in self._spellings and not self.allows([token])

    @property
    def complete(self) -> bool:
        """Whether only the end of the text may follow."""
        return self._matcher.is_stopped()

    def lookahead(self) -> "Lookahead":
        return Lookahead(self._matcher, self._punctuation, self._previous)

    def mask(self, logits: Floats) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        self._allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        for marker, spelling in self._spellings.items():
            self._allowed[marker] = self._allowed[marker] or self.allows(spelling)
        np.putmask(logits, ~self._allowed, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_tokens(self._spellings[token] if self.spells(token) else [token])
        self._check()
        forced = np.count_nonzero(self._allowed) == 1
        usual = self._punctuation.after(self._previous)
        # Punctuation that the grammar ruled out would not have been drafted, so it was not wrong.
        if not forced and (not usual or self._allowed[usual.token : usual.token + 1].any()):
            self._punctuation.note(self._previous, token)
        self._previous = AFTER_FORCED if forced else token

    def _check(self) -> None:
        # A failed matcher allows only the end of the text, which would pass for a clean stop.
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequest(
                f"The reply could not be held to its format: {cause}", code="constraint_failed"
            )


class Lookahead:
    """What the grammar allows after a drafted path. It never advances the matcher that it has."""

    def __init__(
        self,
        matcher: LLMatcher,
        punctuation: Punctuation,
        previous: int,
        forced: list[int] | None = None,
        passed: int = 0,
    ) -> None:
        """`forced` is what must follow the matcher's state, and the path has `passed` of that."""
        self._matcher, self._punctuation, self._previous = matcher, punctuation, previous
        self._forced = matcher.compute_ff_tokens() if forced is None else forced
        self._passed = passed

    @property
    def leaves_no_choice(self) -> bool:
        return bool(self._forced) or self._matcher.is_stopped()

    def after(self, token: int) -> "Lookahead":
        forced, passed, punctuation = self._forced, self._passed + 1, self._punctuation
        if passed < len(forced):
            return Lookahead(self._matcher, punctuation, AFTER_FORCED, forced, passed)
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(forced or [token])
        return Lookahead(matcher, punctuation, AFTER_FORCED if forced else token)

    def fit(self, guesses: Guesses) -> Guesses:
        """The guesses that are allowed, with the model's usual punctuation among them."""
        if self.leaves_no_choice:
            return dict.fromkeys(self._forced[self._passed : self._passed + 1], 1.0)
        allowed = {token: each for token, each in guesses.items() if self._allows(token)}
        # What the grammar rules out goes to all other tokens, guessed or not.
        left = max(1 - sum(guesses.values()) + sum(allowed.values()), _LEAST_LEFT)
        allowed = {token: each / left for token, each in allowed.items()}
        usual = self._punctuation.after(self._previous)
        if usual and usual.chance > allowed.get(usual.token, 0) and self._allows(usual.token):
            return with_guess(allowed, *usual)
        return allowed

    def _allows(self, token: int) -> bool:
        return bool(self._matcher.validate_tokens([token]))
