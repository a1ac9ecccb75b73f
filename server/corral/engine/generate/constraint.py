"""Holding one sequence to a grammar."""

from collections.abc import Collection, Mapping

import numpy as np
from llguidance import LLMatcher

from corral.backends.llama.batch import Floats
from corral.engine.drafts.draft import MIN_CHANCE, Draft
from corral.engine.drafts.punctuation import AFTER_FORCED, DraftToken, Punctuation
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
        """Whether `token` is a marker that the grammar allows here only as its spelling."""
        return token in self._spellings and not self.allows([token])

    @property
    def complete(self) -> bool:
        """Whether only the end of the text may follow."""
        return self._matcher.is_stopped()

    def draft(self, proposed: Draft, most: int) -> Draft:
        """Draft what the grammar forces. Where it forces nothing, try `proposed` or punctuation."""
        matcher, previous = self._matcher, self._previous
        draft, chance = Draft([], []), 1.0
        while len(draft.tokens) < most and chance > MIN_CHANCE:
            if tokens := matcher.compute_ff_tokens():
                previous = AFTER_FORCED
            else:
                options = _next_of(proposed, draft), self._punctuation.after(previous)
                allowed = [o for o in options if o and matcher.validate_tokens([o.token])]
                if not allowed:
                    break
                best = max(allowed, key=lambda option: option.chance)
                tokens, previous, chance = [best.token], best.token, chance * best.chance
            draft.tokens.extend(tokens)
            draft.chances.extend([chance] * len(tokens))
            matcher = matcher.deep_copy() if matcher is self._matcher else matcher
            if not matcher.consume_tokens(tokens) or matcher.is_stopped():
                break
        return draft.cut(most)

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


def _next_of(proposed: Draft, so_far: Draft) -> DraftToken | None:
    at = len(so_far.tokens)
    if len(proposed.tokens) <= at or proposed.tokens[:at] != so_far.tokens:
        return None
    before = proposed.chances[at - 1] if at else 1.0
    return DraftToken(proposed.tokens[at], proposed.chances[at] / before) if before else None
