"""Which set of LoRA adapters runs next. A step runs only the sequences of one set."""

from collections.abc import Collection
from itertools import count

from corral.engine.sequence import Sequence
from corral.engine.time_shares import TimeShares
from corral.protocol import Adapters


class AdapterTurns:
    """API keys take turns, and each key's sets take turns within its share."""

    def __init__(self, shares: TimeShares) -> None:
        self._shares = shares
        self._sets: list[Adapters] = []
        """Those of the running sequences: the current one, then the one that has waited longest."""
        self._latest_turns: dict[str, int] = {}
        self._turns = count()

    @property
    def current(self) -> Adapters | None:
        return self._sets[0] if self._sets else None

    def join(self, sequence: Sequence) -> None:
        if sequence.adapters not in self._sets:
            self._sets.append(sequence.adapters)

    def leave(self, sequence: Sequence, running: Collection[Sequence]) -> None:
        """`running` are the sequences that remain."""
        if all(other.adapters != sequence.adapters for other in running):
            was_current = sequence.adapters == self.current
            self._sets.remove(sequence.adapters)
            if was_current:
                self._choose(running)

    def pass_on(self, running: Collection[Sequence]) -> None:
        self._sets = self._sets[1:] + self._sets[:1]
        self._choose(running)

    def _choose(self, running: Collection[Sequence]) -> None:
        if len(self._sets) < 2:
            return
        callers = {sequence.caller for sequence in running}
        due = sorted(callers - self._shares.ahead(callers))
        caller = min(due, key=lambda caller: self._latest_turns.get(caller, -1))
        self._latest_turns[caller] = next(self._turns)
        theirs = {sequence.adapters for sequence in running if sequence.caller == caller}
        chosen = next(adapters for adapters in self._sets if adapters in theirs)
        self._sets.remove(chosen)
        self._sets.insert(0, chosen)
