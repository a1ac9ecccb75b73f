"""Keys with a name, and the models that they may use."""

import pytest

from tests.support import wait_for
from tests.teams import ASKS, serve_team
from tests.tiny_models import write_adapter, write_model
from tests.tiny_server import LAZY, bearer

KEYS = {
    "ann": {"key": "secret-of-ann", "models": ["oth*"]},
    "tuner": {"key": "secret-of-tuner", "models": ["tuned:latest"]},
    "idle": {"key": "secret-of-idle", "models": []},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    write_adapter(folder, "tuned", seed=1)
    adapter = {"name": "tuned", "source": "tuned.gguf"}
    models = {
        "chat": {"source": write_model(folder, "llama"), **LAZY},
        "other": {"extends": "chat", "n_threads": 1, "lora_list": [adapter]},
    }
    with serve_team(folder, {"api_key": ["plain"], "keys": KEYS, "models": models}) as server:
        server.http.headers.update(bearer("secret-of-ann"))
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ASKS)
def test_a_key_uses_only_its_models(server, path, stream):
    def ask(**model):
        return server.http.post(path, json=ASKS[path] | {"stream": stream} | model)

    refusal = ask(model="chat")
    assert (refusal.status_code, "It may use: other." in refusal.text) == (403, True)
    assert ask(model="other").status_code == 200


def test_a_key_sees_only_its_models_and_the_log_has_its_name(server):
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["other"]
    assert server.post("/v1/completions", prompt="a")["model"] == "other"
    assert server.http.get("/props?model=chat").status_code == 403
    wait_for(lambda: "key=ann model=other" in server.log)
    assert "secret-of" not in server.log


def test_an_adapter_that_a_key_may_not_name_cannot_be_had_by_its_id(server):
    body = {"model": "other", "prompt": "a", "lora": [{"id": 0}]}
    assert server.refusal("/v1/completions", 403, **body)["param"] == "lora"
    assert server.http.post("/v1/completions", json=body, headers=bearer("plain")).is_success


def test_a_key_for_an_adapter_cannot_turn_it_off_to_get_the_base(server):
    def status(key, **more):
        body = {"model": "tuned", "prompt": "a", "max_tokens": 1, **more}
        return server.http.post("/v1/completions", json=body, headers=bearer(key)).status_code

    scales = None, [{"id": 0, "scale": 1}], [], [{"id": 0, "scale": 1e-9}]
    assert [status("secret-of-tuner", lora=each) for each in scales] == [200, 200, 403, 403]
    assert status("plain", lora=[]) == 200


def test_metrics_show_a_key_only_its_models(server):
    server.post("/v1/completions", prompt="a")
    keys = "secret-of-ann", "plain", "secret-of-idle"
    scrapes = [server.http.get("/metrics", headers=bearer(key)).text for key in keys]
    assert ['model="other"' in text for text in scrapes] == [True, True, False]
    assert all('corral_requests_total{model=""' in text for text in scrapes[1:])


def test_a_key_with_no_model_gets_an_empty_list(server):
    idle = bearer("secret-of-idle")
    assert server.http.get("/v1/models", headers=idle).json()["data"] == []
    assert server.http.post("/tokenize", json={"content": "a"}, headers=idle).status_code == 403
