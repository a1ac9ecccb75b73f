"""States that are kept outside the KV memory, and can be put back faster than computed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from corral.engine.cache.radix import Tokens, common_length
from corral.fair_cache import FairCache


@dataclass(eq=False, frozen=True, slots=True)
class Saved:
    scope: str
    tokens: Tokens
    caller: str = ""
    """The key whose share of a shelf it takes."""

    def starts(self, other: "Saved") -> bool:
        return self.scope == other.scope and other.tokens[: len(self.tokens)] == self.tokens


class StateStore(ABC):
    @abstractmethod
    def entries(self) -> list[Saved]: ...

    @abstractmethod
    def read(self, entry: Saved) -> bytearray | None:
        """None if the state is gone or damaged."""

    @abstractmethod
    def put(self, entry: Saved, state: bytearray, outgrown: Sequence[Saved] = ()) -> None:
        """The `outgrown` entries go, but only if there is a place for the new one."""

    @abstractmethod
    def refresh(self, entry: Saved) -> bool:
        """Count an entry as just used. False if it is gone."""

    @abstractmethod
    def discard(self, entry: Saved) -> None: ...

    def best(self, wanted: Saved, limit: int, *, rewinds: bool) -> tuple[int, Saved | None]:
        """The entry that holds most of the first `limit` tokens, and how many."""
        best: tuple[int, Saved | None] = (0, None)
        for entry in self.entries():
            if entry.scope == wanted.scope:
                length = min(common_length(entry.tokens, wanted.tokens), limit)
                # A state that cannot be rewound is of use only whole.
                if length > best[0] and (rewinds or length == len(entry.tokens)):
                    best = length, entry
        return best


class RamStateStore(StateStore):
    """In the host's memory."""

    def __init__(self, most_bytes: int) -> None:
        self._states = FairCache[Saved, bytearray](most_bytes)

    def entries(self) -> list[Saved]:
        return self._states.keys()

    def read(self, entry: Saved) -> bytearray | None:
        return self._states.get(entry)

    def refresh(self, entry: Saved) -> bool:
        return self._states.get(entry) is not None

    def put(self, entry: Saved, state: bytearray, outgrown: Sequence[Saved] = ()) -> None:
        if len(state) > self._states.most:
            return
        for old in outgrown:
            self.discard(old)
        self._states.put(entry, state, entry.caller, len(state))

    def discard(self, entry: Saved) -> None:
        self._states.pop(entry)
