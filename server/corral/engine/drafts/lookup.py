"""Guessing a sequence's next tokens from the last time that it said the same thing."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from corral.engine.drafts.draft import Draft, Odds

_MATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 32)
"""The lengths of match that are searched for, and told apart."""
_PRIORS = (0.1, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.9, 0.95)
"""How often the token after such a match comes again, until a reply has shown its own habits."""
_NO_TOKEN = chr(0x10FFFF)


class Lookup:
    """Tokens are kept as the characters of a string, which is the fastest thing to search."""

    def __init__(self, prompt: Iterable[int], prediction: Sequence[int] = ()) -> None:
        """`prediction` is what the client expects the reply to be."""
        self._text = _as_text(prediction) + _NO_TOKEN + _as_text(prompt)
        self._next = 0
        """Where the token after the match stands."""
        self._matched = _MATCHES[-2] if prediction else 0
        self._odds = Odds(_PRIORS)

    def see(self, token: int) -> None:
        """Every token says whether a guess would have been right, drafted or not."""
        self._text += chr(token)
        if self._matched:
            right = self._text[self._next] == self._text[-1]
            self._odds.note(_kind(self._matched), right)
            self._matched = self._matched + 1 if right else 0
            self._next += 1

    def draft(self, most: int) -> Draft:
        if self._matched < _MATCHES[-2]:
            self._search()
        draft, chance = Draft([], []), 1.0
        following = self._text[self._next : self._next + most] if self._matched else ""
        for matched, character in enumerate(following.partition(_NO_TOKEN)[0], self._matched):
            chance *= self._odds[_kind(matched)]
            draft.tokens.append(ord(character))
            draft.chances.append(chance)
        return draft

    def _search(self) -> None:
        text = self._text
        for length in _MATCHES:
            if length > self._matched:
                start = text.rfind(text[-length:], 0, -1)
                if start < 0:
                    return
                self._next, self._matched = start + length, length


def _kind(matched: int) -> int:
    return bisect_right(_MATCHES, matched) - 1


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token) if token >= 0 else _NO_TOKEN for token in tokens])
