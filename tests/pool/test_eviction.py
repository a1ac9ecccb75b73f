"""What a load evicts, with real workers and made-up figures for the free memory."""

import asyncio
from contextlib import asynccontextmanager

import msgspec
import psutil
import pytest

from corral import system
from corral.config.settings import load_settings
from corral.errors import Unavailable
from corral.pool import children
from corral.pool.eviction import Needs
from corral.pool.pool import Pool
from corral.pool.worker import WorkerProcess
from corral.protocol import Device, Memory
from tests.support import freeze, share_kernels
from tests.tiny_models import write_model

pytestmark = pytest.mark.thorough


@pytest.fixture
def with_idle_a(tmp_path):
    """A pool that has loaded `a`, and has not loaded `b`."""
    table = f'source = "{write_model(tmp_path, "llama")}"\nload_on_startup = false\nn_threads = 1'

    @asynccontextmanager
    async def with_idle_a(settings_of_b="", *, a_on_gpu=False, max_loaded=None):
        config = tmp_path / "corral.toml"
        # Tables that load alike would share a worker, so `a` has a batch size of its own.
        config.write_text(
            f"[models.a]\n{table}\nn_batch = 64\n[models.b]\n{table}\n{settings_of_b}"
        )
        flags = {"home": tmp_path, "max_loaded": max_loaded, "ctx_size": 64, "parallel": 1}
        pool = Pool(load_settings([], flags, config, {}))
        try:
            async with asyncio.timeout(60):
                await pool.start()
                a, b = pool.instances
                await a.load()
                a.last_facts = msgspec.structs.replace(a.last_facts, gpu_layers=int(a_on_gpu))
                yield pool, a, b
        finally:
            await pool.stop()

    return with_idle_a


def list_a_full_gpu(monkeypatch, kind="gpu", meanwhile=lambda: None):
    async def list_devices(_):
        meanwhile()
        return [Device("GPU0", "", "CUDA", kind, total_memory=2**33, free_memory=0)]

    monkeypatch.setattr(children, "list_devices", list_devices)


@pytest.mark.parametrize(
    ("settings_of_b", "kind", "a_stays"),
    [
        ("", "gpu", False),
        ("", "igpu", False),
        ("n_gpu_layers = 0", "gpu", True),
        ('devices = ["cpu"]', "gpu", True),
    ],
)
def test_only_a_model_that_needs_a_gpu_evicts_from_it(
    with_idle_a, monkeypatch, settings_of_b, kind, a_stays
):
    async def scenario():
        async with with_idle_a(settings_of_b, a_on_gpu=True) as (_, a, b):
            list_a_full_gpu(monkeypatch, kind)
            await b.load()
            assert a.loaded == a_stays

    asyncio.run(scenario())


def test_memory_that_a_model_may_grow_into_is_not_free(with_idle_a, monkeypatch):
    async def scenario():
        async with with_idle_a() as (_, a, b):
            (worker,), needed = a.workers, (await b.summary()).least_memory
            worker.facts.memory = Memory(host=2**32)
            monkeypatch.setattr(
                system, "free_memory", lambda: 2**32 - worker.private_memory + needed - 2**20
            )
            await b.load()
            assert not a.loaded

    asyncio.run(scenario())


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_idle_model_gives_way_to_a_useful_context(with_idle_a, monkeypatch, is_pinned):
    async def scenario():
        async with with_idle_a() as (_, a, b):
            a.leases.pin(is_pinned)
            monkeypatch.setattr(Needs, "of", lambda *_: Needs(least=0, useful=2**50))
            await b.load()
            assert a.loaded == is_pinned

    asyncio.run(scenario())


def test_a_mac_whose_other_programs_fill_its_ram_still_admits_a_model(with_idle_a, monkeypatch):
    async def list_devices(_):
        return [Device("MTL0", "", "MTL", "igpu", total_memory=2**33, free_memory=2**33)]

    async def scenario():
        async with with_idle_a() as (_, a, b):
            monkeypatch.setattr(children, "list_devices", list_devices)
            monkeypatch.setattr(system, "free_memory", lambda: 2**20)
            await b.load()
            assert a.loaded

    asyncio.run(scenario())


def test_a_model_for_the_cpu_gains_nothing_from_the_gpu_memory_of_another(with_idle_a, monkeypatch):
    async def scenario():
        async with with_idle_a("n_gpu_layers = 0", a_on_gpu=True) as (_, a, b):
            a.workers[0].facts.memory = Memory(gpus=2**51)
            monkeypatch.setattr(Needs, "of", lambda *_: Needs(2**50, 2**50))
            with pytest.raises(Unavailable, match="GiB of memory, but"):
                await b.load()
            assert a.loaded

    asyncio.run(scenario())


def test_each_model_at_the_start_is_told_of_those_before_and_after_it(tmp_path, monkeypatch):
    table, told, start = f'source = "{write_model(tmp_path, "llama")}"\n', [], WorkerProcess.start
    (config := tmp_path / "corral.toml").write_text(
        f"[models.a]\n{table}[models.b]\n{table}n_threads = 1"
    )
    share_kernels(tmp_path)

    def record(worker, spec, *arguments):
        told.append(spec.neighbours)
        return start(worker, spec, *arguments)

    async def scenario():
        pool = Pool(load_settings([], {"home": tmp_path}, config, {}))
        try:
            await pool.start()
        finally:
            await pool.stop()

    monkeypatch.setattr(WorkerProcess, "start", record)
    asyncio.run(scenario())
    assert [(len(each.awaited), each.promised > 0) for each in told] == [(1, False), (0, True)]


def test_a_model_that_is_pinned_while_the_gpus_are_listed_stays(with_idle_a, monkeypatch):
    async def scenario():
        async with with_idle_a(a_on_gpu=True) as (_, a, b):
            list_a_full_gpu(monkeypatch, meanwhile=lambda: a.leases.pin(True))
            await b.load()
            assert a.loaded

    asyncio.run(scenario())


def test_a_load_waits_for_the_memory_of_a_worker_that_is_exiting(with_idle_a, monkeypatch):
    async def scenario():
        others = set(psutil.Process().children())
        async with with_idle_a() as (_, a, b):
            (worker,) = set(psutil.Process().children()) - others
            list_a_full_gpu(monkeypatch)
            monkeypatch.setattr(system, "free_memory", lambda: 0 if a.resident else 2**33)
            await b.summary()
            freeze(worker)
            unload, load = asyncio.create_task(a.unload()), asyncio.create_task(b.load())
            await asyncio.wait([load], timeout=0.1)
            worker.resume()
            await asyncio.gather(unload, load)
            assert b.loaded

    asyncio.run(scenario())


def test_a_candidate_that_turns_out_unable_gives_up_its_place(with_idle_a, monkeypatch):
    async def scenario():
        async with with_idle_a(max_loaded=1) as (pool, a, _):
            a.last_facts = msgspec.structs.replace(a.last_facts, abilities=[])
            # Its header still shows the ability.
            monkeypatch.setattr(pool.named("a"), "can", pool.named("b").can)
            assert (await pool.choose(None, "complete")).name == "b"

    asyncio.run(scenario())


def test_a_listing_of_devices_that_hangs_fails_the_load_and_frees_the_queue(
    with_idle_a, monkeypatch
):
    async def scenario():
        async with with_idle_a(a_on_gpu=True) as (_, a, b):
            monkeypatch.setattr(children, "_DEVICE_TIMEOUT_SECONDS", 0)
            with pytest.raises(Unavailable, match="Listing the devices took over"):
                await b.load()
            await a.unload()
            await b.load()

    asyncio.run(scenario())
