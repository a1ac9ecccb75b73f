import pytest

from tests.store.mock_hub import MockHub
from tests.tiny_server import LAZY, serve_tiny, with_faults

GIB = 2**30
SIZES = {
    "m-Q4_K_M.gguf": 2**20,
    "m-BF16.gguf": 2**50,
    "mmproj-F16.gguf": 2**10,
    "model.safetensors": 32 * GIB,
    "consolidated.safetensors": 32 * GIB,
    "unlisted.gguf": None,
    "unlisted.safetensors": None,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("overview"), MockHub()
    hub.listed_sizes, hub.parameters = SIZES, {"org/counted": 16 * GIB}
    hub.repositories = {
        "org/gguf": dict.fromkeys(["m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-F16.gguf"], b""),
        "org/raw": dict.fromkeys(
            ["config.json", "model.safetensors", "consolidated.safetensors"], b""
        ),
        "org/counted": dict.fromkeys(["config.json", "unlisted.safetensors"], b""),
        "org/mirrored": {"unlisted.gguf": b""},
    }
    models = {"chat": {}, "next": LAZY, "huge": LAZY | {"kv_size": 2**24}}
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "hf")}
    env |= with_faults(folder) | {"TEST_MEMORY": str(4 * GIB)}
    try:
        with serve_tiny(folder, models=models, top="max_loaded = 1", env=env) as server:
            yield server
    finally:
        hub.stop()
    assert hub.downloads == []


def overview(server):
    return {each["id"]: each for each in server.http.get("/models/overview").json()["data"]}


def test_a_verdict_foretells_what_a_load_does(server):
    models = overview(server)
    assert models["chat"]["placement"]["n_ctx"] == server.slots("chat")["n_ctx"]
    assert models["huge"]["fit"]["verdict"] == "too_large"
    assert server.refusal("/models/load", 503, model="huge")["code"] == "insufficient_memory"
    assert models["next"]["fit"]["verdict"] == "no_room"
    assert server.refusal("/models/load", 503, model="next")["code"] == "no_room"

    server.post("/models/load", model="chat", pinned=False)
    assert overview(server)["next"]["fit"]["verdict"] == "evicts"
    server.post("/models/load", model="next")
    assert "placement" not in overview(server)["chat"]
    server.post("/models/unload", model="next")
    assert overview(server)["chat"]["fit"]["verdict"] == "fits"


def test_a_preview_sizes_the_files_that_a_pull_would_choose(server):
    found = server.post("/models/preview", model="mine=https://huggingface.co/org/gguf")
    assert (found["name"], found["files"]) == ("mine", ["m-Q4_K_M.gguf", "mmproj-F16.gguf"])
    assert (found["download_size"], found["imported"]) == (2**20 + 2**10, False)
    assert server.post("/models/preview", model="org/gguf:bf16")["fit"]["verdict"] == "too_large"


def test_a_preview_of_an_import_estimates_the_weight_type(server):
    found = server.post("/models/preview", model="org/raw:Q4_0")
    assert (found["download_size"], found["imported"]) == (32 * GIB, True)
    assert found["fit"]["least_memory"] == pytest.approx(9 * GIB, rel=0.03)
    found = server.post("/models/preview", model="org/counted")
    assert found["download_size"] is None
    assert found["fit"]["least_memory"] == pytest.approx(17 * GIB, rel=0.03)


def test_a_preview_says_what_it_cannot_know_or_find(server):
    found = server.post("/models/preview", model="org/mirrored")
    assert (found["download_size"], found["fit"]) == (None, None)
    assert "BF16, Q4_K_M" in server.refusal("/models/preview", model="org/gguf:Q2_K")["message"]
    assert "not a Hugging Face" in server.refusal("/models/preview", model="../a.gguf")["message"]
