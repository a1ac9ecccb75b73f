"""Who may use the server, and how much."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from corral.config.values import NOT_BOOLEAN, lower_case, split_commas
from corral.errors import ConfigError

ADMIN, KEYLESS, UNNAMED = "admin", "keyless", "unnamed"
"""The names for the admin key, for clients with no key, and for plain keys that have gone."""

_KEY_NAME = re.compile(r"[^\W\d][\w.@-]{0,63}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _sendable(key: str) -> str:
    # An empty key, as from an unset shell variable, must not pass for "no key".
    if not (key := key.strip()) or not key.isprintable():
        raise ValueError("A key must be one line of text, and not empty")
    return key


_Key = Annotated[str, AfterValidator(_sendable)]


class KeySettings(BaseModel):
    model_config = ConfigDict(strict=True)

    key: _Key = Field(repr=False)
    models: list[str] | None = None
    requests_per_minute: int | None = Field(None, ge=1, le=10**12)
    tokens_per_minute: int | None = Field(None, ge=1, le=10**12)

    @property
    def is_restricted(self) -> bool:
        return self != KeySettings(key=self.key)


class AccessSettings(BaseModel):
    host: Annotated[str, BeforeValidator(lower_case)] = Field("127.0.0.1", min_length=1)
    api_key: Annotated[list[_Key], BeforeValidator(split_commas)] = Field([], repr=False)
    keys: dict[str, KeySettings] = {}
    admin_key: _Key | None = Field(None, repr=False)
    allow_keyless: bool = False
    max_requests: Annotated[int, NOT_BOOLEAN] = Field(4096, ge=1)

    @field_validator("keys")
    @classmethod
    def _names_tell_keys_apart(cls, keys: dict[str, KeySettings]) -> dict[str, KeySettings]:
        names: dict[str, str] = {}
        for name, each in keys.items():
            if not _KEY_NAME.fullmatch(name) or name in (ADMIN, KEYLESS, UNNAMED):
                raise ValueError(
                    f"{name!r} cannot name a key. A name is a letter, then up to 63 letters, "
                    f"digits and any of _ . @ -, and is not {ADMIN}, {KEYLESS} or {UNNAMED}"
                )
            if (first := names.setdefault(each.key, name)) != name:
                raise ValueError(f"{first} and {name} have the same key. Give each its own")
        return keys

    @property
    def has_keys(self) -> bool:
        """Whether every client must send a key."""
        return bool(self.api_key or self.keys)

    @property
    def client_keys(self) -> list[str]:
        """The plain keys, then the named ones. A key that is in both counts once."""
        named = (each.key for each in self.keys.values() if each.key not in self.api_key)
        return [*self.api_key, *named]

    @property
    def several_keys(self) -> bool:
        """Whether there can be more than one caller. All who send no key count as one."""
        return bool(self.admin_key) or len(self.client_keys) > 1

    def check_guarded(self) -> None:
        """Refuse a public host with no key. It is no validator, since only `serve` listens."""
        if not (is_loopback(self.host) or self.has_keys or self.allow_keyless):
            raise ConfigError(
                f"Anyone who can reach {self.host} could use the models. Set a key (--api-key or "
                "CORRAL_API_KEY), or allow that (--allow-keyless or CORRAL_ALLOW_KEYLESS=true)."
            )
