"""Asking a draft model about each sequence's likeliest path, for as long as that pays."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass

from corral.engine.drafts.costs import Timing
from corral.engine.drafts.draft_model import MOST_DEPTH, SLOTS, DraftModel
from corral.engine.drafts.tree import Path, best_of
from corral.engine.generate.guesser import SURE, Guesser
from corral.errors import CorralError

_SECONDS_AFTER_FAILURE = 1.0
"""A failure counts as a call this slow, so that the model is not tried again at every step."""
_UNUSED_DECAY = 0.99
"""Only calls are timed, so their cost fades between them, or one slow spell would end them."""

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Tip:
    """The end of a sequence's likeliest path."""

    guesser: Guesser
    path: Path = ()
    chance: float = 1.0

    @property
    def best(self) -> float:
        """The probability of the best guess at the token after it, or 0 if there is none."""
        return max(self.guesser.guess(self.path).values(), default=0.0)

    @property
    def can_grow(self) -> bool:
        return len(self.path) < min(self.guesser.room, MOST_DEPTH)

    def advance(self) -> bool:
        """Take the best guess, if there is one."""
        if guesses := self.guesser.guess(self.path):
            token = best_of(guesses)
            self.path, self.chance = (*self.path, token), self.chance * guesses[token]
        return bool(guesses)

    def gain(self, least_chance: float) -> float:
        """The tokens that the model's guess would add, if a node needs this chance to pay."""
        without = self.chance * self.best
        mended = (self.chance - without) * self.guesser.mending.value
        return max(without + mended - max(without, least_chance), 0.0)


class Consulting:
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self.call_seconds = Timing()

    def improve(self, guessers: Collection[Guesser], table: list[float], sequences: int) -> None:
        """`table` has the seconds of a step of so many sequences, by its drafted tokens."""
        if sequences > SLOTS:
            return
        self.call_seconds.value *= _UNUSED_DECAY
        try:
            self._follow(list(map(_Tip, guessers)), table, sequences)
        except CorralError as error:
            _log.warning("The draft model has failed, so replies go on without it: %s", error)
            self.call_seconds.value = _SECONDS_AFTER_FAILURE
            self._model.reset()

    def _follow(self, tips: list[_Tip], table: list[float], sequences: int) -> None:
        # Time is priced at the pace of steps that each gain one token, as a fair draft model's do.
        rate, is_first = (sequences + 1) / table[0], True
        while tips := [tip for tip in tips if self._passes_sure_guesses(tip)]:
            if (nodes := sum(len(tip.path) + 1 for tip in tips)) >= len(table):
                return
            least_chance = rate * (table[nodes] - table[0]) / nodes
            if sum(tip.gain(least_chance) for tip in tips) <= rate * self.call_seconds.value:
                return
            if is_first:
                drafting = [tip.guesser.sequence for tip in tips]
                tips = [tip for tip in tips if self._model.catch_up(tip.guesser.sequence, drafting)]
                is_first = False
            if tips:
                self._ask(tips)
            tips = [tip for tip in tips if tip.advance()]

    def _passes_sure_guesses(self, tip: _Tip) -> bool:
        """Move a tip on to where the model is needed, and return whether it can be asked there."""
        while tip.can_grow and tip.best >= SURE:
            if self._model.reads_states:
                return False
            tip.advance()
        return tip.can_grow

    def _ask(self, tips: list[_Tip]) -> None:
        started = time.perf_counter()
        is_usual = all(self._model.unread(tip.guesser.sequence) <= MOST_DEPTH for tip in tips)
        rows = self._model.logits({tip.guesser.sequence: tip.path for tip in tips})
        for tip, logits in zip(tips, rows, strict=True):
            tip.guesser.take_model_logits(tip.path, logits)
        if is_usual:
            self.call_seconds.note(time.perf_counter() - started)
