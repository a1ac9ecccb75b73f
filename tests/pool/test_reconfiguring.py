"""New settings and new files, where they meet replicas, batches and keys."""

import asyncio
import shutil

import pytest

from corral.errors import ModelError
from corral.protocol.background import background_caller
from tests.pool.running import begin_endless, note_loads, reconfigure, running_pool

pytestmark = pytest.mark.thorough

BATCH = background_caller("ann")
LAZY = {"load_on_startup": False}


def test_a_load_fails_if_one_of_the_replicas_that_it_asks_for_does(tmp_path, monkeypatch):
    def only_the_first(spec):
        if spec is not specs[0]:
            raise ModelError("Its GPU is full.")

    async def scenario():
        async with running_pool(tmp_path, {"chat": LAZY}) as pool:
            await reconfigure(pool, {"chat": {"replicas": 2}})
            return await pool.try_load("chat")

    specs = note_loads(monkeypatch, only_the_first)
    assert asyncio.run(scenario()).code == "model_load_failed"


def test_a_removed_model_is_reported_only_to_those_who_might_use_it(tmp_path):
    async def names_in(changes):
        return [name async for name, _ in changes]

    async def scenario():
        async with running_pool(tmp_path, {"chat": LAZY, "secret": {"n_batch": 32}}) as pool:
            filters = (lambda _: True, lambda model: model.name == "chat")
            streams = asyncio.gather(*(names_in(pool.changes(allows)) for allows in filters))
            secret = pool.named("secret").instance
            await asyncio.sleep(0)  # The streams begin.
            await reconfigure(pool, {"chat": LAZY})
            await secret.context.notifier.wait_until(lambda: not secret.resident)
        return await streams

    assert asyncio.run(scenario()) == [["chat", "secret", "secret"], ["chat"]]


def test_new_files_drain_a_model_so_that_batches_make_way(tmp_path):
    async def scenario():
        async with running_pool(tmp_path, {"chat": {}}, drain_timeout=600) as pool:
            line = await begin_endless(chat := pool.named("chat").instance, BATCH)
            assert (chat.workers[0].open_sequences, chat.workers[0].interactive_sequences) == (1, 0)
            shutil.move(shutil.copy(chat.files.path, tmp_path / "new"), chat.files.path)
            waiting = asyncio.create_task(pool.choose("chat"))
            while not chat.leases.is_draining:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            line.cancel(ModelError("The batch has made way."))
            assert (await waiting).instance.current_facts

    asyncio.run(scenario())


def test_a_batch_is_in_the_way_of_a_restart_but_not_of_a_removal(tmp_path):
    async def scenario():
        async with running_pool(tmp_path, {"chat": {}}) as pool:
            await begin_endless(pool.named("chat").instance, BATCH)
            assert not pool.is_waiting_for(BATCH)
            await reconfigure(pool, {"chat": {"ctx_size": 128}})
            assert (pool.is_waiting_for(BATCH), pool.is_waiting_for("ann")) == (True, False)
            await reconfigure(pool, {"other": LAZY})
            assert not pool.is_waiting_for(BATCH)

    asyncio.run(scenario())


def test_the_models_of_one_reload_leave_each_other_room_until_they_load_or_fail(
    tmp_path, monkeypatch
):
    async def scenario():
        async with running_pool(tmp_path, {"chat": LAZY}) as pool:
            models = {"a": {"n_batch": 32}, "b": {"n_batch": 64}}
            await reconfigure(pool, models | {"many": {"replicas": 64, "kv_size": 2**24}})
            assert (await pool.try_load("many")).code == "insufficient_memory"
            assert await asyncio.gather(*map(pool.try_load, "ab")) == [None, None]

    specs = note_loads(monkeypatch)
    asyncio.run(scenario())
    assert [len(spec.neighbours.awaited) for spec in specs] == [1, 0]
