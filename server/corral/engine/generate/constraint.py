"""Holding one sequence to a grammar."""

from collections.abc import Collection, Mapping

import numpy as np
from llguidance import LLMatcher

from corral.backends.llama.batch import Floats
from corral.engine.drafts.draft import HOPELESS, Draft
from corral.engine.drafts.punctuation import AFTER_FORCED, Guess, Punctuation
from corral.errors import InvalidRequest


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
        """Whether the token is a marker that can only be text as the next token."""
        return token in self._spellings and not self.allows([token])

    @property
    def complete(self) -> bool:
        """Whether only the end of the text may follow."""
        return self._matcher.is_stopped()

    def draft(self, guessed: Draft, most: int) -> Draft:
        """The forced runs, joined by the likeliest allowed token of `guessed` or of punctuation."""
        matcher, previous = self._matcher, self._previous
        draft, chance = Draft([], []), 1.0
        while len(draft.tokens) < most and chance > HOPELESS:
            if tokens := matcher.compute_ff_tokens():
                previous = AFTER_FORCED
            else:
                guesses = filter(
                    None, [_next_of(guessed, draft), self._punctuation.after(previous)]
                )
                allowed = [guess for guess in guesses if matcher.validate_tokens([guess.token])]
                if not allowed:
                    break
                best = max(allowed, key=lambda guess: guess.chance)
                tokens, previous, chance = [best.token], best.token, chance * best.chance
            draft.tokens.extend(tokens)
            draft.chances.extend([chance] * len(tokens))
            matcher = matcher.deep_copy() if matcher is self._matcher else matcher
            if not matcher.consume_tokens(tokens) or matcher.is_stopped():
                break
        return Draft(draft.tokens[:most], draft.chances[:most])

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
        forced, guess = (
            np.count_nonzero(self._allowed) == 1,
            self._punctuation.after(self._previous),
        )
        # A guess that the grammar ruled out would not have been made, so it was not wrong.
        if not forced and (not guess or self._allowed[guess.token : guess.token + 1].any()):
            self._punctuation.note(self._previous, token)
        self._previous = AFTER_FORCED if forced else token

    def _check(self) -> None:
        # A failed matcher allows only the end of the text, which would pass for a clean stop.
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequest(
                f"The reply could not be held to its format: {cause}", code="constraint_failed"
            )


def _next_of(guessed: Draft, so_far: Draft) -> Guess | None:
    at = len(so_far.tokens)
    if len(guessed.tokens) <= at or guessed.tokens[:at] != so_far.tokens:
        return None
    before = guessed.chances[at - 1] if at else 1.0
    return Guess(guessed.tokens[at], guessed.chances[at] / before) if before else None
