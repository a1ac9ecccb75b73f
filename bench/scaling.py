"""What a unit of work costs at ten times the usual size.

The model is tiny and random, so that what is timed is corral and not the matrices.
"""

import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path
from random import Random

from bench import servers
from bench.texts import Texts
from corral.config.settings import STARTER_MODELS, load_settings
from tests.tiny_models import write_model

_random = Random(0)


def _tokens(size):
    return _random.choices(range(262, 400), k=size)


async def _complete(session, prompt, tokens, **options):
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "speculative": False}
    async with session.post("/v1/completions", json=body | options) as response:
        await response.read()


async def _seconds(*requests):
    start = time.perf_counter()
    await asyncio.gather(*requests)
    return time.perf_counter() - start


async def queued_requests(session, size):
    return await _seconds(*(_complete(session, _tokens(30), 8) for _ in range(size))) / size


async def cached_prefixes(session, size):
    for _ in range(size):
        await _complete(session, _tokens(100), 1)
    return sum([await _seconds(_complete(session, _tokens(100), 1)) for _ in range(100)]) / 100


async def prompt_length(session, size):
    return await _seconds(_complete(session, _tokens(size), 1)) / size


async def output_length(session, size, **options):
    return await _seconds(_complete(session, _tokens(10), size, **options)) / size


async def documents(session, size):
    async def rerank(body):
        async with session.post("/v1/rerank", json=body) as response:
            await response.read()

    texts = Texts(0)
    passages = [texts.passage(40, 40) for _ in range(size)]
    return await _seconds(rerank({"query": "What is a list?", "documents": passages})) / size


def _tiny(folder, vocabulary):
    (folder := Path(folder, str(vocabulary))).mkdir()
    return write_model(folder, "llama", vocabulary, lambda writer: writer.add_context_length(32768))


async def _cost(gguf, case, size):
    async with servers.running(servers.corral_command(gguf)) as session:
        await case(session, min(size, 20))
        return await case(session, size)


async def main(folder):
    usual, large = _tiny(folder, 15_000), _tiny(folder, 150_000)
    reranker = servers.gguf_of(STARTER_MODELS["rerank"], load_settings([], {}, None).home)
    penalised = partial(output_length, repeat_penalty=1.1, frequency_penalty=0.1)
    uncut = partial(output_length, top_k=0)
    cases = {
        "Queued requests, 100": ("request", queued_requests, (usual, 100), (usual, 1000)),
        "Cached prefixes, 100": ("request", cached_prefixes, (usual, 100), (usual, 1000)),
        "Prompt, 500 tokens": ("token", prompt_length, (usual, 500), (usual, 5000)),
        "Output, 200 tokens": ("token", output_length, (usual, 200), (usual, 2000)),
        "Output with penalties, 200 tokens": ("token", penalised, (usual, 200), (usual, 2000)),
        "Documents in a call, 100": ("document", documents, (reranker, 100), (reranker, 1000)),
        "Vocabulary, 15,000": ("token", output_length, (usual, 200), (large, 200)),
        "The same, with penalties": ("token", penalised, (usual, 200), (large, 200)),
        "The same, with `top_k` off": ("token", uncut, (usual, 200), (large, 200)),
    }
    print("| Usual size | For each | ms | At ten times the size |\n| --- | --- | --- | --- |")
    for title, (unit, case, *sizes) in cases.items():
        costs = [f"{1e3 * await _cost(gguf, case, size):.2f}" for gguf, size in sizes]
        print(f"| {title} | {unit} | {' | '.join(costs)} |", flush=True)


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(temporary))
