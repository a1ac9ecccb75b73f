"""Requests and unloads that arrive while a replica is between two states."""

import asyncio
from contextlib import asynccontextmanager

import psutil
import pytest

from corral.config.settings import load_settings
from corral.errors import Unavailable
from corral.pool import backoff
from corral.pool.pool import Pool
from corral.protocol import ReportStatus, Status
from tests.support import freeze
from tests.tiny_models import write_model

pytestmark = pytest.mark.thorough


@pytest.fixture
def started(tmp_path):
    source = str(write_model(tmp_path, "llama"))
    flags = {"home": tmp_path, "ctx_size": 64, "parallel": 1, "drain_timeout": 0}

    @asynccontextmanager
    async def started():
        others = set(psutil.Process().children())
        pool = Pool(load_settings([source], flags, None, {}))
        try:
            async with asyncio.timeout(60):
                await pool.start()
                yield pool, pool.named("llama").instance, set(psutil.Process().children()) - others
        finally:
            await pool.stop()
        assert set(psutil.Process().children()) == others

    return started


async def until_phase(changes, phase):
    async for _, status in changes:
        if status.phase == phase:
            return status
    return None


def test_a_request_that_arrives_while_a_worker_exits_gets_a_new_one(started):
    async def scenario():
        async with started() as (_, model, (old,)):
            leaving = asyncio.create_task(model.unload_if_idle())
            await asyncio.sleep(0)
            assert (model.loaded, model.resident) == (False, True)
            assert [await model.lease_worker()] == model.workers
            assert leaving.done()
            assert not old.is_running()

    asyncio.run(scenario())


def test_an_unload_cancels_a_load_and_ends_its_requests(started):
    async def scenario():
        async with started() as (_, model, _):
            await model.unload()
            request = asyncio.create_task(model.lease_worker())
            await asyncio.sleep(0)
            assert model.status.phase == "loading"
            await model.unload()
            with pytest.raises(Unavailable, match="was unloaded before"):
                await request
            assert (model.status.phase, model.status.error) == ("unloaded", None)
            await asyncio.sleep(0)  # A task's lease is released by a callback after its end.
            assert not model.leases.busy

    asyncio.run(scenario())


def test_a_restart_keeps_its_place_until_an_unload_ends_its_jobs(started):
    async def scenario():
        async with started() as (pool, model, (worker,)):
            freeze(worker)
            job = await model.submit(ReportStatus())
            worker.kill()
            changes = pool.changes()
            assert "killed by signal 9" in (await until_phase(changes, "unloaded")).error
            await until_phase(changes, "loading")
            assert (model.loaded, model.resident) == (False, True)
            await model.unload()
            with pytest.raises(Unavailable, match="was unloaded before"):
                await job.last(Status)
            assert not model.resident

    asyncio.run(scenario())


@pytest.mark.parametrize(("healthy_after", "looping"), [(0, False), (3600, True)])
def test_a_healthy_run_clears_failures_even_without_a_crash(
    started, monkeypatch, healthy_after, looping
):
    async def scenario():
        async with started() as (_, model, _):
            monkeypatch.setattr(backoff, "_HEALTHY_AFTER_SECONDS", healthy_after)
            (replica,) = model.replicas
            replica.backoff.record_failure()
            replica.backoff.record_failure()
            await model.unload()
            replica.backoff.record_failure()
            assert model.in_crash_loop == looping

    asyncio.run(scenario())
