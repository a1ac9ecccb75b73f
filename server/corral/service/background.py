"""Requests that no client waits for, such as a batch's lines, and that others may push aside."""

import hashlib
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from corral.config.settings import Settings
from corral.protocol.background import background_caller
from corral.service.context import RequestContext
from corral.service.memory import ONE_OF_SEVERAL, Ledger
from corral.service.runtime import Runtime


def hash_of_models(settings: Settings) -> str:
    """It is the same for two servers if each model's name has the same source on both."""
    sources = sorted((name, str(model.source)) for name, model in settings.models.items())
    return hashlib.sha256(ascii(sources).encode()).hexdigest()


class Background:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # With a ledger of their own, they take no memory from their key's interactive requests.
        self._ledger = Ledger(ONE_OF_SEVERAL, runtime.pool.without_leases)
        host, port = runtime.settings.host, runtime.settings.port
        self.address = f"{socket.gethostname()} {host} {port or secrets.token_hex(8)}"
        """What tells this server from others. It outlasts a restart, unless the port is random."""

    @property
    def models(self) -> str:
        return hash_of_models(self._runtime.settings)

    def has_key(self, caller: str) -> bool:
        return self._runtime.keys.find(caller) is not None

    def key_name(self, caller: str) -> str | None:
        key = self._runtime.keys.find(caller)
        return key.name if key else None

    @contextmanager
    def request(
        self, request_id: str, caller: str, when_admitted: Callable[[], None]
    ) -> Iterator[RequestContext]:
        """It counts as its key's usage, but not toward that key's limits a minute."""
        with closing(self._ledger.claim(background_caller(caller))) as memory:
            yield RequestContext(
                request_id,
                caller=caller,
                memory=memory,
                is_background=True,
                when_admitted=when_admitted,
            )

    def is_in_the_way(self, caller: str) -> bool:
        """Whether this key's background requests hold up a model's unload or restart."""
        return self._runtime.pool.is_waiting_for(background_caller(caller))
