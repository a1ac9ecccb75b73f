"""What users do. Each workload draws all of its text first, so both servers get the same."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bench.texts import function, passage, question

_NATURAL = {"ignore_eos": False, "temperature": 0}


class Workload(NamedTuple):
    title: str
    model: str
    unit: str
    run: Callable


async def one_stream(client, random):
    for messages in [[question(random)] for _ in range(2)]:
        await client.chat(messages, 192)


async def unrelated_chats(client, random):
    chats = [([question(random)], random.randint(64, 128)) for _ in range(16)]
    await asyncio.gather(*(client.chat(*chat) for chat in chats))


async def shared_prompt(client, random):
    system = {"role": "system", "content": f"Answer from this manual. {passage(random, 900, 1200)}"}
    chats = [([system, question(random)], random.randint(24, 48)) for _ in range(16)]
    await asyncio.gather(*(client.chat(*chat) for chat in chats))


async def conversations(client, random):
    def script():
        system = {"role": "system", "content": f"Your notes: {passage(random, 80, 200)}"}
        return system, [(question(random), random.randint(32, 64)) for _ in range(3)]

    async def converse(system, turns):
        messages = [system]
        for asked, tokens in turns:
            messages += [asked, await client.chat([*messages, asked], tokens)]

    await asyncio.gather(*[converse(*script()) for _ in range(6)])


async def rewriting(client, random):
    changes = ("Add type annotations to", "Rename the variables of", "Fix the typos in")
    asked = [
        f"{random.choice(changes)} this function:\n```python\n{function(random)}```"
        for _ in range(3)
    ]
    for text in asked:
        await client.chat([{"role": "user", "content": text}], 200, **_NATURAL)


async def extraction(client, random):
    names = random.sample(["topic", "main_concept", "summary", "first_sentence", "audience"], 3)
    fields = {name: {"type": "string", "maxLength": 60} for name in names}
    fields |= {"mentions_exceptions": {"type": "boolean"}, "difficulty": {"enum": ["easy", "hard"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    answer = {"name": "facts", "schema": schema | {"additionalProperties": False}}
    options = _NATURAL | {"response_format": {"type": "json_schema", "json_schema": answer}}
    for text in [passage(random, 30, 80) for _ in range(5)]:
        messages = [{"role": "user", "content": f"Describe this text in JSON: {text}"}]
        await client.chat(messages, 200, **options)


async def retrieval(client, random):
    def asked():
        passages = "\n\n".join(passage(random, 60, 120) for _ in range(4))
        return [{"role": "user", "content": f"{passages}\n\nWhat do the passages say? Quote them."}]

    await _in_lanes(2, partial(client.chat, temperature=0), [(asked(), 96) for _ in range(4)])


async def embedding(client, random):
    batches = [[passage(random, 8, 200) for _ in range(32)] for _ in range(16)]
    await _in_lanes(4, client.embed, [(batch,) for batch in batches])


async def reranking(client, random):
    searches = [
        (passage(random, 4, 12), [passage(random, 20, 150) for _ in range(25)]) for _ in range(16)
    ]
    await _in_lanes(2, client.rerank, searches)


async def _in_lanes(lanes, send, requests):
    async def lane(own):
        for request in own:
            await send(*request)

    await asyncio.gather(*(lane(requests[first::lanes]) for first in range(lanes)))


WORKLOADS = {
    "stream": Workload("One stream", "chat", "tokens", one_stream),
    "chats": Workload("16 unrelated chats at once", "chat", "tokens", unrelated_chats),
    "shared": Workload("16 users behind one cold system prompt", "chat", "tokens", shared_prompt),
    "turns": Workload("6 conversations of 3 turns", "chat", "tokens", conversations),
    "rewrite": Workload("Rewriting a function", "chat", "tokens", rewriting),
    "schema": Workload("Filling a JSON schema", "chat", "tokens", extraction),
    "passages": Workload("Answering from passages, 2 at once", "chat", "tokens", retrieval),
    "embed": Workload("Embedding mixed-length passages", "embed", "texts", embedding),
    "rerank": Workload("Reranking", "rerank", "texts", reranking),
}


async def warm_up(client, model):
    """One small request that shares no text with any workload."""
    if model == "chat":
        await client.chat(
            [{"role": "system", "content": "-"}, {"role": "user", "content": "Hi"}], 8
        )
    elif model == "embed":
        await client.embed(["Hello there"] * 8)
    else:
        await client.rerank("Hello", ["Hello there"] * 8)
