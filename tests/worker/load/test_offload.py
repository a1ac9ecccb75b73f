"""Models on devices that are not the CPU, through llama.cpp's RPC back end."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from corral.worker.load.rooms import GPU_MARGIN
from tests.engine.probing import assert_scores_as_alone, complete, random_tokens
from tests.rpc_devices import GIB, free_address, rpc_devices
from tests.support import serve_config
from tests.tiny_models import write_model
from tests.tiny_projectors import data_url, noise, write_pair

TIGHT = GPU_MARGIN + 192 * 2**20
"""A device with this much free has room for nothing."""
PROMPTS = [random_tokens(size, seed=size) for size in (5, 70, 600)]


@pytest.fixture(scope="module")
def devices():
    with (
        rpc_devices(4 * GIB, 4 * GIB, TIGHT + 3_000_000) as roomy_and_tight,
        rpc_devices(4 * GIB, largest_buffer=2**28) as boasting,
    ):
        yield roomy_and_tight + boasting


@pytest.fixture(scope="module")
def server(tmp_path_factory, devices):
    """Models take turns on the devices, since each serves one worker at a time."""
    folder, (first, second, tight, boasting) = tmp_path_factory.mktemp("offload"), devices
    dense, moe = (str(write_model(folder, kind)) for kind in ("llama", "qwen3moe"))
    seeing = str(write_pair(folder, "gemma3"))
    tables = {
        "dense": {"source": dense},
        "moe": {"source": moe},
        "seeing": {"source": seeing},
        "whole": {"source": dense, "rpc": first, "model_draft": dense},
        "partial": {"source": dense, "rpc": first, "n_gpu_layers": 3},
        "split": {"source": dense, "rpc": [first, second], "tensor_split": [2, 1]},
        "experts": {"source": moe, "rpc": tight, "n_batch": 64},
        "overridden": {"source": moe, "rpc": first, "override_tensor": "ffn_up_exps=CPU"},
        "stepped": {
            "source": dense,
            "rpc": boasting,
            "override_kv": "llama.context_length=int:131072",
        },
        "second": {
            "source": seeing,
            "rpc": [first, second],
            "devices": ["RPC1"],
            "swa_full": False,
        },
        "absent": {"source": dense, "rpc": free_address()},
    }
    config = "".join(
        f"[models.{name}]\nn_threads = 1\nload_on_startup = false\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in tables.items()
    )
    with serve_config(folder, config) as server:
        yield server


@pytest.fixture
def model(server, request):
    yield request.param
    server.post("/models/unload", model=request.param)


@pytest.mark.parametrize(
    ("model", "alone", "line"),
    [
        ("whole", "dense", "on RPC0 (7 layers offloaded)"),
        ("partial", "dense", "on RPC0, CPU (3 layers offloaded)"),
        ("split", "dense", "on RPC0, RPC1 (7 layers offloaded)"),
        ("experts", "moe", "on RPC0, CPU (7 layers offloaded, with the experts of"),
        ("overridden", "moe", "on RPC0, CPU (7 layers offloaded)"),
        ("stepped", "dense", "on RPC0 (7 layers offloaded)"),
    ],
    indirect=["model"],
)
def test_each_placement_gives_the_greedy_answers_of_a_lone_cpu_run(server, model, alone, line):
    with ThreadPoolExecutor(3) as clients:
        replies = list(
            clients.map(lambda p: complete(server, model, p, 24, temperature=0), PROMPTS)
        )
    (loaded,) = (each for each in server.log.splitlines() if each.startswith(f"{model}: chat"))
    assert line in loaded
    assert ("kernels for F32" in loaded) == ("CPU" in line)
    assert not server.http.get("/props", params={"model": model}).json()["batch_invariant"]
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert_scores_as_alone(server, alone, prompt, reply)
        ours, theirs = (
            reply["choices"][0],
            complete(server, alone, prompt, 24, temperature=0)["choices"][0],
        )
        pairs = zip(ours["tokens"], theirs["tokens"], strict=True)
        if forks := [at for at, (one, other) in enumerate(pairs) if one != other]:
            tied = (each["logprobs"]["token_logprobs"][forks[0]] for each in (ours, theirs))
            assert next(tied) == pytest.approx(next(tied), abs=0.02)
    if model == "stepped":
        assert "It is tried again with less memory" in server.log
        assert 16_384 < server.slots(model)["n_ctx"] < 131_072


@pytest.mark.parametrize("model", ["second"], indirect=True)
def test_a_projector_goes_where_its_model_does_and_the_devices_are_listed(server, devices, model):
    def describe(name):
        content = [{"type": "image_url", "image_url": {"url": data_url(noise(0))}}]
        body = {
            "messages": [{"role": "user", "content": content}],
            "max_tokens": 1,
            "logprobs": True,
        }
        reply = server.post("/v1/chat/completions", model=name, temperature=0, **body)
        return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

    expected = describe("seeing")
    for name in ("dense", "moe", "seeing"):
        server.post("/models/unload", model=name)
    assert describe(model) == pytest.approx(expected, abs=0.02)
    listed = {each["device_name"]: each for each in server.http.get("/v1/devices").json()["data"]}
    for name, address, models in ("RPC0", devices[0], []), ("RPC1", devices[1], [model]):
        device = listed[name]
        assert (device["type"], device["free_memory_size"]) == ("gpu", 4 * GIB)
        assert (device["metadata"]["description"], device["models"]) == (address, models)
    (worker,) = server.workers
    assert [f"127.0.0.1:{each.raddr.port}" for each in worker.net_connections()] == [devices[1]]


def test_a_server_that_does_not_answer_fails_the_load(server):
    refusal = server.refusal("/v1/completions", 503, model="absent", prompt="a")
    assert "no RPC server of this llama.cpp version answers at 127.0.0.1" in refusal["message"]


def test_on_macs_and_cards_everything_fits_and_the_context_is_never_the_shorter():
    command, root = [sys.executable, "-m", "bench.fitting"], Path(__file__).parents[3]
    table = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    rows = [line.replace(",", "").strip("| ").split(" | ") for line in table.splitlines()[2:]]
    assert len(rows) == 12
    for model, machine, _, ours, *_, theirs in rows:
        assert int(ours) >= max(int(theirs), 16_384), (model, machine)
