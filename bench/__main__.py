"""Time corral and llama-server in turn, on the same model files and the same requests."""

import argparse
import asyncio
import shlex
import sys
from functools import partial
from itertools import product
from pathlib import Path
from random import Random

from bench import chart, report, servers
from bench.texts import Texts
from bench.timing import fastest_command, measure
from bench.workloads import WORKLOADS
from corral.config.settings import STARTER_MODELS, load_settings


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--peer", required=True, help="the llama-server program")
    parser.add_argument("--peer-flags", type=shlex.split, default=[], help="none by default")
    parser.add_argument(
        "--best-flags", action="store_true", help="search for the peer's, for each workload"
    )
    parser.add_argument("--fork", help="ik_llama.cpp's llama-server, for --best-flags to try too")
    parser.add_argument("--settings", default="", help="TOML lines for corral's model")
    parser.add_argument("--held-out", action="store_true", help="texts that nothing was tuned on")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--seed", type=int, default=Random().randrange(10**6), help="picks the texts"
    )
    for model, source in STARTER_MODELS.items():
        parser.add_argument(f"--{model}", default=source, metavar="SOURCE", help=source)
    arguments = parser.parse_args()
    if arguments.fork and not arguments.best_flags:
        parser.error("--fork needs --best-flags")
    return arguments


async def main(arguments):
    workloads = [WORKLOADS[name] for name in arguments.only]
    home = load_settings([], {}, None).home
    models = dict.fromkeys(workload.model for workload in workloads)
    ggufs = {model: servers.gguf_of(getattr(arguments, model), home) for model in models}
    results, fastest, flags = {workload: [] for workload in workloads}, {}, {}
    for round_number, workload in product(range(arguments.rounds), workloads):
        gguf, seed = ggufs[workload.model], f"{arguments.seed} {round_number} {workload.title}"
        texts = partial(Texts, seed, arguments.held_out)
        peer = servers.peer_command(arguments.peer, gguf, workload.model) + arguments.peer_flags
        if arguments.best_flags and workload not in fastest:
            fork = arguments.fork and servers.peer_command(arguments.fork, gguf, workload.model)
            fastest[workload] = found = await fastest_command(peer, fork, workload, texts)
            is_fork = found[0] == arguments.fork
            flags[workload] = (
                ["ik_llama.cpp", *found[len(fork) :]] if is_fork else found[len(peer) :]
            )
        order = -1 if round_number % 2 else 1  # Neither server always goes first.
        with servers.configured_corral(gguf, arguments.settings) as corral:
            commands = [corral, fastest.get(workload, peer)][::order]
            ours, theirs = [await measure(each, workload, texts()) for each in commands][::order]
        results[workload].append((ours, theirs))
        print(f"{workload.title}: {ours.rate:.1f} against {theirs.rate:.1f}", file=sys.stderr)
    print(report.table(results, flags), f"Seed {arguments.seed}, {arguments.rounds} rounds.")
    if arguments.chart:
        arguments.chart.write_text(chart.bars(report.ratios(results)))


asyncio.run(main(parse_arguments()))
