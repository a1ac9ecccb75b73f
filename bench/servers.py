"""Starting each server on the same model file."""

import asyncio
import socket
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import aiohttp

_PEER_MODES = {"chat": [], "embed": ["--embeddings"], "rerank": ["--reranking"]}
"""llama-server serves no encoder without these."""
_EXIT_SECONDS = 15
_CORRAL = Path(sys.executable).with_name("corral")


def gguf_of(source, home):
    """The GGUF file that corral would serve for `source`."""
    command = [sys.executable, "-m", "corral.store", source, home]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        sys.exit(result.stdout.strip())
    return result.stdout.strip()


def corral_command(gguf):
    return [_CORRAL, "serve", gguf]


@contextmanager
def configured_corral(gguf, settings):
    """The command for a model with these lines in its table. Without any, it has no flags."""
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        print(f'[models.model]\nsource = "{gguf}"\n{settings}', file=config, flush=True)
        yield corral_command(f"--config={config.name}" if settings else gguf)


@contextmanager
def corral_with_pulled(gguf, pulled):
    """The command with no flags, on a store that holds one other model or none."""
    with tempfile.TemporaryDirectory() as home:
        start = ["env", f"CORRAL_HOME={home}", _CORRAL]
        if pulled:
            subprocess.run([*start, "pull", pulled], stdout=subprocess.DEVNULL, check=True)
        yield [*start, "serve", gguf]


def peer_command(peer, gguf, model):
    return [peer, "--model", gguf, *_PEER_MODES[model]]


@asynccontextmanager
async def running(command, *, force_close=False):
    """An HTTP session with a fresh server, once that is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        process = await asyncio.create_subprocess_exec(
            *command, "--port", str(port), stdout=log, stderr=log
        )
        try:
            async with aiohttp.ClientSession(
                f"http://127.0.0.1:{port}",
                connector=aiohttp.TCPConnector(limit=0, force_close=force_close),
                raise_for_status=True,
                timeout=aiohttp.ClientTimeout(),
            ) as session:
                while not await _healthy(session):
                    if process.returncode is not None:
                        log.seek(0)
                        raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()}")
                    await asyncio.sleep(0.1)
                yield session
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
            except TimeoutError:  # ik_llama.cpp sometimes hangs on its way out.
                process.kill()
                await process.wait()


async def _healthy(session):
    try:
        async with session.get("/health"):
            return True
    except aiohttp.ClientError:
        return False
