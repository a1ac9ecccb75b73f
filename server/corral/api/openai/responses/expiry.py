"""Erasing stored responses when their time is up, whether or not any more are stored."""

from contextlib import suppress

from corral.api.openai.responses.database import FILE_NAME, Database
from corral.api.openai.responses.store import Store
from corral.errors import Unavailable
from corral.service import RequestContext, Runtime

_LONGEST_PAUSE_SECONDS = 3600


async def erase_expired(runtime: Runtime) -> None:
    """Runs for as long as the server does."""
    database = Database(path := runtime.settings.home / FILE_NAME)

    async def sweep(lifetime: float) -> None:
        if path.exists():
            with suppress(Unavailable):  # The database has logged why.
                await Store.of(database, RequestContext("expiry"), runtime.settings).erase_expired()
        pause = min(max(lifetime, 1), _LONGEST_PAUSE_SECONDS) if lifetime else None
        settings_changed = runtime.reconfigured
        await settings_changed.wait_until(
            lambda: runtime.settings.keep_responses != lifetime, pause
        )

    while True:
        await sweep(runtime.settings.keep_responses)
