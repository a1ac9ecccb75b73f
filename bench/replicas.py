"""`python -m bench.replicas`: the throughput of two one-core replicas, against that of one."""

import argparse
import asyncio
import time
from statistics import median

from bench import servers
from bench.client import Client
from bench.texts import Texts
from corral import system
from corral.config.settings import load_settings


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--clients", type=int, default=8, help="for each replica")
    parser.add_argument("--turns", type=int, default=3, help="in each conversation")
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    parser.add_argument("--seconds", type=float, default=30, help="of each run")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


async def converse(client, texts, arguments):
    messages = []
    for _ in range(arguments.turns):
        messages.append(texts.question())
        messages.append(await client.chat(messages, arguments.tokens, speculative=False))


async def keep_conversing(client, texts, arguments):
    while True:
        await converse(client, texts, arguments)


async def totals(session):
    async with session.get("/slots") as response:
        return time.perf_counter(), (await response.json())["totals"]


async def measure(gguf, replicas, seed, arguments):
    """Tokens generated in a second by a server that is kept busy, and the share that was cached."""
    cores = ",".join(map(str, system.best_cores((), replicas)))
    with servers.configured_corral(gguf, f'replicas = {replicas}\ncpu_mask = "{cores}"') as command:
        async with servers.running(command) as session:
            client, texts = Client(session), Texts(seed)
            talks = [
                asyncio.create_task(keep_conversing(client, texts, arguments))
                for _ in range(arguments.clients * replicas)
            ]
            await asyncio.sleep(arguments.seconds / 4)  # At first, every client sends a prompt.
            began, before = await totals(session)
            failed, _ = await asyncio.wait(talks, timeout=arguments.seconds)
            ended, after = await totals(session)
            for talk in talks:
                talk.cancel()
            await asyncio.gather(*failed)
            await asyncio.wait(talks)
    rate = (after["generated_tokens"] - before["generated_tokens"]) / (ended - began)
    return rate, after["cached_tokens"] / max(after["prompt_tokens"], 1)


async def main(arguments):
    gguf, ratios = servers.gguf_of(arguments.chat, load_settings([], {}, None).home), []
    for seed in range(arguments.rounds):
        rates = []
        for replicas in (1, 2):
            rate, cached = await measure(gguf, replicas, seed, arguments)
            print(f"replicas = {replicas}: {rate:.1f} tokens/s, {cached:.0%} cached", flush=True)
            rates.append(rate)
        ratios.append(rates[1] / rates[0])
    print(f"Two replicas give {median(ratios):.2f} times the throughput of one.")


if __name__ == "__main__":
    asyncio.run(main(parse_arguments()))
