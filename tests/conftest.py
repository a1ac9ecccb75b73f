import signal

import pytest
from hypothesis import settings

from tests.support import CHAT, EMBED, RERANK, serve

pytest_plugins = ["pytester", "tests.browsers", "tests.quick_tier", "tests.skips"]

# A run in the background would otherwise hand its children an ignored Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = ["slow"]
"""These need a large download. `scripts/test tests/slow` runs them."""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def starters():
    """The starter models, with a smaller one for `chat`."""
    with serve(f"chat={CHAT}", f"embed={EMBED}", f"rerank={RERANK}") as server:
        yield server
