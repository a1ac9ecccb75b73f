"""Mixed traffic against tiny models, with clients that leave and workers that are killed.

    python -m tests.soak --minutes 20

Every request must end in the right answer or a clear error. Memory and open files must not grow.
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import httpx
import psutil

from tests.soak_traffic import ClearError, Traffic
from tests.tiny_models import TEMPLATE
from tests.tiny_server import bearer, serve_tiny

KEYS = ("first", "second")
CLIENTS = 12
ROUNDS = (True, True, False, False)
"""Whether workers are killed. The calm rounds show whether one that lives long leaks."""
MOST_GROWTH_MIB = 24
SECONDS_TO_ANSWER = 60


def footprint(processes):
    """MiB of memory and open files."""
    return (
        sum(process.memory_info().rss for process in processes) >> 20,
        sum(process.num_fds() for process in processes),
    )


class Soak:
    def __init__(self, server, seed, seconds_between_kills):
        self.counts = Counter()
        self._server, self._random = server, Random(seed)
        self._seconds_between_kills = seconds_between_kills
        self._traffic = Traffic(self._random)

    async def round(self, seconds, kills):
        async with self._client(KEYS[0]) as client:
            await self._traffic.learn(client)
        until = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for number in range(CLIENTS):
                group.create_task(self._ask_until(until, KEYS[number % len(KEYS)], kills))
            group.create_task(self._watch_health(until))
            if kills:
                group.create_task(self._kill_until(until))

    def _client(self, key):
        url = self._server.http.base_url
        return httpx.AsyncClient(base_url=url, headers=bearer(key), timeout=SECONDS_TO_ANSWER)

    async def _ask_until(self, until, key, may_fail):
        async with self._client(key) as client:
            while time.monotonic() < until:
                patience = self._random.expovariate(20) if self._random.random() < 0.15 else None
                try:
                    async with asyncio.timeout(patience):
                        await self._traffic.ask(client)
                    self.counts["right answers"] += 1
                except TimeoutError:
                    self.counts["clients that left"] += 1
                except ClearError:
                    if not may_fail:
                        raise
                    self.counts["clear errors"] += 1
                    await asyncio.sleep(0.1)

    async def _watch_health(self, until):
        async with self._client("none") as client:
            while time.monotonic() < until:
                await client.get("/health", timeout=1)
                await asyncio.sleep(0.1)

    async def _kill_until(self, until):
        while (left := until - time.monotonic()) > 0:
            pause = self._random.uniform(0.2, 1.8) * self._seconds_between_kills
            await asyncio.sleep(min(pause, left))
            if pause < left and (children := self._server.workers + self._server.renderers):
                with suppress(psutil.NoSuchProcess):
                    self._random.choice(children).kill()
                    self.counts["kills"] += 1


def soak(folder, seconds, seed=0):
    """Raises at the first wrong answer. Returns how the requests ended."""
    keys = [word for key in KEYS for word in ("--api-key", key)]
    models = {"chat": {"template": TEMPLATE.replace("<think>", "")}, "embed": {}, "rerank": {}}
    with serve_tiny(folder, *keys, models=models, parallel=4, kv_size=1024) as server:
        run, fronts, workers = Soak(server, seed, min(seconds / 8, 10)), [], []
        for kills in ROUNDS:
            asyncio.run(run.round(seconds / len(ROUNDS), kills))
            time.sleep(0.3)  # for the server to see that the connections have closed
            fronts.append(footprint([psutil.Process(server.process.pid)]))
            workers.append(None if kills else footprint(server.workers + server.renderers))
            print(dict(run.counts), "(MiB, files): front", fronts[-1], "children", workers[-1])
        for before, after in ((fronts[0], fronts[-1]), workers[-2:]):
            assert after[0] - before[0] <= MOST_GROWTH_MIB, "memory grew"
        assert fronts[-1][1] <= fronts[-2][1] <= fronts[0][1] + 2 * len(models), "open files grew"
        assert workers[-1][1] <= workers[-2][1], "the children's open files grew"
        assert "Traceback" not in server.log
        return run.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        soak(Path(folder), options.minutes * 60, options.seed)
    print("Passed.")
