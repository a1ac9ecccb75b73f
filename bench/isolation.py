"""What one key's costliest requests do to another key's short chats, and to the server's memory."""

import argparse
import asyncio
import base64
import io
import json
import resource
import statistics
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil
from PIL import Image

from bench import servers
from bench.texts import Texts
from corral.config.settings import load_settings

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_DATA_LIMIT = 4 * 2**30
_CLIENTS = 16
_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"


def _user(content):
    return [{"role": "user", "content": content}]


def _picture(number):
    file = io.BytesIO()
    Image.new("RGB", (8000, 8000), (number, 0, 0)).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"messages": _user([{"type": "image_url", "image_url": {"url": url}}])}


def _patterns(number):
    patterns = {f"^k{n}_[a-z]*{number}$": {"type": "integer"} for n in range(2000)}
    return {"messages": _user("Hi"), "json_schema": {"patternProperties": patterns}}


def _tools(number):
    listed = {f"p{n}": {"type": "string", "pattern": f"^a{{{n}}}$"} for n in range(12)}
    function = {"parameters": {"type": "object", "properties": listed}}
    tools = [
        {"type": "function", "function": {"name": f"f{number}_{n}", **function}}
        for n in range(1024)
    ]
    return {"messages": _user("Hi"), "tools": tools}


LOADS = {
    "ordinary chats": (_CHAT, lambda n: {"messages": [Texts(n).question()], "max_tokens": 200}),
    "long prompts": (_COMPLETE, lambda n: {"prompt": f"{n} " + "tide " * 8000, "max_tokens": 1}),
    "128 choices with 100 alternatives": (
        _CHAT,
        lambda n: {
            "messages": _user("Hi"),
            "n": 128,
            "logprobs": True,
            "top_logprobs": 100,
            "stream": True,
        },
    ),
    "scored prompts": (
        _COMPLETE,
        lambda n: {
            "prompt": f"{n} " + "tide " * 3000,
            "echo": True,
            "logprobs": 100,
            "max_tokens": 0,
        },
    ),
    "echoes that slide": (
        _COMPLETE,
        lambda n: {"prompt": f"{n} " + "a " * 8000, "echo": True, "ctx_shift": True, "n": 128},
    ),
    "the longest texts": ("/tokenize", lambda n: {"content": f"{n:2}" + " ab" * 2_790_000}),
    "emoji": ("/tokenize", lambda n: {"content": f"{n}" + "\N{COMPASS}" * 1_000_000}),
    "the largest bodies": (_CHAT, lambda n: {"messages": _user("a" * 4000) * 16_000}),
    "endless compiles": (_CHAT, _patterns),
    "1,024 tools": (_CHAT, _tools),
    "the largest pictures": (_CHAT, _picture),
}


async def _keep_sending(session, path, body, statuses):
    while True:
        with suppress(aiohttp.ClientError):
            headers = {"authorization": "Bearer ann"}
            async with session.post(
                path, data=io.BytesIO(body), headers=headers, raise_for_status=False
            ) as reply:
                statuses[reply.status] += 1
                async for _ in reply.content.iter_any():
                    pass
        await asyncio.sleep(0.05)


async def _short_chat(session, number):
    body = {"messages": _user(f"Name fruit number {number}."), "max_tokens": 8, "ignore_eos": True}
    began = time.perf_counter()
    async with session.post(_CHAT, json=body, headers={"authorization": "Bearer bob"}) as reply:
        await reply.read()
    return time.perf_counter() - began


async def _watch_memory(first, peak):
    """A process that starts later is measured from nothing."""
    while True:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                peak[process.pid] = max(
                    peak[process.pid], process.memory_info().rss - first[process.pid]
                )
        await asyncio.sleep(0.05)


async def measure(command, path, make_body, seconds):
    bodies = [
        json.dumps(make_body(number), ensure_ascii=False).encode() for number in range(_CLIENTS)
    ]
    async with servers.running(command) as session:
        await _short_chat(session, 0)
        children = psutil.Process().children(recursive=True)
        first = Counter({each.pid: each.memory_info().rss for each in children})
        peak, statuses, waits = Counter(), Counter(), []
        tasks = [asyncio.create_task(_keep_sending(session, path, b, statuses)) for b in bodies]
        tasks.append(asyncio.create_task(_watch_memory(first, peak)))
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            await asyncio.sleep(0.3)
            waits.append(await _short_chat(session, len(waits) + 1))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return waits, max(peak.values()), statuses


async def main():
    parser = argparse.ArgumentParser(prog="python -m bench.isolation", description=__doc__)
    parser.add_argument("loads", nargs="*", default=list(LOADS), help="all of them by default")
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    servers.gguf_of(_MODEL, load_settings([], {}, None).home)
    command = [*servers.corral_command(_MODEL), "--api-key", "ann", "--api-key", "bob"]
    resource.setrlimit(resource.RLIMIT_DATA, (_DATA_LIMIT, _DATA_LIMIT))
    print("| The other key sends | Median s | Longest s | Growth MiB | Its answers |")
    for name in arguments.loads:
        waits, growth, statuses = await measure(command, *LOADS[name], arguments.seconds)
        times = f"{statistics.median(waits):.2f} | {max(waits):.2f}"
        print(f"| {name} | {times} | {growth >> 20} | {dict(statuses)} |", flush=True)


asyncio.run(main())
