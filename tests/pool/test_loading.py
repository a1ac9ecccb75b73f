"""Which models are in memory, and when."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import ollama
import psutil
import pytest

from corral.api.admin.models import MOST_FOLLOWERS
from tests.store import tiny
from tests.store.pulling import pull
from tests.support import wait_for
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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pool")


@pytest.fixture(scope="module")
def hub():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def running(folder, hub):
    top = "max_loaded = 3\ndrain_timeout = 0.2\nadmin_key = 'admin'"
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
    models = {"first": {}, "a": LAZY | {"parallel": 2}, "b": LAZY, "c": LAZY}
    with serve_tiny(folder, models=models, top=top, env=env) as server:
        server.http.headers["authorization"] = "Bearer admin"
        yield server


@pytest.fixture
def server(running):
    """With room for two models beside the first, which is pinned."""
    yield running
    for name in loaded(running) - {"first"}:
        running.post("/models/unload", model=name)


def test_a_model_that_comes_to_the_store_loads_once_on_first_use(server, folder):
    pull(folder, tiny.QWEN2.write(folder / "newcomer"))
    card = server.openai.models.retrieve("newcomer")
    assert card.status == "unloaded"
    assert "newcomer:latest" in [
        tag["name"] for tag in server.http.get("/api/tags").json()["models"]
    ]
    shown = server.post("/api/show", model="newcomer:latest")
    assert server.slots("newcomer")["n_parallel"] == 0
    assert loaded(server) == {"first"}

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(lambda _: ask(server, "newcomer"), range(8)))
    assert (len(server.workers), server.log.count("newcomer: ")) == (2, 1)
    assert server.openai.models.retrieve("newcomer").capabilities == card.capabilities
    assert server.post("/api/show", model="newcomer") == shown
    assert server.post("/api/show", model="", name="newcomer", system="", template="") == shown


@pytest.mark.parametrize("path", ["/v1/completions", "/models/load"])
def test_a_request_neither_downloads_nor_names_a_path(server, folder, hub, path):
    for name in ("org/absent", "hf.co/org/absent", str(folder / "a/llama.gguf"), str(folder), ".."):
        assert server.refusal(path, 404, model=name, prompt="a")["code"] == "model_not_found"
    with pytest.raises(BlockingIOError):
        hub.accept()


def test_the_least_recently_used_idle_model_leaves(server):
    for name in "abac":
        ask(server, name)
    assert loaded(server) == {"first", "a", "c"}
    with streaming(server, "a"):
        ask(server, "c")
        ask(server, "b")
        assert loaded(server) == {"first", "a", "b"}
    assert len(server.workers) == 3


def test_a_busy_model_finishes_before_it_makes_way_and_a_pinned_one_never_does(server):
    server.post("/models/load", model="c", pinned=True)
    with ThreadPoolExecutor() as clients:
        with streaming(server, "a"):
            waiting = clients.submit(ask, server, "b")
            wait_for(lambda: cards(server)["b"]["status"]["value"] == "loading")
            assert states(server, "a") == ["generating"]
            assert not waiting.done()
        assert waiting.result()["choices"]
    server.post("/models/load", model="b", pinned=True)
    refusal = server.refusal("/v1/completions", 503, model="a", prompt="a")
    assert "every model that is loaded is pinned" in refusal["message"]


def briefly(server, model):
    body = {"model": model, "prompt": "a", "max_tokens": 2}
    return server.http.post("/v1/completions", json=body, timeout=20)


@contextmanager
def crowded(server, model, clients):
    """One reply fills the worker, so the request that is yielded waits in the front."""
    with streaming(server, model, body=ENDLESS | {"prompt": ["a", "b"], "n": 4}):
        waiting = clients.submit(briefly, server, model)
        wait_for(lambda: len(states(server, model)) == 9)
        yield waiting


def test_requests_that_wait_in_the_front_do_not_undo_an_unload(server):
    with ThreadPoolExecutor() as clients, crowded(server, "a", clients) as waiting:
        server.post("/models/unload", model="a")
        assert "model_unloaded" in waiting.result().text
    assert loaded(server) == {"first"}
    ask(server, "a")


def test_a_model_that_dies_while_it_makes_way_gives_up_its_place(server):
    server.post("/models/load", model="c", pinned=True)
    others = set(server.workers)
    with ThreadPoolExecutor() as clients, crowded(server, "a", clients) as waiting:
        newcomer = clients.submit(briefly, server, "b")
        wait_for(lambda: cards(server)["b"]["status"]["value"] == "loading")
        (worker,) = set(server.workers) - others
        worker.kill()
        assert waiting.result().is_success
        assert newcomer.result().is_success


def test_ollamas_keep_alive_sets_how_long_a_model_stays(server):
    client = ollama.Client(str(server.http.base_url), headers={"authorization": "Bearer admin"})
    assert client.generate("a", keep_alive="1h30m").done_reason == "load"
    first, a = client.ps().models
    assert first.expires_at.year > 2100
    assert (a.expires_at - datetime.now(UTC)).total_seconds() == pytest.approx(5400, abs=60)

    stranger = {"json": {"model": "a", "keep_alive": 0}, "headers": {"authorization": ""}}
    assert server.http.post("/api/generate", **stranger).json()["done_reason"] == "load"
    assert client.generate("first", keep_alive=0).done_reason == "load"
    assert client.generate("a", keep_alive=0).done_reason == "unload"
    wait_for(lambda: loaded(server) == {"first"})

    assert client.generate("a", "Hi", keep_alive=0.2, options={"num_predict": 2}).done
    wait_for(lambda: not server.slots("a")["n_ctx"])  # Being watched does not keep it.
    with pytest.raises(ollama.ResponseError, match="keep_alive: Write a number of seconds"):
        client.generate("a", keep_alive="soon")
    client._client.close()


def test_loading_and_unloading_are_told_as_they_happen(server):
    with server.http.stream("GET", "/models/sse") as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line)
        present = {}
        for _ in cards(server):
            each = next(events)
            present[each["model"]] = each["data"]["status"]
        assert (present["first"], present["a"]) == ("loaded", "unloaded")

        assert server.post("/models/load", model="a") == {"success": True}
        assert cards(server)["a"]["expires_at"] == pytest.approx(time.time() + 300, abs=60)
        with streaming(server, "a") as lines:
            assert server.post("/models/unload", model="a") == {"success": True}
            assert "model_unloaded" in list(lines)[-1]

        told = [next(events)]
        while told[-1]["data"]["status"] != "unloaded":
            told.append(next(events))
    assert {(each["model"], each["event"]) for each in told} == {("a", "model_status")}
    *loading, done, _ = (each["data"] for each in told)
    progress = [each["progress"]["value"] for each in loading]
    assert (progress[0], progress[-1], done) == (0, 1, {"status": "loaded"})
    assert progress == sorted(progress)


def test_a_key_may_follow_the_models_only_so_many_times(server):
    def follow(stack, **options):
        return stack.enter_context(server.http.stream("GET", "/models/sse", **options)).status_code

    with ExitStack() as streams:
        with ExitStack() as most:
            statuses = [follow(most) for _ in range(MOST_FOLLOWERS + 1)]
            assert statuses == [200] * MOST_FOLLOWERS + [429]
            assert follow(streams, headers={"authorization": ""}) == 200
        wait_for(lambda: follow(streams) == 200)


def test_a_client_that_stalls_holds_up_nobody(server):
    server.post("/models/load", model="c", pinned=True)
    flood = ENDLESS | {"max_tokens": 200, "n": 32, "logprobs": 20, "stream": True}
    with server.hanging("/v1/completions", model="a", **flood):
        wait_for(lambda: states(server, "a"))
        ask(server, "a")
        ask(server, "b")
        assert loaded(server) == {"first", "b", "c"}


def test_memory_decides_who_leaves_and_who_is_refused(tmp_path):
    """Each of the three needs 360 MiB, most of which it is promised and never touches."""
    models = {"a": {}, "b": {}, "c": {}, "vast": {"kv_size": 2**20}}
    sizes = {"kv_size": 2**16, "parallel": 1, "cache_ram": 0}
    machine = with_faults(tmp_path) | {"TEST_MEMORY": str(900 * 2**20)}
    with serve_tiny(tmp_path, models=models, env=machine, **sizes, **LAZY) as server:
        assert server.http.get("/v1/devices").json()["data"]
        spent = psutil.Process(server.process.pid).cpu_times().children_user
        assert server.http.get("/v1/devices").json()["data"]
        assert psutil.Process(server.process.pid).cpu_times().children_user == spent
        for name in "abc":
            ask(server, name)
        assert loaded(server) == {"b", "c"}
        refusal = server.refusal("/v1/completions", 503, model="vast", prompt="a")
        assert refusal["code"] == "insufficient_memory"
        assert "needs 2.70 GiB of memory, but 0." in refusal["message"]
        assert cards(server)["vast"]["status"]["error"] == refusal["message"]
        assert loaded(server) == {"b", "c"}


def test_a_model_with_a_keep_alive_of_its_own_leaves_and_comes_back(tmp_path):
    with serve_tiny(tmp_path, models=["brief"], keep_alive="300ms") as server:
        wait_for(lambda: not server.workers)
        assert server.http.get("/health").status_code == 200
        with streaming(server, "brief"):
            time.sleep(0.5)
            assert states(server, "brief") == ["generating"]
        wait_for(lambda: not server.workers)
