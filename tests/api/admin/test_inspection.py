import pytest

from tests.support import wait_for

ENDLESS = {"prompt": "Once", "max_tokens": -1, "ignore_eos": True}


def test_models_say_what_they_can_do(starters):
    listed = {model.id: model.capabilities for model in starters.openai.models.list().data[:3]}
    assert listed == {
        "chat": ["chat", "complete", "decide"],
        "embed": ["embed"],
        "rerank": ["rerank"],
    }
    assert starters.openai.models.retrieve("embed").meta["n_ctx"] == 512


def test_every_model_is_on_a_listed_device(starters):
    devices = starters.http.get("/v1/devices").json()["data"]
    assert {name for device in devices for name in device["models"]} == {"chat", "embed", "rerank"}
    (cpu,) = (device for device in devices if device["type"] == "cpu")
    assert 0 < cpu["free_memory_size"] < cpu["max_memory_size"]


def test_tokens_go_there_and_back(starters):
    text = "Hello ,  wörld 🧭<|im_end|>\n"
    tokens = starters.post("/tokenize", content=text)["tokens"]
    assert starters.post("/detokenize", tokens=tokens)["content"] == text
    described = starters.post("/tokenize", content=text, with_pieces=True)["tokens"]
    assert [piece["id"] for piece in described] == tokens
    pieces = [each["piece"] for each in described]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == text.encode()


def test_openapi_describes_every_route(starters):
    paths = starters.http.get("/openapi.json").json()["paths"]
    routes = ["chat/completions", "completions", "embeddings", "rerank", "models", "devices"]
    others = ["/v1/models/{model}", "/slots", "/health", "/tokenize", "/detokenize"]
    assert set(paths) >= {*others, *(f"/v1/{route}" for route in routes)}
    for operation in (operation for path in paths.values() for operation in path.values()):
        assert operation["description"]
        content = operation["responses"]["200"].get("content", {})  # Ollama's copy has no body.
        is_not_json = "application/json" not in content
        assert is_not_json or "$ref" in content["application/json"]["schema"]
        assert "422" not in operation["responses"]


@pytest.mark.parametrize(
    ("path", "body", "state"),
    [
        ("/v1/completions", ENDLESS | {"stream": True}, "generating"),
        ("/v1/completions", ENDLESS, "generating"),
        ("/v1/completions", ENDLESS | {"n": 100}, "queued"),
        ("/v1/completions", {"prompt": [7] * 8000}, "processing_prompt"),
        ("/v1/embeddings", {"model": "embed", "input": ["tea " * 500] * 2000}, "processing_prompt"),
    ],
    ids=["streaming", "waiting for the whole", "queued", "in prefill", "embedding"],
)
def test_a_client_that_leaves_stops_costing(starters, path, body, state):
    def states():
        return [request["state"] for request in starters.slots(body.get("model", ""))["requests"]]

    with starters.hanging(path, **body):
        wait_for(lambda: state in states())
    wait_for(lambda: not states(), seconds=10)
    assert starters.slots()["kv"]["live"] == 0


def test_a_query_does_not_wait_for_a_corpus(starters):
    with starters.hanging("/v1/embeddings", input=["tea " * 500] * 2000):
        wait_for(lambda: starters.slots("embed")["requests"])
        starters.post("/v1/embeddings", input="a query")
        starters.post("/v1/completions", prompt="Another model", max_tokens=2)
        assert starters.slots("embed")["active_slots"] == 1


def test_status_counts_what_each_model_has_done(starters):
    def totals():
        models = starters.http.get("/status").json()["models"]
        assert [each["model"] for each in models] == ["chat", "embed", "rerank"]
        return models[0]["totals"]

    before = totals()
    usage = starters.post("/v1/completions", prompt="Count", max_tokens=3, ignore_eos=True)["usage"]
    grown = {name: value - before[name] for name, value in totals().items()}
    assert (grown["generated_tokens"], grown["first_tokens"]) == (3, 1)
    assert grown["prompt_tokens"] == usage["prompt_tokens"]
    assert grown["first_token_seconds"] > 0
