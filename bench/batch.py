"""A batch's speed beside a client's, interactive requests beside a batch, and a batch's memory."""

import argparse
import asyncio
import io
import json
import os
import tempfile
import time
from collections import Counter
from contextlib import suppress
from statistics import median

import aiohttp
import psutil

from bench import servers
from bench.client import Client
from bench.texts import Texts
from corral.config.settings import load_settings

_CHAT = "/v1/chat/completions"
_CONNECTIONS = 256
"""This is several times what the model runs at once, so the client keeps the server full."""
_PROBES, _SECONDS_BETWEEN_REQUESTS = 15, 1


def requests(count, words, tokens, seed=0):
    """Each has one of twenty system prompts, in no order, and a question of about `words`."""
    texts = Texts(seed)
    systems = [{"role": "system", "content": texts.passage(30, 30)} for _ in range(20)]
    return [
        {
            "messages": [texts.choice(systems), question(texts, words)],
            "max_tokens": tokens,
            "ignore_eos": True,
        }
        for _ in range(count)
    ]


def question(texts, words):
    return {"role": "user", "content": texts.passage(words, words)}


async def fetch(request):
    async with request as response:
        return await response.json()


async def start(session, bodies):
    """Returns the batch's path."""
    lines = (json.dumps({"custom_id": str(at), "body": body}) for at, body in enumerate(bodies))
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", io.BytesIO("\n".join(lines).encode()), filename="in.jsonl")
    file = await fetch(session.post("/v1/files", data=form))
    body = {"input_file_id": file["id"], "endpoint": _CHAT}
    return f"/v1/batches/{(await fetch(session.post('/v1/batches', json=body)))['id']}"


async def as_a_batch(session, bodies):
    path = await start(session, bodies)
    while not (batch := await fetch(session.get(path)))["completed_at"]:
        assert not batch["errors"], batch["errors"]
        await asyncio.sleep(0.1)
    async with session.get(f"/v1/files/{batch['output_file_id']}/content") as response:
        assert (await response.read()).count(b"\n") == len(bodies)


async def from_a_client(session, bodies):
    async def send(unsent):
        for body in unsent:
            await fetch(session.post(_CHAT, json=body))

    unsent = iter(bodies)
    await asyncio.gather(*(send(unsent) for _ in range(_CONNECTIONS)))


async def seconds_of(work):
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def speed(command, count, *, interactive):
    for way in from_a_client, as_a_batch:
        async with servers.running(command) as session:
            await way(session, requests(20, words=20, tokens=4, seed=1))
            texts, person = Texts(2), Client(session)
            bodies = requests(count, words=5, tokens=4)
            running = asyncio.create_task(seconds_of(way(session, bodies)))
            while interactive and not running.done():
                await probe(person, texts)
                await asyncio.wait([running], timeout=_SECONDS_BETWEEN_REQUESTS)
            seconds = await running
        figures = f"{count} prompts {way.__name__.replace('_', ' ')}: {seconds:.1f} s"
        if waits := person.measurement.waits:
            figures += f", beside {len(waits)} requests whose first tokens took {spread(waits)}"
        print(figures, flush=True)


def spread(waits):
    return f"{median(waits) * 1e3:.0f} ms (median) to {max(waits) * 1e3:.0f} ms"


async def probe(client, texts):
    await client.chat([question(texts, 30)], 1, logit_bias=[[" the", 100]])


async def first_tokens(session, texts):
    """The pauses are random, so that requests arrive at any point of a step."""
    client = Client(session)
    for _ in range(_PROBES):
        await asyncio.sleep(texts.uniform(0.2, 0.6))
        await probe(client, texts)
    return client.measurement.waits


async def latency(command):
    async with servers.running(command) as session:
        texts, streams = Texts(2), Client(session)
        parallel = (await fetch(session.get("/props")))["total_slots"]
        await asyncio.gather(*(streams.chat([question(texts, 1)], 12) for _ in range(parallel)))
        step = median(streams.measurement.gaps)
        idle = median(await first_tokens(session, texts))
        print(f"first token when idle: {idle * 1e3:.0f} ms; a full step: {step * 1e3:.0f} ms")
        print(f"twice the one, plus the other: {(2 * idle + step) * 1e3:.0f} ms")
        for name, words, tokens in ("long prompts", 400, 4), ("long replies", 1, 400):
            path = await start(session, requests(2000, words, tokens))
            await asyncio.sleep(3)
            waits = await first_tokens(session, texts)
            await fetch(session.post(f"{path}/cancel"))
            print(f"first token beside a batch of {name}: {spread(waits)}", flush=True)


async def memory(command, count):
    async with servers.running(command) as session:
        (front,) = psutil.Process().children()
        running = asyncio.create_task(as_a_batch(session, requests(count, words=5, tokens=2)))
        peaks = Counter()
        while not running.done():
            with suppress(psutil.NoSuchProcess):
                peaks |= {"server process": front.memory_info().rss}
                for child in front.children():
                    if "corral.worker" in child.cmdline():
                        peaks |= {"worker": child.memory_info().rss}
            await asyncio.wait([running], timeout=0.05)
        running.result()
    print(f"{count} lines:", ", ".join(f"{name} {peaks[name] / 2**20:.1f} MiB" for name in peaks))


async def main():
    parser = argparse.ArgumentParser(prog="python -m bench.batch", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--memory", type=int, nargs="+", metavar="LINES", help="only measure this")
    arguments = parser.parse_args()
    home = load_settings([], {}, None).home
    command = servers.corral_command(servers.gguf_of(arguments.model, home))
    with tempfile.TemporaryDirectory() as scratch:  # The batches stay out of the user's own home.
        os.environ["CORRAL_HOME"] = scratch
        if arguments.memory:
            async with servers.running(command):
                pass  # The first worker compiles the kernels, which takes memory of its own.
            for count in arguments.memory:
                await memory(command, count)
        else:
            await speed(command, arguments.prompts, interactive=False)
            await speed(command, arguments.prompts, interactive=True)
            await latency(command)


asyncio.run(main())
