"""The CPU kernels as an operator and a client meet them."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.backends.kernels import isa
from corral.backends.llama.buffers import Buffers
from corral.errors import ModelError
from corral.protocol import Load
from corral.worker.load.kernels import choose_kernels
from corral.worker.load.plan import Placement, Plan
from corral.worker.load.planner import Planned
from corral.worker.load.rooms import Room, Rooms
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


def chosen(free_memory, gpus=(), is_paged=False, **settings):
    spec, plan = (
        Load("", kernel_folder=str(KERNELS), **settings),
        Plan(Placement(gpus), 16, 16, 1, 2),
    )
    usage, rooms = {"CPU": Buffers(weights=2**30)}, Rooms(CPU=Room(free_memory))
    return choose_kernels(spec, Planned(plan, usage, is_paged, rooms, 0), threads=1, progress=id)


def test_weights_that_would_have_to_be_paged_are_not_copied():
    assert chosen(2**33).packer
    assert not chosen(2**19, is_paged=True).packer
    assert not chosen(2**33, no_extra_bufts=True).packer


@pytest.mark.parametrize(
    ("free", "batch_weights", "packs"),
    [(2**33, None, True), (2**31, None, False), (2**33, False, False), (2**31, True, True)],
)
def test_beside_a_gpu_the_packed_weights_are_a_second_copy(free, batch_weights, packs):
    kernels = chosen(free, ("CUDA0",), batch_weights=batch_weights)
    assert kernels.keeps_originals
    assert bool(kernels.packer) == packs


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    foreign = "avx2" if FASTEST == "neon" else "neon"
    with pytest.raises(ModelError, match=f"names {foreign}, and this CPU has: {FASTEST}"):
        chosen(2**33, cpu_kernels=foreign)
