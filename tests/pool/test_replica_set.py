"""Several real workers behind one name."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from tests.engine.probing import cached, complete, random_tokens
from tests.pool.running import note_loads, running_pool
from tests.rpc_devices import GIB, rpc_devices
from tests.support import wait_for
from tests.tiny_server import LAZY, loaded, serve_tiny, streaming

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    folder, sizes = tmp_path_factory.mktemp("replicas"), {"parallel": 8, "kv_size": 8192}
    with serve_tiny(folder, "--cache-disk", "64MiB", replicas=2, cpu_mask=cores, **sizes) as server:
        yield server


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
    assert "chat (replica 2 of 2): unloaded" in server.log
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
    specs = note_loads(monkeypatch)

    async def scenario():
        async with running_pool(tmp_path, {"chat": {"replicas": 2}}):
            return [[(m.devices, m.generates) for m in each.neighbours.awaited] for each in specs]

    assert asyncio.run(scenario()) == [[(["CPU"], True)], []]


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
