"""Automatic replicas. The front is shown GPUs, and the workers run on the CPU."""

import asyncio
from pathlib import Path

import pytest

from corral.errors import CorralError, Unavailable
from corral.install.gpus import Gpu
from corral.pool import layout, replication
from corral.pool.files import ModelFiles
from corral.pool.instance import Instance
from corral.pool.pool import Pool
from corral.protocol import Delta, Device
from corral.protocol.background import background_caller
from tests.pool.running import begin_endless, note_loads, reconfigure, running_pool, settings_of

pytestmark = pytest.mark.thorough

GIB = 2**30


@pytest.fixture
def gpus(monkeypatch):
    """The names of the machine's GPUs. Each is full while a replica has it."""
    names, pools, start = ["GPU0", "GPU1"], [], Pool.start

    async def list_devices(*_):
        held = {gpu for pool in pools for each in pool._residents() for gpu in gpus_of(each)}
        return [Device(n, "", "CUDA", "gpu", 24 * GIB, 0 if n in held else 24 * GIB) for n in names]

    monkeypatch.setattr(Pool, "start", lambda pool: pools.append(pool) or start(pool))
    monkeypatch.setattr(replication, "list_devices", list_devices)
    monkeypatch.setattr(replication, "find_gpus", lambda: [Gpu("NVIDIA", n) for n in names])
    monkeypatch.setattr(layout.Share, "apply_to", lambda *_: None)
    return names


def gpus_of(instance):
    return [gpu for each in instance.replicas if each.worker for gpu in each.share.devices]


async def load_a_pulled_model(beside, caller=""):
    settings = beside.context.settings.for_stored(beside.settings.source)
    pulled = Instance("pulled", settings, beside.context, beside.files)
    try:
        await pulled.load(caller)
    finally:
        await pulled.close(CorralError("The test is over."))


def test_they_fill_idle_gpus_and_give_way_to_another_model_but_not_to_a_batch(tmp_path, gpus):
    async def scenario():
        async with running_pool(tmp_path, {"chat": {}, "brief": {"system": "Be brief."}}) as pool:
            chat = pool.named("brief").instance
            assert gpus_of(chat) == gpus
            running = await begin_endless(chat)
            with pytest.raises(Unavailable, match="A batch is waiting"):
                await load_a_pulled_model(chat, background_caller(""))
            assert gpus_of(chat) == gpus

            await load_a_pulled_model(chat)
            assert (gpus_of(chat), chat.last_facts.parallel) == (["GPU0", "GPU2"], 2)
            assert not (await running.next(Delta)).finish
            assert not running.over

    gpus.append("GPU2")
    asyncio.run(scenario())


def test_a_load_that_is_refused_takes_none_and_a_reload_gets_them_all_again(tmp_path, gpus):
    async def scenario():
        async with running_pool(tmp_path, {"chat": {}}, max_loaded=1) as pool:
            with pytest.raises(Unavailable, match="max_loaded is 1"):
                await load_a_pulled_model(old := pool.named("chat").instance)
            assert gpus_of(old) == gpus

            await reconfigure(pool, {"chat": {"ctx_size": 128}}, max_loaded=1)
            assert await pool.try_load("chat") is None
            assert (gpus_of(old), gpus_of(pool.named("chat").instance)) == ([], gpus)

    asyncio.run(scenario())


@pytest.mark.usefixtures("gpus")
def test_they_give_way_to_a_model_that_was_asked_for_while_they_loaded(tmp_path, monkeypatch):
    async def scenario():
        async with running_pool(tmp_path, {"chat": {"load_on_startup": False}}) as pool:
            chat, first_began = pool.named("chat").instance, asyncio.Event()
            note_loads(monkeypatch, lambda _: first_began.set())
            loading = asyncio.create_task(chat.load())
            await first_began.wait()
            await asyncio.gather(load_a_pulled_model(chat), loading)
            assert len(gpus_of(chat)) == 1

    asyncio.run(scenario())


@pytest.mark.usefixtures("gpus")
def test_a_piper_voice_has_no_use_for_a_gpu(tmp_path):
    async def scenario():
        (tmp_path / "llama.gguf").touch()
        pool = Pool(settings_of(tmp_path, {"voice": {"replicas": 2}}))
        (voice := pool.named("voice").instance).files = ModelFiles(Path("voice.onnx"))
        shares = await replication.choose_shares(voice, summary=None)
        await pool.stop()
        return [(share.devices, share.n_threads > 0) for share in shares]

    assert asyncio.run(scenario()) == [((), True)] * 2
