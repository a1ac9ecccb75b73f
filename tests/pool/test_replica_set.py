"""Several real workers behind one name."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from corral.config.settings import load_settings
from corral.errors import CorralError
from corral.install.gpus import Gpu
from corral.pool import layout, replication
from corral.pool.instance import Instance
from corral.pool.pool import Pool
from corral.pool.worker import WorkerProcess
from corral.protocol import Delta, Device, Generate, Sampling
from corral.protocol.reports import Accepted
from corral.protocol.values import Sliding
from tests.engine.probing import cached, complete, random_tokens
from tests.rpc_devices import GIB, rpc_devices
from tests.support import share_kernels, wait_for
from tests.tiny_models import write_model
from tests.tiny_server import LAZY, loaded, serve_tiny, streaming

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    folder, sizes = tmp_path_factory.mktemp("replicas"), {"parallel": 8, "kv_size": 8192}
    with serve_tiny(folder, "--cache-disk", "64MiB", replicas=2, cpu_mask=cores, **sizes) as server:
        yield server


async def while_running(pool, scenario):
    try:
        await pool.start()
        await scenario
    finally:
        await pool.stop()


def manage(server, action, label, **body):
    return server.http.post(f"/slots/{label}?action={action}", json=body)


def test_each_has_its_own_core_and_they_are_reported_as_one_model(server):
    (first,), (second,) = (worker.cpu_affinity() for worker in server.workers)
    assert first != second
    assert "chat (replica 2 of 2): " in server.log
    with streaming(server, "chat"), streaming(server, "chat"):
        (status,) = server.http.get("/status").json()["models"]
        metrics = server.http.get("/metrics").text
    assert (status["n_parallel"], status["kv"]["size"], status["active_slots"]) == (16, 16384, 2)
    assert 'corral_running_sequences{model="chat"} 2.0' in metrics
    assert 'corral_kv_size_tokens{model="chat"} 16384.0' in metrics


def test_conversations_stay_on_their_replica(server):
    def converse(seed):
        """Only the replica that served a turn has all of that turn's prompt in its cache."""
        messages, reused, earlier = [{"role": "system", "content": "Be brief."}], [], 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{seed} {turn} " * 8})
            reply = server.post("/v1/chat/completions", messages=messages, max_tokens=8)
            messages.append({"role": "assistant", "content": "Yes."})
            reused.append(cached(reply) >= earlier - 1)
            earlier = reply["usage"]["prompt_tokens"]
        return all(reused)

    with ThreadPoolExecutor(4) as clients:
        assert sum(clients.map(converse, range(20))) >= 18


def test_a_state_is_saved_from_its_replica_and_restored_and_erased_on_all(server):
    prompts = [random_tokens(size, seed=size) for size in (40, 50, 60)]
    for prompt in prompts:  # They alternate between the replicas, under one label.
        complete(server, "chat", prompt, 1, id_slot=3)
        assert manage(server, "save", 3, filename="notes").json()["n_saved"] == len(prompt)

    def reused_by_each(tail):
        asked = (complete(server, "chat", prompts[-1] + [tail + n] * 20, 1) for n in range(3))
        return [cached(reply) >= 60 for reply in asked]

    assert manage(server, "erase", 3).json()["n_erased"] == 60
    assert manage(server, "save", 3, filename="none").status_code == 400
    assert manage(server, "restore", 3, filename="notes").json()["n_restored"] == 60
    assert reused_by_each(300) == [True] * 3
    assert manage(server, "restore", 3, filename="absent").status_code == 400


def test_a_dead_replica_loses_only_its_own_requests_and_comes_back(server):
    def ending(lines):
        chunks = (json.loads(line.removeprefix("data: ")) for line in lines)
        return next((chunk["error"]["code"] for chunk in chunks if "error" in chunk), None)

    wait_for(lambda: not server.slots()["requests"])
    doomed, survivor = server.workers
    with streaming(server, "chat") as one, streaming(server, "chat") as other:
        doomed.kill()
        wait_for(lambda: server.slots()["active_slots"] == 1)
        generated = server.slots()["requests"][0]["tokens_generated"]
        assert loaded(server) == {"chat"}
        complete(server, "chat", random_tokens(8), 2)
        with ThreadPoolExecutor(2) as readers:
            ends = readers.map(lambda lines: ending(islice(lines, generated + 2000)), (one, other))
            assert set(ends) == {None, "worker_stopped"}
    wait_for(lambda: complete(server, "chat", [300], 1) and server.log.count("of 2): ") == 3)
    assert survivor in server.workers
    assert len(server.workers) == 2


