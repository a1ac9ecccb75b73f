"""States that are kept outside the KV memory, and can be put back faster than computed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from corral.engine.cache.radix import Tokens, common_length
from corral.fair_cache import FairCache


@dataclass(eq=False, frozen=True, slots=True)
class Prefix:
    """The tokens that a state was computed from, and the caller in whose share it is kept."""

    scope: str
    tokens: Tokens
    caller: str = ""

    def extends(self, other: "Prefix") -> bool:
        return self.scope == other.scope and self.tokens[: len(other.tokens)] == other.tokens


class StateStore(Protocol):
    def entries(self) -> list[Prefix]: ...

    def read(self, entry: Prefix) -> Future[bytearray | None]:
        """The result is None if the state is gone or damaged. The entry is then discarded."""

    def put(self, entry: Prefix, state: bytearray, outgrown: Sequence[Prefix] = ()) -> None:
        """The `outgrown` entries are discarded, but only if there is room for the new one."""

    def refresh(self, entry: Prefix) -> bool:
        """Count an entry as just used, and return whether it is still there."""

    def discard(self, entry: Prefix) -> None: ...

    def matches(self, wanted: Prefix, rewinds: bool) -> Iterator[tuple[int, Prefix]]:
        """Each entry with the number of tokens of `wanted` that it supplies, shortest first."""
        in_scope = (entry for entry in self.entries() if entry.scope == wanted.scope)
        for entry in sorted(in_scope, key=lambda entry: len(entry.tokens)):
            length = common_length(entry.tokens, wanted.tokens)
            # A state that cannot be rewound is of use only whole.
            if length and (rewinds or length == len(entry.tokens)):
                yield length, entry


class RamStateStore(StateStore):
    def __init__(self, most_bytes: int) -> None:
        self._states = FairCache[Prefix, bytearray](most_bytes)

    def entries(self) -> list[Prefix]:
        return self._states.keys()

    def read(self, entry: Prefix) -> Future[bytearray | None]:
        done = Future[bytearray | None]()
        done.set_result(self._states.get(entry))
        return done

    def refresh(self, entry: Prefix) -> bool:
        return self._states.get(entry) is not None

    def put(self, entry: Prefix, state: bytearray, outgrown: Sequence[Prefix] = ()) -> None:
        if len(state) <= self._states.capacity:
            for old in outgrown:
                self.discard(old)
            self._states.put(entry, state, entry.caller, len(state))

    def discard(self, entry: Prefix) -> None:
        self._states.pop(entry)
