"""Keys with a name, and the models that they may use."""

import pytest

from tests.support import wait_for
from tests.tiny_server import LAZY, bearer, serve_tiny

HI = [{"role": "user", "content": "Hi"}]
KEYS = """
api_key = ["plain"]
admin_key = "ops"
keys.ann = { key = "secret-of-ann", models = ["oth*"] }
"""
ASKS = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 1},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/api/chat": {"messages": HI, "options": {"num_predict": 1}},
    "/completion": {"prompt": "a", "n_predict": 1},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"chat": LAZY, "other": {}}
    with serve_tiny(tmp_path_factory.mktemp("named"), top=KEYS, models=models) as server:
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
