"""Timing one server on one workload, and searching for the peers' best flags."""

import asyncio
import sys
import time

from bench import servers
from bench.client import Client
from bench.workloads import warm_up

_WORTH_KEEPING = 1.02
_HOPELESS = 1.15
_FORK_CONTEXT = 4096


async def measure(command, workload, texts, limit=None):
    """Every run gets a server of its own, so that none finds another's cache."""
    # ik_llama.cpp drops a connection after a stream, without saying that it will.
    async with servers.running(command, force_close=True) as session:
        await warm_up(Client(session), workload.model)
        client, start = Client(session), time.perf_counter()
        await asyncio.wait_for(workload.run(client, texts), limit)
        client.measurement.seconds = time.perf_counter() - start
        return client.measurement


async def fastest_command(peer, fork, workload, make_texts):
    """The command that does best of those tried, for llama-server or for ik_llama.cpp's fork."""
    found = [await _search(peer, _candidates(workload), workload, make_texts)]
    if fork and workload.model == "chat":
        found.append(await _search(fork, _fork_candidates(workload), workload, make_texts))
    return max(found, key=lambda each: each[0].rate)[1]


async def _search(command, candidates, workload, make_texts):
    """Try each kind of flag in turn, on top of those that have helped."""
    best = await measure(command, workload, make_texts())
    print(f"{workload.title}:", command[0], f"{best.rate:.1f}", file=sys.stderr)
    for alternatives in candidates:
        for tried in [command + each.split() for each in alternatives]:
            try:
                result = await measure(tried, workload, make_texts(), best.seconds * _HOPELESS)
            except (TimeoutError, RuntimeError) as error:  # A peer refuses some pairs of flags.
                print(f"{workload.title}:", *tried[3:], type(error).__name__, file=sys.stderr)
                continue
            print(f"{workload.title}:", *tried[3:], f"{result.rate:.1f}", file=sys.stderr)
            if result.rate > best.rate * _WORTH_KEEPING:
                command, best = tried, result
    return best, command


def _candidates(workload):
    if workload.model != "chat":
        return [["-np 1", "-np 16 -kvu"], ["-b 2048 -ub 2048"], ["-fa off"]]
    clients = workload.clients
    slots = ["-np 1", *([f"-np {clients}", f"-np {clients} -kvu"] if clients > 4 else [])]
    drafts = ["--spec-type ngram-simple", "--spec-type ngram-mod"]
    return [slots, drafts, ["-ub 128"]]


def _fork_candidates(workload):
    """The fork has one slot by default, and divides its context among the slots."""
    counts = sorted({min(workload.clients, 4), workload.clients} - {1})
    slots = [f"-np {count} -c {count * _FORK_CONTEXT}" for count in counts]
    drafts = [f"--spec-type {kind}" for kind in ("ngram-simple", "ngram-mod", "suffix")]
    return [["-rtr"], slots, drafts]
