"""How a model lays out the JSON that a grammar leaves it free to.

Forcing one layout on a model makes its answers worse. Guessing its own costs nothing, and joins
the runs that the grammar forces into one draft. Only punctuation and whitespace are remembered,
so nothing that one request says reaches another.
"""

from collections.abc import Callable
from typing import NamedTuple

AFTER_FORCED = -1
"""Stands for any forced token, such as the end of a key."""

_MARKS = b' \t\r\n{}[]":,'
_PRIOR = 0.6
_PACE = 0.3
_REPLACED_BELOW = 0.3


class Guess(NamedTuple):
    token: int
    chance: float


class Punctuation:
    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._guesses: dict[int, Guess] = {}

    def after(self, previous: int) -> Guess | None:
        return self._guesses.get(previous)

    def note(self, previous: int, token: int) -> None:
        if previous != AFTER_FORCED and not self._is_mark(previous):
            return
        guess = self._guesses.get(previous)
        if guess:
            chance = guess.chance + _PACE * ((token == guess.token) - guess.chance)
            self._guesses[previous] = guess = Guess(guess.token, chance)
        if (not guess or guess.chance < _REPLACED_BELOW) and self._is_mark(token):
            self._guesses[previous] = Guess(token, _PRIOR)

    def _is_mark(self, token: int) -> bool:
        return not self._piece(token).strip(_MARKS)
