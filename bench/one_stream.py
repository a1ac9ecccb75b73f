"""Time one person's chat, beside the fastest of the peers' ways to draft for each kind of text."""

import argparse
import asyncio
import string
import sys
import time
from contextlib import AsyncExitStack, ExitStack
from itertools import product
from random import Random
from statistics import geometric_mean

from bench import servers
from bench.client import Client
from bench.texts import Texts
from bench.workloads import warm_up
from corral.config.settings import load_settings

_SAMPLINGS = {
    "Temperature 0": {"temperature": 0},
    "Temperature 0, seeded": {"temperature": 0, "seed": 7},
    "Temperature 0.8": {"temperature": 0.8},
    "Temperature 0.8, seeded": {"temperature": 0.8, "seed": 7},
}
_TRIAL_TOKENS = 40
_PEER_CONTEXT = ("-c", "1024")
"""It holds any of the requests, and lets all servers be in memory at once."""
_NATURAL = {"ignore_eos": False}
"""Text that is forced past a reply's end repeats itself, which would flatter drafts."""
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def prose(texts):
    form = texts.choice(["a story", "an essay", "a letter to a friend", "a talk for beginners"])
    return f"Write {form}, of 300 words, about this: {texts.passage(10, 40)}", _NO_THINKING


def code(texts):
    language = texts.choice(["Python", "JavaScript", "C", "Java"])
    return (
        f"Write and explain a {language} function for this: {texts.passage(10, 30)}",
        _NO_THINKING,
    )


def reasoning(texts):
    a, b, c = (texts.randint(3, 60) for _ in range(3))
    problem = texts.choice(
        [
            f"A tank fills at {a} litres a minute and leaks {b} an hour. When has it {100 * c}?",
            f"A shop sells pens at {a} cents and pads at {b}. What do {c} of each cost at 15% off?",
            f"Ana is {a} years older than Ben, and in {b} years their ages add up to {c + 200}.",
            f"How many whole numbers below {100 * a} divide by {b} but not by {c}?",
        ]
    )
    return f"{problem} Work it out step by step.", {}


def random_text(texts):
    """Nothing can be drafted, since the reply is sampled from a nearly flat distribution."""
    noise = "".join(texts.choices(string.ascii_letters + string.digits + "    ", k=60))
    return f"Go on: {noise}", {
        "temperature": 2,
        "top_k": 500,
        "top_p": 1,
        "min_p": 0,
        "ignore_eos": True,
    }


_KINDS = {"Prose": prose, "Code": code, "Reasoning": reasoning, "Random text": random_text}


def peer_commands(arguments, gguf, drafter):
    """Each way of running a peer, by its name in the results."""
    ways = {"llama-server": ["", "--spec-type ngram-mod"]}
    ways["ik_llama.cpp"] = ["-rtr", "-rtr --spec-type suffix", "-rtr --spec-type ngram-mod"]
    if drafter:
        ways["llama-server"] += ["--spec-type draft-simple --spec-draft-p-min 0.6 -md"]
        stages = ("n_max=2,p_min=0", "n_max=3,p_min=0")
        ways["ik_llama.cpp"] += [f"-rtr --spec-type draft:{stage} -md" for stage in stages]
    starts = {
        "llama-server": [*servers.peer_command(arguments.peer, gguf, "chat"), "-np", "1"],
        "ik_llama.cpp": [*servers.peer_command(arguments.fork, gguf, "chat"), "--jinja"],
    }
    return {
        f"{peer} {flags}".strip(): [
            *starts[peer],
            *_PEER_CONTEXT,
            *flags.split(),
            *[drafter] * flags.endswith("-md"),
        ]
        for peer in ways
        for flags in ways[peer]
    }


async def measure(commands, requests, tokens):
    """Fresh servers answer each request in turn, so that a slow spell of the machine hits all.

    A request is a kind, a sampling and a text.
    """
    results = {name: {} for name in commands}
    async with AsyncExitStack() as stack:
        sessions = {}
        for name, command in commands.items():
            running = servers.running(command, force_close=True)
            sessions[name] = await stack.enter_async_context(running)
            await warm_up(Client(sessions[name]), "chat")
        for (kind, sampling, (text, options)), name in product(requests, sessions):
            options = _NATURAL | _SAMPLINGS[sampling] | options
            results[name][kind, sampling] = await reply(sessions[name], text, tokens, options)
    return results


