"""Drafting by prompt lookup: what followed the latest tokens the last time that they came."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from corral.engine.drafts.draft import AcceptanceRates, Draft

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_PRIORS = (0.1, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.9, 0.95)
"""How often, as a rule, the token after a match of each length comes again."""
_NO_TOKEN = chr(0x10FFFF)


class Lookup:
    """Tokens are kept as the characters of a string, which is the fastest thing to search."""

    def __init__(self, prompt: Iterable[int], prediction: Sequence[int] = ()) -> None:
        """`prediction` is what the client expects the reply to be."""
        self._text = _as_text(prediction) + _NO_TOKEN + _as_text(prompt)
        self._next = 0
        """The index in the text of the token that follows the match."""
        self._matched = _MATCH_LENGTHS[-2] if prediction else 0
        self._rates = AcceptanceRates(_PRIORS)

    def see(self, token: int) -> None:
        """Add a token, and learn whether a draft would have had it, even if none was made."""
        self._text += chr(token)
        if self._matched:
            right = self._text[self._next] == self._text[-1]
            self._rates.note(_kind(self._matched), right)
            self._matched = self._matched + 1 if right else 0
            self._next += 1

    def draft(self, most: int) -> Draft:
        if self._matched < _MATCH_LENGTHS[-2]:
            self._search()
        draft, chance = Draft([], []), 1.0
        following = self._text[self._next : self._next + most] if self._matched else ""
        for matched, character in enumerate(following.partition(_NO_TOKEN)[0], self._matched):
            chance *= self._rates[_kind(matched)]
            draft.tokens.append(ord(character))
            draft.chances.append(chance)
        return draft

    def _search(self) -> None:
        text = self._text
        for length in _MATCH_LENGTHS:
            if length > self._matched:
                start = text.rfind(text[-length:], 0, -1)
                if start < 0:
                    return
                self._next, self._matched = start + length, length


def _kind(matched: int) -> int:
    return bisect_right(_MATCH_LENGTHS, matched) - 1


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token) if token >= 0 else _NO_TOKEN for token in tokens])
