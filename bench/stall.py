"""The longest gap between tokens when a 4,000-token prompt arrives beside 16 streams."""

import argparse
import asyncio
import shlex
from contextlib import suppress

from bench import servers
from bench.client import Client
from bench.texts import Texts
from corral.config.settings import STARTER_MODELS, load_settings

_STREAMS = 16
_PEER_FLAGS = "-np 17 -kvu"
"""With its default four slots, twelve of the streams would not be running."""


async def longest_gap(command):
    async with servers.running(command) as session:
        texts, streams, reader = Texts(0), Client(session), Client(session)
        chats = [streams.chat([texts.question()], 2000) for _ in range(_STREAMS)]
        running = asyncio.gather(*chats)
        while len(streams.measurement.waits) < _STREAMS:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        streams.measurement.gaps.clear()
        await reader.chat([{"role": "user", "content": texts.passage(3000, 3000)}], 2)
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        return max(streams.measurement.gaps), reader.measurement.waits[0]


async def main():
    parser = argparse.ArgumentParser(prog="python -m bench.stall", description=__doc__)
    parser.add_argument("--peer", required=True, help="the llama-server program")
    parser.add_argument("--peer-flags", type=shlex.split, default=_PEER_FLAGS, help=_PEER_FLAGS)
    arguments = parser.parse_args()
    gguf = servers.gguf_of(STARTER_MODELS["chat"], load_settings([], {}, None).home)
    peer = servers.peer_command(arguments.peer, gguf, "chat") + arguments.peer_flags
    for name, command in (("corral", servers.corral_command(gguf)), ("llama-server", peer)):
        gap, wait = await longest_gap(command)
        print(f"{name}: longest gap {gap:.2f} s; the long prompt's first token after {wait:.1f} s")


asyncio.run(main())
