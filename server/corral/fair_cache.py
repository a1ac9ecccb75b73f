"""A cache of limited size that several callers share."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Entry(NamedTuple, Generic[V]):
    value: V
    caller: str
    size: int


class FairCache(Generic[K, V]):
    """When it is full, the caller that holds most loses its least recently used entry.

    Any thread may use it. It does not keep callers from finding each other's entries, so a key
    must include the cache scope.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[K, _Entry[V]] = {}
        """The entries, least recently used first."""
        self._held = Counter[str]()
        self._lock = threading.RLock()

    def keys(self) -> list[K]:
        with self._lock:
            return list(self._entries)

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries[key] = entry = self._entries.pop(key)
            return entry.value

    def get_or_make(self, key: K, make: Callable[[], V], caller: str) -> V:
        """The lock is not held while `make` runs, so two threads may each make a value."""
        if (value := self.get(key)) is None:
            self.put(key, value := make(), caller)
        return value

    def put(self, key: K, value: V, caller: str, size: int = 1) -> None:
        with self._lock:
            self.pop(key)
            if size > self.capacity:
                return
            self._entries[key] = _Entry(value, caller, size)
            self._held[caller] += size
            while self._held.total() > self.capacity:
                ((largest, _),) = self._held.most_common(1)
                self.pop(next(k for k, entry in self._entries.items() if entry.caller == largest))

    def pop(self, key: K) -> V | None:
        with self._lock:
            if not (entry := self._entries.pop(key, None)):
                return None
            self._held[entry.caller] -= entry.size
            return entry.value
