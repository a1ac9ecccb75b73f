"""How a model lays out the JSON that a grammar leaves it free to.

Forcing one layout on a model makes its answers worse. Drafting its own costs nothing, and joins
the runs that the grammar forces into one draft. Only punctuation and whitespace are remembered,
so nothing that one request says reaches another.
"""

from collections.abc import Callable
from typing import NamedTuple

AFTER_FORCED = -1
"""This id stands for any token that the grammar forced, such as the end of a JSON key."""

_MARKS = b' \t\r\n{}[]":,'
_PRIOR = 0.6
_LEARNING_RATE = 0.3
_REPLACED_BELOW = 0.3


class DraftToken(NamedTuple):
    token: int
    chance: float


class Punctuation:
    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._following: dict[int, DraftToken] = {}

    def after(self, previous: int) -> DraftToken | None:
        return self._following.get(previous)

    def note(self, previous: int, token: int) -> None:
        if previous != AFTER_FORCED and not self._is_mark(previous):
            return
        known = self._following.get(previous)
        if known:
            chance = known.chance + _LEARNING_RATE * ((token == known.token) - known.chance)
            self._following[previous] = known = DraftToken(known.token, chance)
        if (not known or known.chance < _REPLACED_BELOW) and self._is_mark(token):
            self._following[previous] = DraftToken(token, _PRIOR)

    def _is_mark(self, token: int) -> bool:
        return not self._piece(token).strip(_MARKS)
