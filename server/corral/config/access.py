"""Who may use the server, and how much."""

import ipaddress
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from corral.config.values import NOT_BOOLEAN, lower_case, split_commas
from corral.errors import ConfigError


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


class AccessSettings(BaseModel):
    host: Annotated[str, BeforeValidator(lower_case)] = Field("127.0.0.1", min_length=1)
    api_key: Annotated[list[_Key], BeforeValidator(split_commas)] = Field([], repr=False)
    admin_key: _Key | None = Field(None, repr=False)
    allow_keyless: bool = False
    max_requests: Annotated[int, NOT_BOOLEAN] = Field(4096, ge=1)

    @property
    def several_keys(self) -> bool:
        """Whether there can be more than one caller. All who send no key count as one."""
        return max(len(self.api_key), 1) + bool(self.admin_key) > 1

    def check_guarded(self) -> None:
        """Refuse a public host with no key. It is no validator, since only `serve` listens."""
        if not (is_loopback(self.host) or self.api_key or self.allow_keyless):
            raise ConfigError(
                f"Anyone who can reach {self.host} could use the models. Set a key (--api-key or "
                "CORRAL_API_KEY), or allow that (--allow-keyless or CORRAL_ALLOW_KEYLESS=true)."
            )
