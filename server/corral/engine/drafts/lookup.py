"""Guessing by prompt lookup: what followed the latest tokens the last time that they came."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from corral.engine.drafts.chances import MovingAverage
from corral.engine.drafts.tree import Path

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_PRIORS = (0.1, 0.25, 0.4, 0.5, 0.65, 0.75, 0.85, 0.9, 0.95)
"""How often, as a rule, the token after a match of each length comes again."""
_NO_TOKEN = chr(0x10FFFF)
_EARLIER_TOKENS = 2**14


class EarlierReplies:
    """The latest tokens of one cache scope's replies."""

    def __init__(self) -> None:
        self.text = ""

    def add(self, reply: Iterable[int]) -> None:
        self.text = (self.text + _as_text(reply) + _NO_TOKEN)[-_EARLIER_TOKENS:]


class Lookup:
    """Tokens are kept as the characters of a string, which is the fastest thing to search."""

    def __init__(
        self, prompt: Iterable[int], prediction: Sequence[int], earlier: EarlierReplies
    ) -> None:
        """`prediction` is what the client expects the reply to be."""
        before = earlier.text
        self._text = before + _as_text(prediction) + _NO_TOKEN + _as_text(prompt)
        self._next = len(before)
        """The index in the text of the token that follows the match."""
        self._matched = _MATCH_LENGTHS[-2] if prediction else 0
        self._rates = [MovingAverage(prior) for prior in _PRIORS]

    def see(self, token: int) -> None:
        """Add a token, and learn whether a draft would have had it, even if none was made."""
        self._text += chr(token)
        if self._matched:
            right = self._text[self._next] == self._text[-1]
            self._rate(self._matched).note(right)
            self._matched = self._matched + 1 if right else 0
            self._next += 1

    def search(self) -> None:
        """Look for a longer match than the present one, unless that is long already."""
        text = self._text
        for length in _MATCH_LENGTHS if self._matched < _MATCH_LENGTHS[-2] else ():
            if length > self._matched:
                start = text.rfind(text[-length:], 0, -1)
                if start < 0:
                    return
                self._next, self._matched = start + length, length

    def guess(self, path: Path) -> tuple[int, float] | None:
        """The token after `path` and its probability, if the match goes on along that path."""
        following = self._text[self._next : self._next + len(path) + 1] if self._matched else ""
        if not following or following[-1] == _NO_TOKEN or tuple(map(ord, following[:-1])) != path:
            return None
        return ord(following[-1]), self._rate(self._matched + len(path)).value

    def _rate(self, matched: int) -> MovingAverage:
        return self._rates[bisect_right(_MATCH_LENGTHS, matched) - 1]


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token) if token >= 0 else _NO_TOKEN for token in tokens])
