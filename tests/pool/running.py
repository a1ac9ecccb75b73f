"""A pool of tiny models in the test's own process."""

import asyncio
from contextlib import asynccontextmanager

from corral.config.settings import load_settings
from corral.pool.pool import Pool
from corral.pool.worker import WorkerProcess
from corral.protocol import Generate, Sampling
from corral.protocol.reports import Accepted
from corral.protocol.values import Sliding
from tests.support import share_kernels
from tests.teams import toml
from tests.tiny_models import write_model


def settings_of(folder, models, **top):
    tables = {name: {"source": "llama.gguf", **table} for name, table in models.items()}
    (config := folder / "corral.toml").write_text(
        toml({"ctx_size": 64, "parallel": 1, "models": tables} | top)
    )
    return load_settings([], {"home": folder / "home"}, config, {})


@asynccontextmanager
async def running_pool(folder, models, **top):
    write_model(folder, "llama")
    share_kernels(folder / "home")
    pool = Pool(settings_of(folder, models, **top))
    try:
        async with asyncio.timeout(120):
            await pool.start()
            yield pool
    finally:
        await pool.stop()


async def reconfigure(pool, models, **top):
    settings = settings_of(pool.settings.home.parent, models, **top)
    pool.configure(settings, await pool.prepare(settings))


async def begin_endless(instance, caller=""):
    job = Generate([[5]], Sampling(ignore_eos=True), sliding=Sliding(0, 0, 0), caller=caller)
    await (replies := await instance.submit(job)).next(Accepted)
    return replies


def note_loads(monkeypatch, before_each=lambda _: None):
    """Returns the list to which each worker's load command is added."""
    specs, start = [], WorkerProcess.start

    async def noting(worker, spec, *more):
        specs.append(spec)
        before_each(spec)
        await start(worker, spec, *more)

    monkeypatch.setattr(WorkerProcess, "start", noting)
    return specs
