"""Time corral and llama-server in turn, on the same model files and the same requests."""

import argparse
import asyncio
import shlex
import sys
import time
from random import Random

from bench import report, servers
from bench.client import Client
from bench.workloads import WORKLOADS, warm_up
from corral.settings import STARTER_MODELS, load_settings


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--peer", required=True, help="the llama-server program")
    parser.add_argument("--peer-flags", type=shlex.split, default=[], help="none by default")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seed", type=int, default=Random().randrange(10**6), help="picks the texts"
    )
    for model, source in STARTER_MODELS.items():
        parser.add_argument(f"--{model}", default=source, metavar="SOURCE", help=source)
    return parser.parse_args()


async def measure(command, workload, seed):
    """Every run gets a server of its own, so that none finds another's cache."""
    async with servers.running(command) as session:
        await warm_up(Client(session), workload.model)
        client, start = Client(session), time.perf_counter()
        await workload.run(client, Random(seed))
        client.measurement.seconds = time.perf_counter() - start
        return client.measurement


async def main(arguments):
    workloads = [WORKLOADS[name] for name in arguments.only]
    home = load_settings([], {}, None).home
    models = dict.fromkeys(workload.model for workload in workloads)
    ggufs = {model: servers.gguf_of(getattr(arguments, model), home) for model in models}
    results = {workload: [] for workload in workloads}
    for round_number in range(arguments.rounds):
        for workload in workloads:
            gguf, seed = ggufs[workload.model], f"{arguments.seed} {round_number} {workload.title}"
            peer = servers.peer_command(arguments.peer, gguf, workload.model) + arguments.peer_flags
            order = -1 if round_number % 2 else 1  # Neither server always goes first.
            commands = [servers.corral_command(gguf), peer][::order]
            ours, theirs = [await measure(command, workload, seed) for command in commands][::order]
            results[workload].append((ours, theirs))
            print(f"{workload.title}: {ours.rate:.1f} against {theirs.rate:.1f}", file=sys.stderr)
    print(report.table(results), f"Seed {arguments.seed}, {arguments.rounds} rounds.")


asyncio.run(main(parse_arguments()))
