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
from typing import NamedTuple

import httpx
import psutil

from tests.soak_traffic import ClearError, Traffic
from tests.support import wait_for
from tests.tiny_models import TEMPLATE
from tests.tiny_server import bearer, serve_tiny

KEYS = ("first", "second")
CLIENTS = 12
ROUNDS = (True, True, False, False)
"""Whether workers are killed. The calm rounds show whether one that lives long leaks."""
MOST_GROWTH_MIB = 24
MOST_IDLE_RENDERERS = 2
PIPES_PER_RENDERER = 2
SECONDS_TO_ANSWER = 60


class Footprint(NamedTuple):
    mib: int
    files: int

    @classmethod
    def of(cls, processes):
        return cls(
            sum(process.memory_info().rss for process in processes) >> 20,
            sum(process.num_fds() for process in processes),
        )


def footprints(server):
    """The idle server's front and its children, however many renderers there happen to be.

    The front starts a spare renderer whenever one is slow, which depends on the machine's load. So
    their number is checked apart, and the largest stands for as many as there may be.
    """
    # After this request, at least one renderer has finished starting, and any surplus has ended.
    chat = {"model": "chat", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    url = server.http.base_url.join("/v1/chat/completions")
    wait_for(lambda: httpx.post(url, json=chat, headers=bearer(KEYS[0]), timeout=60).is_success)
    front = psutil.Process(server.process.pid)
    wait_for(lambda: all(each.status == psutil.CONN_LISTEN for each in front.net_connections()))

    renderers = server.renderers
    assert len(renderers) <= MOST_IDLE_RENDERERS, "renderers piled up"
    largest = max(renderers, key=lambda renderer: renderer.memory_info().rss)
    mib, files = Footprint.of([front])
    return (
        Footprint(mib, files - PIPES_PER_RENDERER * len(renderers)),
        Footprint.of(server.workers + [largest] * MOST_IDLE_RENDERERS),
    )


class Soak:
    def __init__(self, server, seed, seconds_between_kills):
        self.counts = Counter()
        self._server, self._random = server, Random(seed)
        self._seconds_between_kills = seconds_between_kills
        self._traffic = Traffic(self._random)

    async def round(self, seconds, kills):
        await self._wait_for_models()
        until = time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            for number in range(CLIENTS):
                group.create_task(self._ask_until(until, KEYS[number % len(KEYS)], kills))
            group.create_task(self._watch_health(until))
            if kills:
                group.create_task(self._kill_until(until))
        if kills:
            await self._wait_for_models()

    async def _wait_for_models(self):
        async with self._client(KEYS[0]) as client:
            await self._traffic.learn(client)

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
        run, fronts, children = Soak(server, seed, min(seconds / 8, 10)), [], []
        for kills in ROUNDS:
            asyncio.run(run.round(seconds / len(ROUNDS), kills))
            front, its_children = footprints(server)
            fronts.append(front)
            children.append(its_children)
            print(dict(run.counts), "front", front, "children", its_children)
        for before, after in ((fronts[0], fronts[-1]), children[-2:]):
            assert after.mib - before.mib <= MOST_GROWTH_MIB, "memory grew"
        most_files = fronts[0].files + 2 * len(models)
        assert fronts[-1].files <= fronts[-2].files <= most_files, "open files grew"
        assert children[-1].files <= children[-2].files, "the children's open files grew"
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