def test_an_unload_stops_all_and_the_next_request_starts_all(server):
    server.post("/models/unload", model="chat")
    assert server.workers == []
    complete(server, "chat", [300], 1)
    assert len(server.workers) == 2


def test_replicas_count_as_one_model_and_are_evicted_together(tmp_path):
    models = {"chat": LAZY | {"replicas": 2}, "other": LAZY, "many": LAZY | {"replicas": 64}}
    mask = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    with serve_tiny(
        tmp_path, "--max-loaded", 1, models=models, ctx_size=64, cpu_mask=mask
    ) as server:
        for name, workers in (("chat", 2), ("other", 1)):
            complete(server, name, [300], 1)
            assert (loaded(server), len(server.workers)) == ({name}, workers)
        error = server.refusal("/v1/completions", 503, model="many", prompt="a")
        assert "64 replicas need a core each" in error["message"]


def test_replicas_on_the_cpu_leave_each_other_room(tmp_path, monkeypatch):
    awaited, start = [], WorkerProcess.start

    async def note_neighbours(worker, spec, *more):
        awaited.append([(each.devices, each.generates) for each in spec.neighbours.awaited])
        await start(worker, spec, *more)

    monkeypatch.setattr(WorkerProcess, "start", note_neighbours)
    (config := tmp_path / "corral.toml").write_text("[models.llama]\nreplicas = 2")
    share_kernels(tmp_path / "home")
    flags = {"home": tmp_path / "home", "ctx_size": 64}
    pool = Pool(load_settings([str(write_model(tmp_path, "llama"))], flags, config, {}))
    asyncio.run(while_running(pool, asyncio.sleep(0)))
    assert awaited == [[(["CPU"], True)], []]


def test_two_replicas_on_two_rpc_devices_answer_as_a_lone_cpu_does(tmp_path):
    with rpc_devices(GIB, GIB) as addresses:
        models = {"alone": {}, "pair": {"replicas": 2, "rpc": addresses}}
        with serve_tiny(tmp_path, models=models, ctx_size=256, parallel=2) as server:
            assert server.log.count("of 2): chat, complete, decide on RPC0 (") == 2, server.log
            for seed in range(4):  # New prompts alternate between the replicas.
                alone, pair = (
                    complete(server, name, random_tokens(30, seed), 16, temperature=0)["choices"][0]
                    for name in models
                )
                assert pair["tokens"] == alone["tokens"]
            assert server.slots("pair")["totals"]["generated_tokens"] == 64


def test_automatic_replicas_fill_idle_gpus_and_give_way_to_another_model(tmp_path, monkeypatch):
    """The front is shown three GPUs, each of them full while a replica has it."""

    async def list_devices(*_):
        held = {each.share.devices[0] for each in first.replicas if each.worker}
        free = {name: 0 if name in held else 24 * GIB for name in ("GPU0", "GPU1", "GPU2")}
        return [Device(name, "", "CUDA", "gpu", 24 * GIB, free[name]) for name in free]

    monkeypatch.setattr(replication, "list_devices", list_devices)
    monkeypatch.setattr(replication, "find_gpus", lambda: [Gpu("NVIDIA", "")] * 3)
    monkeypatch.setattr(layout.Share, "apply_to", lambda *_: None)
    source = str(write_model(tmp_path, "llama"))
    share_kernels(tmp_path / "home")
    flags = {"home": tmp_path / "home", "ctx_size": 64, "parallel": 1}
    pool = Pool(settings := load_settings([source], flags, None, {}))
    first = pool.named("llama").instance

    async def scenario():
        async with asyncio.timeout(120):
            assert [each.share.devices for each in first.replicas] == [["GPU0"], ["GPU1"], ["GPU2"]]
            endless = Generate([[5]], Sampling(ignore_eos=True), sliding=Sliding(0, 0, 0))
            await (running := await first.submit(endless)).next(Accepted)

            pulled = Instance("pulled", settings.for_stored(source), first.context, first.files)
            try:
                await pulled.load()
            finally:
                await pulled.close(CorralError("The test is over."))
            assert [each.share.devices for each in first.replicas] == [["GPU0"], ["GPU2"]]
            assert (len(first.workers), first.last_facts.parallel) == (2, 2)
            assert not (await running.next(Delta)).finish
            assert not running.over

    asyncio.run(while_running(pool, scenario()))
