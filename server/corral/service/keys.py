"""The API keys that are in force, and what each may do."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from corral.config.access import ADMIN, KEYLESS, AccessSettings
from corral.config.patterns import matches
from corral.errors import Unauthorized


class Key(NamedTuple):
    name: str
    """What logs and reports call the key. One from the plain list has its position there."""
    admin: bool = False
    models: Sequence[str] | None = None
    """Patterns for the models that it may use. None allows all."""

    def allows(self, *names: str) -> bool:
        """Whether it may use the model that has these names."""
        patterns = self.models
        return patterns is None or any(matches(each, name) for each in patterns for name in names)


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
        self._keys = _keys_of(settings)

    def find(self, caller: str) -> Key | None:
        return self._keys.get(caller)

    def of(self, caller: str) -> Key:
        """Work can outlast its key, as a stored batch does, and then this raises."""
        if not (key := self.find(caller)):
            raise revoked()
        return key


def _keys_of(settings: AccessSettings) -> dict[str, Key]:
    only_key = not settings.several_keys
    keys = {text: Key(str(place), only_key) for place, text in enumerate(settings.api_key, 1)}
    if settings.admin_key:
        keys[settings.admin_key] = Key(ADMIN, admin=True)
    for name, each in settings.keys.items():
        is_admin = each.key == settings.admin_key or (only_key and not each.is_restricted)
        keys[each.key] = Key(name, is_admin, each.models)
    callers = {caller_of(text.encode()): key for text, key in keys.items()}
    return callers if settings.client_keys else callers | {"": Key(KEYLESS, only_key)}
