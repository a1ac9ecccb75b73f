import asyncio
import os
from itertools import count
from types import SimpleNamespace

import psutil
import pytest

from corral.pool.watchdog import Watchdog


@pytest.mark.parametrize(
    ("name", "verdict"), [("MTLCompilerService", "on one step"), ("Safari", "did nothing")]
)
def test_a_worker_that_waits_for_metals_compiler_is_not_taken_for_idle(monkeypatch, name, verdict):
    seconds = count()
    busy = SimpleNamespace(pid=1, name=lambda: name, cpu_times=lambda: (next(seconds), 0))
    monkeypatch.setattr(psutil, "process_iter", lambda: [busy])
    monkeypatch.setattr(Watchdog, "_worked", lambda _: False)

    async def scenario():
        killed = asyncio.Future()
        Watchdog(os.getpid(), 0.001, ping=lambda: True, kill=killed.set_result).watch()
        return await killed

    assert verdict in asyncio.run(scenario())
