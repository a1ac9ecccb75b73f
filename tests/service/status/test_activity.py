from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_for
from tests.tiny_server import ENDLESS, ask, cards, serve_tiny, streaming

COMPLETE = "/v1/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # With several keys, few requests go to the worker, and the rest wait for a permit.
    top = 'api_key = ["none", "other"]\nadmin_key = "none"'
    folder, models = tmp_path_factory.mktemp("activity"), ("chat", "embed")
    with serve_tiny(folder, models=models, top=top, parallel=1, ctx_size=512) as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server


def flood(server, count, path=COMPLETE, body=ENDLESS):
    return server.flood(path, body, count, server.http.headers, timeout=30)


def rows(server, model, count):
    return wait_for(lambda: len(found := server.slots(model)["requests"]) == count and found)


def test_a_request_that_waits_for_a_permit_has_a_number_and_an_age_but_no_length(server):
    with flood(server, 5):
        found = rows(server, "chat", 5)
    assert len({each["request_id"] for each in found} - {0}) == 5
    assert [each["prompt_length"] == 0 for each in found] == [False] * 2 + [True] * 3
    assert all(each["elapsed_ms"] > each["generation_ms"] for each in found)


def test_an_embedding_has_an_age(server):
    with flood(server, 1, "/v1/embeddings", {"model": "embed", "input": ["a" * 400] * 2000}):
        (found,) = rows(server, "embed", 1)
    assert (found["prompt_length"] >= 800_000, found["elapsed_ms"] > 0) == (True, True)


def test_an_unload_shows_while_it_waits_and_so_do_the_requests_behind_it(server):
    wait_for(lambda: not cards(server)["chat"]["open_requests"])
    with ThreadPoolExecutor() as threads:
        with streaming(server, "chat"):
            assert cards(server)["chat"]["open_requests"] == 1
            unloaded = threads.submit(server.post, "/models/unload", model="chat")
            wait_for(lambda: cards(server)["chat"]["status"].get("unloading"))
            behind = threads.submit(ask, server, "chat")
            assert rows(server, "chat", 2)[1]["state"] == "waiting_for_model"
        assert unloaded.result()["success"]
        assert behind.result()["choices"]
    assert cards(server)["chat"]["status"] == {"value": "loaded"}


def test_a_model_that_is_loading_is_listed_with_its_requests(server):
    def awaited():
        models = server.http.get("/status").json()["models"]
        return [each for each in models if each["model"] == "chat" and not each["n_ctx"]]

    server.post("/models/unload", model="chat")
    with flood(server, 1):
        (waiting,) = wait_for(awaited)[0]["requests"]
        assert waiting["state"] == "waiting_for_model"
        wait_for(lambda: server.slots("chat")["active_slots"])
        assert rows(server, "chat", 1)[0]["request_id"] == waiting["request_id"]
