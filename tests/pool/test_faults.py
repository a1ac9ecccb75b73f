"""Workers that die or hang, and a server that is told to stop."""

import asyncio
import itertools
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from corral.pool.watchdog import Watchdog
from tests.support import freeze, serve, wait_for
from tests.tiny_server import (
    ENDLESS,
    LAZY,
    ask,
    cards,
    loaded,
    serve_tiny,
    states,
    streaming,
    with_faults,
)

CHAT = {"messages": [{"role": "user", "content": "a"}]}
NEVER_ENDS = {"parallel": 8, "ignore_eos": True, "ctx_shift": True}
DIALECTS = {
    "/v1/chat/completions": (CHAT, '"code":"worker_stopped"'),
    "/v1/completions": (ENDLESS, '"code":"worker_stopped"'),
    "/v1/responses": ({"input": "a", "store": False}, '"type":"response.failed"'),
    "/v1/messages": (CHAT | {"max_tokens": 10**6}, '{"type":"error"'),
    "/api/chat": (CHAT, '{"error":"The worker of'),
    "/completion": ({"prompt": "a"}, '"code":"worker_stopped"'),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(folder):
    models = {"other": {}, "single": LAZY | {"parallel": 1}, "wide": LAZY | NEVER_ENDS}
    with serve_tiny(
        folder, models=models, top="hang_timeout = 2", env=with_faults(folder)
    ) as server:
        yield server


def fresh_worker(server, model):
    server.post("/models/unload", model=model)
    before = set(server.workers)
    server.post("/models/load", model=model)
    (worker,) = set(server.workers) - before
    return worker


def test_a_killed_worker_ends_each_dialects_stream_with_its_error(server):
    worker = fresh_worker(server, "wide")

    def last_line(path):
        with streaming(server, "wide", path, DIALECTS[path][0]) as lines:
            return [line for line in lines if line != "data: [DONE]"][-1]

    with ThreadPoolExecutor(len(DIALECTS) + 1) as clients:
        whole = clients.submit(server.refusal, "/v1/completions", 503, model="wide", **ENDLESS)
        endings = clients.map(last_line, DIALECTS)
        wait_for(lambda: states(server, "wide") == ["generating"] * (len(DIALECTS) + 1))
        worker.kill()
        for line, (_, expected) in zip(endings, DIALECTS.values(), strict=True):
            assert expected in line
        assert "was killed by signal 9" in whole.result()["message"]


def test_queued_jobs_are_served_by_the_replacement(server):
    worker = fresh_worker(server, "single")
    expected = ask(server, "single", temperature=0)["choices"]
    with streaming(server, "single") as lines, ThreadPoolExecutor() as clients:
        queued = [clients.submit(ask, server, "single", temperature=0) for _ in range(3)]
        wait_for(lambda: states(server, "single") == ["generating", "queued", "queued", "queued"])
        worker.kill()
        assert "worker_stopped" in list(lines)[-1]
        assert [each.result()["choices"] for each in queued] == [expected] * 3


@pytest.mark.parametrize("fault", ["deadlock", "stopped"])
def test_a_hung_worker_is_killed_and_holds_up_no_other(server, folder, fault):
    worker = fresh_worker(server, "single")
    with streaming(server, "single") as lines:
        if fault == "stopped":
            freeze(worker)
        else:
            give_order(folder, worker, fault)
        ask(server, "other", n=4)
        assert worker.is_running()
        assert "did nothing for 2 s and was killed" in list(lines)[-1]
    assert "other" in loaded(server)


def give_order(folder, worker, fault):
    (folder / "order").write_text(fault)
    order = (folder / "order").rename(folder / str(worker.pid))
    wait_for(lambda: not order.exists())


def test_a_long_step_is_no_hang(server, folder):
    worker = fresh_worker(server, "single")
    with streaming(server, "single"):
        give_order(folder, worker, "3")
        assert states(server, "single") == ["generating"]
        wait_for(lambda: not server.slots("single")["silent_seconds"])
    assert worker.is_running()


def test_a_step_that_never_ends_is_a_hang(monkeypatch):
    async def verdict():
        killed = asyncio.Future()
        Watchdog(os.getpid(), 0.01, ping=lambda: True, kill=killed.set_result).watch()
        return await killed

    seconds = itertools.count()
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (next(seconds), 0, 0, 0))
    assert asyncio.run(verdict()) == "spent 0.2 s on one step"


