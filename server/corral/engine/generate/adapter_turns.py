"""Which set of LoRA adapters runs next. A step runs only the sequences of one set."""

from collections.abc import Collection

from corral.engine.sequence import Sequence
from corral.engine.time_shares import TimeShares
from corral.protocol import Adapters


class AdapterTurns:
    """Callers take turns, and each caller's sets take turns within its share."""

    def __init__(self, shares: TimeShares) -> None:
        self._shares = shares
        self._sets: list[Adapters] = []
        """The running sequences' sets: the current one, then the one that has waited longest."""
        self._latest_turns: dict[str, int] = {}
        self._turn = 0

    @property
    def current(self) -> Adapters | None:
        return self._sets[0] if self._sets else None

    def join(self, sequence: Sequence) -> None:
        if sequence.adapters not in self._sets:
            self._sets.append(sequence.adapters)

    def leave(self, sequence: Sequence, remaining: Collection[Sequence]) -> None:
        if all(other.adapters != sequence.adapters for other in remaining):
            was_current = sequence.adapters == self.current
            self._sets.remove(sequence.adapters)
            if was_current:
                self._choose(remaining)

    def rotate(self, running: Collection[Sequence]) -> None:
        self._sets = self._sets[1:] + self._sets[:1]
        self._choose(running)

    def _choose(self, running: Collection[Sequence]) -> None:
        if len(self._sets) < 2:
            return
        callers = {sequence.caller for sequence in running}
        due = sorted(callers - self._shares.resting(callers))
        caller = min(due, key=lambda caller: self._latest_turns.get(caller, 0))
        self._latest_turns[caller] = self._turn = self._turn + 1
        theirs = {sequence.adapters for sequence in running if sequence.caller == caller}
        chosen = next(adapters for adapters in self._sets if adapters in theirs)
        self._sets.sort(key=lambda adapters: adapters != chosen)
