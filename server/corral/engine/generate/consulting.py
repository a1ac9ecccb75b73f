"""Asking a draft model about each sequence's likeliest path, for as long as that pays."""

import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from corral.engine.drafts.assistant import Drafter
from corral.engine.drafts.costs import Timing, longest_step
from corral.engine.drafts.draft_model import MOST_DEPTH, SLOTS
from corral.engine.drafts.tree import Path, likeliest
from corral.engine.generate.guesser import SURE, Guesser
from corral.errors import CorralError

_CALL_TOKENS = 3
"""A call of this many costs what a call of one does, and calls of one size reuse their graph."""
_CHEAP_GAIN = 0.5
"""Without a draft model, drafts add about this many tokens to a step."""
_LEAST_PATIENCE, _MOST_PATIENCE = 32, 2048
"""These bound the steps for which a model that is not asked keeps its timing."""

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
            token = likeliest(guesses)
            self.path, self.chance = (*self.path, token), self.chance * guesses[token]
        return bool(guesses)

    def line(self, further: int) -> list[Path]:
        """Its path, and up to `further` that continue it along the best guesses."""
        paths, ahead = [self.path], replace(self)
        while len(paths) <= further and ahead.advance() and ahead.can_grow:
            paths.append(ahead.path)
        return paths

    def gain(self, least_chance: float) -> float:
        """The tokens that the model's guess would add, if a node needs this chance to pay."""
        without = self.chance * self.best
        mended = (self.chance - without) * self.guesser.mending.value
        return max(without + mended - max(without, least_chance), 0.0)


class Consulting:
    def __init__(self, model: Drafter) -> None:
        self._model = model
        self.call_seconds = Timing()
        self._unasked_steps, self._patience = 0, _LEAST_PATIENCE

    def improve(self, guessers: Collection[Guesser], table: list[float], sequences: int) -> None:
        """`table` has the seconds of a step of so many sequences, by its drafted tokens."""
        if sequences > SLOTS:
            return
        self._retry_if_due()
        try:
            self._follow(list(map(_Tip, guessers)), table, sequences)
        except CorralError as error:
            _log.warning("The draft model has failed, so replies go on without it: %s", error)
            self.call_seconds.value = math.inf
            self._model.reset()

    def _retry_if_due(self) -> None:
        """A model that seems too slow is timed anew, ever more rarely."""
        self._unasked_steps += 1
        if self._unasked_steps > self._patience:
            was_in_use = self.call_seconds.count > _LEAST_PATIENCE
            doubled = min(2 * self._patience, _MOST_PATIENCE)
            self._patience = _LEAST_PATIENCE if was_in_use else doubled
            self.call_seconds, self._unasked_steps = Timing(), 0

    def _follow(self, tips: list[_Tip], table: list[float], sequences: int) -> None:
        # Time is priced at the pace of the steps that cheaper guesses alone would give.
        rate, is_first = (sequences + _CHEAP_GAIN) / table[0], True
        deadline = time.perf_counter() + longest_step(table)
        while tips := [tip for tip in tips if self._passes_sure_guesses(tip)]:
            nodes, seconds = sum(len(tip.path) + 1 for tip in tips), self.call_seconds.value
            if nodes >= len(table) or time.perf_counter() + seconds + table[nodes] > deadline:
                return
            least_chance = rate * (table[nodes] - table[0]) / nodes
            if sum(tip.gain(least_chance) for tip in tips) <= rate * seconds:
                return
            if is_first:
                drafting = [tip.guesser.sequence for tip in tips]
                tips = [tip for tip in tips if self._model.catch_up(tip.guesser.sequence, drafting)]
                is_first, self._unasked_steps = False, 0
            tips = tips and self._ask(tips)

    def _passes_sure_guesses(self, tip: _Tip) -> bool:
        """Move a tip on to where the model is needed, and return whether it can be asked there."""
        while tip.can_grow and tip.best >= SURE:
            if self._model.reads_states:
                return False
            tip.advance()
        return tip.can_grow

    def _ask(self, tips: list[_Tip]) -> list[_Tip]:
        """Move each tip past the model's answers, and return those that could be moved."""
        started, model = time.perf_counter(), self._model
        unread = [model.unread(tip.guesser.sequence, tip.path) for tip in tips]
        # The model's own call has room for a few more tokens, which cheaper sources guess.
        width = 1 if model.reads_states else _CALL_TOKENS // len(tips)
        asked = {tip: tip.line(width - count) for tip, count in zip(tips, unread, strict=True)}
        rows = iter(model.logits({tip.guesser.sequence: line for tip, line in asked.items()}))
        for tip, line in asked.items():
            for path in line:
                tip.guesser.take_model_logits(path, next(rows))
            while tip.path in line and tip.advance():
                pass
        if max(unread) <= MOST_DEPTH:
            self.call_seconds.note(time.perf_counter() - started)
        return [tip for tip, line in asked.items() if tip.path not in line]
