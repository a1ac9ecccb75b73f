"""The CPU kernels as an operator and a client meet them."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.backends.kernels import isa
from corral.errors import ModelError
from corral.modelinfo.model_file import ModelFile
from corral.protocol import Device, Load
from corral.worker.load.kernels import choose_kernels
from corral.worker.load.placement import place
from tests.engine.probing import complete, random_tokens, serve_eager_to_draft
from tests.support import KERNELS
from tests.tiny_models import write_model

FASTEST, SLOWEST = isa.supported()[0].name, isa.supported()[-1].name


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    source = f'source = "{write_model(folder, "llama")}"\nn_threads = 1\n'
    settings = {"own": "true", "off": "false", "named": f'"{SLOWEST}"'}
    tables = (f"[models.{name}]\n{source}cpu_kernels = {settings[name]}\n" for name in settings)
    with serve_eager_to_draft(folder, "".join(tables)) as server:
        yield server


def test_props_and_the_log_say_which_kernels_run(server):
    def props(model):
        reply = server.http.get("/props", params={"model": model}).json()
        return reply["cpu_kernels"], reply["batch_invariant"]

    names = ["F32", "attention"]
    assert props("own") == ({"instruction_set": FASTEST, "names": names}, True)
    assert props("named")[0]["instruction_set"] == SLOWEST
    assert props("off") == (None, False)
    assert re.search(f"own.*{FASTEST} kernels for F32, attention", server.log)


def test_a_seeded_reply_is_the_same_alone_under_load_cached_and_drafted(server):
    def ask(seed, **more):
        prompt = random_tokens(10, seed) * 5
        reply = complete(server, "own", prompt, 40, seed=seed, temperature=0.3, **more)
        return reply["choices"][0]["logprobs"], reply["timings"].get("draft_n", 0)

    alone = [ask(seed, speculative=False, cache_prompt=False)[0] for seed in range(6)]
    with ThreadPoolExecutor(4) as clients:
        crowded, drafted = zip(*clients.map(ask, [*range(6)] * 2), strict=True)
    assert list(crowded) == alone * 2
    assert any(drafted)


def test_without_the_kernels_a_seeded_request_takes_no_drafts(server):
    reply = complete(server, "off", random_tokens(10) * 5, 40, seed=1, temperature=0.3)
    assert not reply["timings"].get("draft_n")


def chosen(folder, free_memory, gpu=False, **settings):
    spec = Load(str(write_model(folder, "llama")), kernel_folder=str(KERNELS), **settings)
    devices = [Device("CPU", "", "CPU", "cpu", free_memory, free_memory)]
    devices += [Device("CUDA0", "", "CUDA", "gpu", 2**34, 2**34)] * gpu
    placement = place(spec, devices, ModelFile(spec).footprint)
    return choose_kernels(spec, placement, threads=1, progress=id)


def test_weights_that_would_have_to_be_paged_are_not_copied(tmp_path):
    assert chosen(tmp_path, 2**33).packer
    assert not chosen(tmp_path, 2**19, use_mmap=True).packer
    assert not chosen(tmp_path, 2**33, no_extra_bufts=True).packer


@pytest.mark.parametrize(
    ("share", "batch_weights", "packs"),
    [(0.5, None, True), (1e-6, None, False), (0.5, False, False), (1e-6, True, True)],
)
def test_beside_a_gpu_the_packed_weights_are_a_second_copy(
    tmp_path, monkeypatch, share, batch_weights, packs
):
    monkeypatch.setattr("corral.worker.load.kernels._SECOND_COPY_SHARE", share)
    kernels = chosen(tmp_path, 2**33, gpu=True, n_gpu_layers=2, batch_weights=batch_weights)
    assert kernels.keeps_originals
    assert bool(kernels.packer) == packs


def test_an_instruction_set_that_the_cpu_lacks_is_refused(tmp_path):
    foreign = "avx2" if FASTEST == "neon" else "neon"
    with pytest.raises(ModelError, match=f"names {foreign}, and this CPU has: {FASTEST}"):
        chosen(tmp_path, 2**33, cpu_kernels=foreign)
