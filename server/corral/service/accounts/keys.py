"""The API keys that are in force, and what each may do."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from corral.config.access import ADMIN, KEYLESS, UNNAMED, AccessSettings
from corral.config.patterns import matches
from corral.config.sources import LATEST
from corral.errors import Unauthorized
from corral.service.accounts.rate_limits import RateLimits


class Key(NamedTuple):
    name: str
    """What logs and reports call the key. One from the plain list has its position there."""
    admin: bool = False
    models: Sequence[str] | None = None
    """Patterns for the models that it may use. None allows all."""
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None

    def allows(self, *names: str) -> bool:
        """Whether it may use the model that has these names. Ollama's clients add `:latest`."""
        if self.models is None:
            return True
        spellings = (*names, *(name + LATEST for name in names if ":" not in name))
        return any(matches(pattern, name) for pattern in self.models for name in spellings)


def caller_of(key: bytes) -> str:
    """Stored data belongs to this hash, so it stays with a key whatever the key is named.

    Keys are looked up by it too, so that timing does not reveal how much of a key was right.
    """
    return hashlib.sha256(key).hexdigest()


def revoked() -> Unauthorized:
    return Unauthorized("The API key has been revoked.", code="invalid_api_key")


class Keys:
    """The keys by caller. While none is required, the empty caller is all who send none."""

    def __init__(self, settings: AccessSettings) -> None:
        self._keys: dict[str, Key] = {}
        self._names: dict[str, str] = {}
        self._limits: defaultdict[str, RateLimits] = defaultdict(RateLimits.unlimited)
        self._suspensions: list[set[str]] = []
        self.update(settings)

    def find(self, caller: str) -> Key | None:
        return self._keys.get(caller)

    def of(self, caller: str) -> Key:
        """Work can outlast its key, as a stored batch does, and then this raises."""
        if not (key := self.find(caller)):
            raise revoked()
        return key

    def admits(self, caller: str) -> bool:
        """Whether the caller may send a new request."""
        return caller in self._keys and not any(caller in each for each in self._suspensions)

    def last_name_of(self, caller: str) -> str:
        """A revoked key's last requests are still counted under its name."""
        return self._names.get(caller, UNNAMED)

    def limits_of(self, caller: str) -> RateLimits | None:
        limits = self._limits[caller]
        return limits if any(bucket.limit for bucket in limits) else None

    def update(self, settings: AccessSettings) -> set[str]:
        """Returns the callers that are revoked. The others keep what they have used of a limit."""
        before, self._keys = self._keys, _keys_of(settings)
        for caller, key in self._keys.items():
            self._names[caller] = key.name
            self._limits[caller].requests.set_limit(key.requests_per_minute)
            self._limits[caller].tokens.set_limit(key.tokens_per_minute)
        return before.keys() - self._keys.keys()

    @contextmanager
    def limited_to(self, settings: AccessSettings) -> Iterator[None]:
        """During the block, take no new request from a key that these settings would revoke."""
        self._suspensions.append(callers := self._keys.keys() - _keys_of(settings).keys())
        try:
            yield
        finally:
            self._suspensions.remove(callers)


def _keys_of(settings: AccessSettings) -> dict[str, Key]:
    only_key = not settings.several_keys
    keys = {text: Key(str(place), only_key) for place, text in enumerate(settings.api_key, 1)}
    if settings.admin_key:
        keys[settings.admin_key] = Key(ADMIN, admin=True)
    for name, each in settings.keys.items():
        is_admin = each.key == settings.admin_key or (only_key and not each.is_restricted)
        keys[each.key] = Key(name, is_admin, **each.model_dump(exclude={"key"}))
    callers = {caller_of(text.encode()): key for text, key in keys.items()}
    return callers if settings.has_keys else callers | {"": Key(KEYLESS, only_key)}
