"""A server inside a command's own process, for when none is running."""

from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

import httpx

from corral.cli.client import NoServer, connect
from corral.config.settings import Settings


def is_served(settings: Settings, key: str | None) -> bool:
    with suppress(NoServer), connect(settings, None, key) as client:
        client.get("/health")
        return True
    return False


@contextmanager
def private_server(settings: Settings, key: str) -> Iterator[httpx.Client]:
    """It listens on a free port of the loopback address, and takes no other key than this."""
    from corral.api.server import run_in_background

    access = {"host": "127.0.0.1", "port": 0, "api_key": [key], "keys": {}, "admin_key": None}
    with (
        run_in_background(private := settings.model_copy(update=access)) as (port, serving),
        connect(private.model_copy(update={"port": port}), None, key) as client,
    ):
        while not serving.done() and not _is_ready(client):
            wait([serving], timeout=0.05)
        if serving.done():
            serving.result()
        yield client


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):  # A server that failed to start raises its own error.
        return client.get("/health").is_success
    return False
