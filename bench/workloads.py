"""What users do. Each workload draws all of its text first, so both servers get the same."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

_NATURAL = {"ignore_eos": False, "temperature": 0}


class Workload(NamedTuple):
    title: str
    model: str
    unit: str
    run: Callable
    clients: int = 1
    """The most requests that it has under way at once."""


async def one_stream(client, texts):
    for messages in [[texts.question()] for _ in range(2)]:
        await client.chat(messages, 192)


async def unrelated_chats(client, texts):
    chats = [([texts.question()], texts.randint(64, 128)) for _ in range(16)]
    await asyncio.gather(*(client.chat(*chat) for chat in chats))


async def shared_prompt(client, texts):
    system = {"role": "system", "content": f"Answer from this manual. {texts.passage(900, 1200)}"}
    chats = [([system, texts.question()], texts.randint(24, 48)) for _ in range(16)]
    await asyncio.gather(*(client.chat(*chat) for chat in chats))


async def conversations(client, texts):
    def script():
        system = {"role": "system", "content": f"Your notes: {texts.passage(80, 200)}"}
        return system, [(texts.question(), texts.randint(32, 64)) for _ in range(3)]

    async def converse(system, turns):
        messages = [system]
        for asked, tokens in turns:
            messages += [asked, await client.chat([*messages, asked], tokens)]

    await asyncio.gather(*[converse(*script()) for _ in range(6)])


async def rewriting(client, texts):
    changes = ("Add type annotations to", "Rename the variables of", "Fix the typos in")
    asked = [
        f"{texts.choice(changes)} this function:\n```python\n{texts.function()}```"
        for _ in range(3)
    ]
    for text in asked:
        await client.chat([{"role": "user", "content": text}], 200, **_NATURAL)


async def extraction(client, texts):
    names = texts.sample(["topic", "main_concept", "summary", "first_sentence", "audience"], 3)
    fields = {name: {"type": "string", "maxLength": 60} for name in names}
    fields |= {"mentions_exceptions": {"type": "boolean"}, "difficulty": {"enum": ["easy", "hard"]}}
    options = _held_to(_object(fields))
    for text in [texts.passage(30, 80) for _ in range(5)]:
        messages = [{"role": "user", "content": f"Describe this text in JSON: {text}"}]
        await client.chat(messages, 200, **options)


async def agent_loop(client, texts):
    """llama-server ignores `tools` where the template has none, so a schema holds the calls."""
    words = {"type": "string", "maxLength": 50}
    tools = {
        "search_manual": {"query": words},
        "read_file": {"path": words, "whole": {"type": "boolean"}},
        "write_note": {"title": words, "text": words},
    }
    calls = [_object({"name": {"const": n}, "arguments": _object(a)}) for n, a in tools.items()]
    options = _held_to({"anyOf": calls})
    rules = (
        f"Reply with a call to one of these tools: {json.dumps(tools)}\n{texts.passage(150, 250)}"
    )
    messages = [{"role": "system", "content": rules}, texts.question()]
    for result in [texts.passage(40, 160) for _ in range(5)]:
        call = await client.chat(messages, 100, **options)
        messages += [call, {"role": "user", "content": f"The tool returned: {result}"}]


async def arrivals(client, texts):
    """They come within five seconds, so a server that keeps up shows the rate of their coming."""

    async def arrive(seconds, messages, tokens):
        await asyncio.sleep(seconds)
        await client.chat(messages, tokens)

    chats = [([texts.question()], texts.randint(32, 96)) for _ in range(10)]
    documents = (f"{texts.passage(500, 800)}\n\nSummarise this." for _ in range(2))
    chats += [([{"role": "user", "content": document}], 32) for document in documents]
    await asyncio.gather(*[arrive(texts.uniform(0, 5), *chat) for chat in chats])


async def retrieval(client, texts):
    def asked():
        passages = "\n\n".join(texts.passage(60, 120) for _ in range(4))
        return [{"role": "user", "content": f"{passages}\n\nWhat do the passages say? Quote them."}]

    await _in_lanes(2, partial(client.chat, temperature=0), [(asked(), 96) for _ in range(4)])


async def embedding(client, texts):
    batches = [[texts.passage(8, 200) for _ in range(32)] for _ in range(16)]
    await _in_lanes(4, client.embed, [(batch,) for batch in batches])


async def reranking(client, texts):
    searches = [
        (texts.passage(4, 12), [texts.passage(20, 150) for _ in range(25)]) for _ in range(16)
    ]
    await _in_lanes(2, client.rerank, searches)


def _object(fields):
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def _held_to(schema):
    answer = {"name": "answer", "schema": schema}
    return _NATURAL | {"response_format": {"type": "json_schema", "json_schema": answer}}


async def _in_lanes(lanes, send, requests):
    async def lane(own):
        for request in own:
            await send(*request)

    await asyncio.gather(*(lane(requests[first::lanes]) for first in range(lanes)))


WORKLOADS = {
    "stream": Workload("One stream", "chat", "tokens", one_stream),
    "chats": Workload("16 unrelated chats at once", "chat", "tokens", unrelated_chats, 16),
    "shared": Workload(
        "16 users behind one cold system prompt", "chat", "tokens", shared_prompt, 16
    ),
    "turns": Workload("6 conversations of 3 turns", "chat", "tokens", conversations, 6),
    "rewrite": Workload("Rewriting a function", "chat", "tokens", rewriting),
    "schema": Workload("Filling a JSON schema", "chat", "tokens", extraction),
    "agent": Workload("An agent loop with tools", "chat", "tokens", agent_loop),
    "arrivals": Workload("Random arrivals, some with long prompts", "chat", "tokens", arrivals, 12),
    "passages": Workload("Answering from passages, 2 at once", "chat", "tokens", retrieval, 2),
    "embed": Workload("Embedding mixed-length passages", "embed", "texts", embedding, 4),
    "rerank": Workload("Reranking", "rerank", "texts", reranking, 2),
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
