"""Run two corral servers behind a real router: count what stays and is cached, then kill one."""

import argparse
import asyncio
import shlex
import socket
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from random import Random

import aiohttp
import psutil

from bench import servers
from bench.client import Client
from bench.texts import passage, question
from corral.config.settings import STARTER_MODELS, load_settings

_RECIPE = (
    "--worker-startup-check-interval 1 --health-check-interval-secs 1 --health-failure-threshold 2 "
    "--retry-max-retries 8 --retry-initial-backoff-ms 200 --disable-circuit-breaker"
)
"""The flags that docs/deployment.md gives."""
_CHAT = "/v1/chat/completions"
_TOOL = {"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}
_WITH_TOOL = {"tools": [_TOOL], "tool_choice": "none"}


@dataclass
class Fleet:
    router: aiohttp.ClientSession
    workers: list[aiohttp.ClientSession]

    async def statuses(self):
        return [await _get(worker, "/slots") for worker in self.workers]

    async def answered(self):
        return [status["totals"]["first_tokens"] for status in await self.statuses()]

    async def generating(self):
        """How many requests each server is generating for."""
        return [
            sum(request["state"] == "generating" for request in status["requests"])
            for status in await self.statuses()
        ]


@dataclass
class Conversation:
    messages: list
    questions: list
    pauses: list[float]
    """People answer in no fixed order. In lockstep, round robin would be right by accident."""
    options: dict

    async def hold(self, router):
        """The usage of each turn."""
        usages = []
        for asked, pause in zip(self.questions, self.pauses, strict=True):
            await asyncio.sleep(pause)
            self.messages.append(asked)
            body = {"messages": self.messages, "max_tokens": 8, **self.options}
            async with router.post(_CHAT, json=body) as response:
                reply = await response.json()
            content = reply["choices"][0]["message"]["content"]
            self.messages.append({"role": "assistant", "content": content})
            usages.append(reply["usage"])
        return usages

    async def is_answered(self, router, tokens):
        """Whether one more turn, streamed, arrives whole."""
        messages = [*self.messages, {"role": "user", "content": "Go on."}]
        try:
            await Client(router).chat(messages, tokens, model="chat")
        except (aiohttp.ClientError, RuntimeError):
            return False
        return True


def draw_conversations(random, count, turns):
    """Every other one offers a tool, because routers read such requests in another way."""
    return [
        Conversation(
            messages=[{"role": "system", "content": passage(random, 60, 120)}],
            questions=[question(random) for _ in range(turns)],
            pauses=[random.random() for _ in range(turns)],
            options={"model": "chat"} | (_WITH_TOOL if n % 2 else {}),
        )
        for n in range(count)
    ]


async def report_caching(fleet, conversations):
    before = await fleet.answered()
    held = await asyncio.gather(*(each.hold(fleet.router) for each in conversations))
    # Only the server that had the turn before can hold that turn's prompt. Its last token may
    # differ now, by merging with the start of the reply.
    stays = [
        later["prompt_tokens_details"]["cached_tokens"] >= earlier["prompt_tokens"] - 1
        for usages in held
        for earlier, later in pairwise(usages)
    ]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in chain(*held))
    read = sum(usage["prompt_tokens"] for usage in chain(*held))
    shares = " and ".join(str(n - m) for n, m in zip(await fleet.answered(), before, strict=True))
    print(f"  {sum(stays)} of {len(stays)} later turns stayed on their server.")
    print(f"  {cached / read:.0%} of {read} prompt tokens were cached.")
    print(f"  The servers answered {shares} requests.")


async def report_refusals(fleet):
    """A router that blames a server for a client's mistakes lets one client stop the fleet."""
    body = {"model": "missing", "messages": [{"role": "user", "content": "Hi"}]}
    statuses = []
    for _ in range(40):
        async with fleet.router.post(_CHAT, json=body, raise_for_status=False) as response:
            statuses.append(response.status)
    print(f"  {statuses.count(404)} of {len(statuses)} bad requests in a row got corral's 404.")


async def report_kill(fleet, conversations):
    streams = asyncio.gather(*(each.is_answered(fleet.router, 64) for each in conversations))
    running = await _poll(fleet.generating, lambda counts: sum(counts) == len(conversations))
    busiest = fleet.workers[running.index(max(running))]
    port = str((await _address(busiest)).port)
    next(child for child in psutil.Process().children() if child.cmdline()[-1] == port).kill()
    # At once, and one by one: the router has had no health check, nor other failures, to go by.
    later = [await each.is_answered(fleet.router, 2) for each in conversations]
    lost = (await streams).count(False)
    print(f"  A server with {max(running)} of {sum(running)} streams was killed: {lost} were lost.")
    print(f"  {sum(later)} of the next {len(later)} requests were answered.")


@asynccontextmanager
async def running_fleet(router, corral):
    """Everything listens on loopback."""
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(servers.running(corral)) for _ in range(2)]
        for worker in workers:  # A model's first grammar can take longer than a router will wait.
            await Client(worker).chat([{"role": "user", "content": "Hi"}], 1, **_WITH_TOOL)
        urls = [str(await _address(worker)) for worker in workers]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            metrics = f"--prometheus-host 127.0.0.1 --prometheus-port {probe.getsockname()[1]}"
        command = [*router, *metrics.split(), "--worker-urls", *urls, "--host", "127.0.0.1"]
        session = await stack.enter_async_context(servers.running(command))
        # A router may be healthy before it has met its workers.
        await _poll(partial(_get, session, "/readiness"), lambda it: it.get("healthy_workers") == 2)
        yield Fleet(session, workers)


async def _poll(ask, is_awaited):
    async with asyncio.timeout(60):
        while True:
            if is_awaited(answer := await ask()):
                return answer
            await asyncio.sleep(0.05)


async def _get(session, path):
    async with session.get(path, raise_for_status=False) as response:
        return await response.json()


async def _address(session):
    async with session.get("/health") as response:
        return response.url.origin()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.router", description=__doc__)
    parser.add_argument(
        "--router", type=shlex.split, required=True, help="vllm-router, or 'sglang-router launch'"
    )
    parser.add_argument("--router-flags", type=shlex.split, default=_RECIPE, help=_RECIPE)
    parser.add_argument("--policies", nargs="+", default=["cache_aware", "round_robin"])
    parser.add_argument("--chat", default=STARTER_MODELS["chat"], metavar="SOURCE")
    parser.add_argument("--conversations", type=int, default=12)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument(
        "--seed", type=int, default=Random().randrange(10**6), help="picks the texts"
    )
    return parser.parse_args()


async def compare_policies(arguments, corral):
    for policy in arguments.policies:
        print(f"{policy}, seed {arguments.seed}:")
        router = [*arguments.router, *arguments.router_flags, "--policy", policy]
        random = Random(arguments.seed)
        conversations = draw_conversations(random, arguments.conversations, arguments.turns)
        async with running_fleet(router, corral) as fleet:
            await report_caching(fleet, conversations)
            await report_refusals(fleet)
            await report_kill(fleet, conversations)


def main(arguments):
    gguf = servers.gguf_of(arguments.chat, load_settings([], {}, None).home)
    half_the_cores = max(1, psutil.cpu_count(logical=False) // 2)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "corral.toml")
        config.write_text(f"[models.chat]\nn_threads = {half_the_cores}\n")
        corral = [*servers.corral_command(f"chat={gguf}"), "--config", config]
        asyncio.run(compare_policies(arguments, corral))


main(parse_arguments())