def test_a_crash_loop_backs_off_and_recovers(server):
    first = fresh_worker(server, "single")
    others = set(server.workers) - {first}
    for _ in range(3):
        ask(server, "single")
        (worker,) = set(server.workers) - others
        worker.kill()
        wait_for(lambda: cards(server)["single"]["status"].get("failed"))
    refusal = server.refusal("/v1/completions", 503, model="single", prompt="a")
    assert "has failed 3 times in a row" in refusal["message"]
    assert set(server.workers) == others
    body = {"model": "single", "prompt": "a", "max_tokens": 1}
    wait_for(lambda: server.http.post("/v1/completions", json=body).is_success)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5000], "truncated or damaged"),
        (lambda _: b"PK", "is not a GGUF file"),
        (
            lambda data: data.replace(
                b"block_count\4\0\0\0\6\0\0\0", b"block_count\4\0\0\0\6\0\0\x7f"
            ),
            "layers.",
        ),
    ],
)
def test_a_bad_file_fails_its_own_requests_in_one_line(server, folder, damage, message):
    server.post("/models/unload", model="wide")
    path = folder / "wide" / "llama.gguf"
    sound = path.rename(folder / "sound")
    path.write_bytes(damage(sound.read_bytes()))
    try:
        refused = server.refusal("/models/load", 503, model="wide")["message"]
        assert message in refused
        assert server.log.count(message) == 1
        shown = server.http.post("/api/show", json={"model": "wide"}).text
        info = server.http.get("/models/info", params={"model": "wide"}).text
        assert str(folder) not in refused + shown + info + str(cards(server))
        assert str(path) in server.log
        assert "Traceback" not in server.log
        ask(server, "other")
    finally:
        sound.replace(path)


def test_health_fails_in_a_crash_loop_and_comes_back_with_no_request(tmp_path):
    def health():
        return server.http.get("/health").status_code

    with serve_tiny(tmp_path, models=["a", "b"]) as server:
        for name in "ab":
            assert health() == 200
            (tmp_path / name / "llama.gguf").rename(tmp_path / name / "away")
            for _ in range(3):
                server.refusal("/v1/completions", 503, model=name, prompt="a")
        assert health() == 503
        server.refusal("/models/load", 503, model="a")
        assert health() == 503

        (tmp_path / "b" / "away").rename(tmp_path / "b" / "llama.gguf")
        wait_for(lambda: server.workers)
        wait_for(lambda: health() == 200)
        assert loaded(server) == {"b"}


def test_sigterm_lets_requests_finish_until_the_deadline(tmp_path):
    with (
        serve_tiny(
            tmp_path, models=["m"], top="drain_timeout = 2", env=with_faults(tmp_path)
        ) as server,
        server.http.stream("GET", "/models/sse"),
        server.hanging("/v1/completions", **ENDLESS, stream=True, logprobs=20),
        streaming(server, "m") as endless,
    ):
        (worker,) = server.workers
        with streaming(server, "m", body=ENDLESS | {"max_tokens": 100}) as finite:
            give_order(tmp_path, worker, "0.3")
            server.process.terminate()
            assert list(finite)[-1] == "data: [DONE]"
        assert "shutting_down" in list(endless)[-1]
        assert server.process.wait() == 0
        assert "Traceback" not in server.log


def test_a_killed_front_leaves_no_download_running(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        env = hub | {"HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "600"}
        with serve("org/slow", wait=False, env=env) as server, silent_hub.accept()[0] as download:
            server.process.kill()
            download.settimeout(10)
            while download.recv(1 << 16):
                pass
