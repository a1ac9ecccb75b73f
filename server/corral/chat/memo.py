"""Remembering the work on a request's tools, which an agent sends again with every request."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from corral.fair_cache import FairCache

T = TypeVar("T")

_MOST_CHARACTERS = 2**25


@dataclass(frozen=True)
class Memo:
    """Entries are private to a scope, since a quick reply would reveal another caller's tools."""

    caller: str = ""
    scope: str = ""
    _cache: FairCache[bytes, Any] = field(default_factory=lambda: FairCache(_MOST_CHARACTERS))

    def of(self, caller: str, scope: str | None) -> "Memo":
        """A view of the same cache for one request. With no scope, nothing is found or kept."""
        return Memo(caller) if scope is None else Memo(caller, scope, self._cache)

    def key(self, *inputs: object) -> bytes:
        return hashlib.sha256(ascii((self.caller, self.scope, inputs)).encode()).digest()

    def get(self, key: bytes, compute: Callable[[], T]) -> T:
        value: T | None = self._cache.get(key)
        if value is None:
            value = compute()
            self._cache.put(key, value, self.caller, len(repr(value)))
        return value