async def reply(session, text, tokens, options):
    """The rate is that after the first token, so that a reply's length has no part in it."""
    client, sent_at = Client(session), time.perf_counter()
    await client.chat([{"role": "user", "content": text}], tokens, **options)
    client.measurement.units -= 1
    # The gaps would not do, since a peer may send nothing more after a token that is not UTF-8.
    client.measurement.seconds = time.perf_counter() - sent_at - client.measurement.waits[0]
    return client.measurement


def fastest(runs, cells):
    return max(runs, key=lambda name: sum(runs[name][cell].rate for cell in cells))


async def leading(commands, requests):
    """Each way gets a short trial. The best at each kind, with a drafter and without, goes on."""
    trials = [each for each in requests if "seeded" not in each[1]]
    tried = await measure(commands, trials, _TRIAL_TOKENS)
    for name, results in tried.items():
        print(name, *(f"{each.rate:.1f}" for each in results.values()), file=sys.stderr)
    leaders = {
        fastest(runs, [each[:2] for each in trials if each[0] == kind])
        for runs in (tried, without_drafter(tried))
        for kind in _KINDS
    }
    return {name: commands[name] for name in leaders}


def without_drafter(runs):
    return {name: run for name, run in runs.items() if not name.endswith("-md")}


def row(title, cells, ours, theirs):
    sides = [[side[cell] for cell in cells] for side in (ours, theirs)]
    rates = [geometric_mean(each.rate for each in side) for side in sides]
    lowest = min(ours[cell].rate / theirs[cell].rate for cell in cells)
    gaps = " / ".join(f"{1e3 * max(max(each.gaps) for each in side):.0f}" for side in sides)
    ratios = f"**{rates[0] / rates[1]:.2f}x** | {lowest:.2f}x"
    return f"| {title} | {rates[0]:.1f} | {rates[1]:.1f} | {ratios} | {gaps} |"


def report(ours, peers):
    """corral is held against the fastest peer for each kind of text and temperature."""
    ways = {}
    for kind, sampling in ours:
        alike = [each for each in ours if each[0] == kind and _is_hot(each[1]) == _is_hot(sampling)]
        ways[kind, sampling] = fastest(peers, alike)
    theirs = {cell: peers[name][cell] for cell, name in ways.items()}
    print("\n| | corral, tokens/s | The peer | Ratio | Lowest reply | Longest gap, ms |")
    print("| --- " * 6 + "|")
    texts_only = [cell for cell in ours if cell[0] != "Random text"]
    print(row("All but random text", texts_only, ours, theirs))
    for kind in _KINDS:
        cells = [cell for cell in ours if cell[0] == kind]
        names = ", ".join(sorted({f"`{ways[cell]}`" for cell in cells}))
        print(row(f"{kind} ({names})", cells, ours, theirs))
    for sampling in _SAMPLINGS:
        print(row(sampling, [cell for cell in texts_only if cell[1] == sampling], ours, theirs))


def _is_hot(sampling):
    return _SAMPLINGS[sampling]["temperature"] > 0


async def main(arguments):
    home = load_settings([], {}, None).home
    gguf = servers.gguf_of(arguments.chat, home)
    drafter = arguments.drafter and servers.gguf_of(arguments.drafter, home)
    texts = Texts(arguments.seed, held_out=True)
    requests = [(kind, each, _KINDS[kind](texts)) for each, kind in product(_SAMPLINGS, _KINDS)]
    requests = [each for each in requests if each[0] != "Random text" or _is_hot(each[1])]
    peers = await leading(peer_commands(arguments, gguf, drafter), requests)
    with ExitStack() as stack:
        ours = {
            pulled: stack.enter_context(servers.corral_with_pulled(gguf, pulled))
            for pulled in (None, *filter(None, [drafter]))
        }
        results = await measure(ours | peers, requests, arguments.tokens)
    theirs = {name: results[name] for name in peers}
    for pulled in ours:
        print("\nWith a drafter:" if pulled else "\nWith no second model:")
        report(results[pulled], theirs if pulled else without_drafter(theirs))
    print(f"\nSeed {arguments.seed}.")


parser = argparse.ArgumentParser(prog="python -m bench.one_stream", description=__doc__)
parser.add_argument("--peer", required=True, help="the llama-server program")
parser.add_argument("--fork", required=True, help="ik_llama.cpp's llama-server")
parser.add_argument("--chat", required=True, metavar="SOURCE")
parser.add_argument("--drafter", metavar="SOURCE", help="a model that is merely pulled for corral")
parser.add_argument("--tokens", type=int, default=160, help="the most in a reply")
parser.add_argument("--seed", type=int, default=Random().randrange(10**6), help="picks the texts")
asyncio.run(main(parser.parse_args()))
