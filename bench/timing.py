"""Timing one server on one workload, and searching for the peer's best flags."""

import asyncio
import sys
import time
from contextlib import suppress

from bench import servers
from bench.client import Client
from bench.workloads import warm_up

_WORTH_KEEPING = 1.02
_HOPELESS = 1.15


async def measure(command, workload, texts, limit=None):
    """Every run gets a server of its own, so that none finds another's cache."""
    async with servers.running(command) as session:
        await warm_up(Client(session), workload.model)
        client, start = Client(session), time.perf_counter()
        await asyncio.wait_for(workload.run(client, texts), limit)
        client.measurement.seconds = time.perf_counter() - start
        return client.measurement


async def best_flags(peer, workload, make_texts):
    """Try each kind of flag in turn, on top of those that have helped."""
    flags, best = [], await measure(peer, workload, make_texts())
    for alternatives in _candidates(workload):
        kept = flags
        for tried in (kept + each.split() for each in alternatives):
            with suppress(TimeoutError):
                result = await measure(
                    peer + tried, workload, make_texts(), best.seconds * _HOPELESS
                )
                print(f"{workload.title}:", *tried, f"{result.rate:.1f}", file=sys.stderr)
                if result.rate > best.rate * _WORTH_KEEPING:
                    flags, best = tried, result
    return flags


def _candidates(workload):
    if workload.model != "chat":
        return [["-np 1", "-np 16 -kvu"], ["-b 2048 -ub 2048"], ["-fa off"]]
    clients = workload.clients
    slots = ["-np 1", *([f"-np {clients}", f"-np {clients} -kvu"] if clients > 4 else [])]
    drafts = ["--spec-type ngram-simple", "--spec-type ngram-mod"]
    return [slots, drafts, ["-bs"], ["--no-repack"], ["-ub 128"]]
