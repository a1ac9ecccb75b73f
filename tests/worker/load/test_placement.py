import os
import shutil
from pathlib import Path

import llama_cpp
import pytest

from corral.config.settings import load_settings
from corral.errors import ConfigError, ModelError
from corral.modelinfo.footprint import Footprint, Layer, StateCosts
from corral.protocol import Device, Load
from corral.worker.load.placement import place
from tests.engine.probing import assert_scores_as_alone, complete, random_tokens
from tests.support import serve_config
from tests.tiny_models import write_model

GIB = 2**30
LAYER = Layer(weights=GIB, experts=GIB // 2, state=StateCosts(GIB // 4 // 8192, per_slot=0))
MODEL = Footprint([LAYER] * 10, output=GIB, weights=11 * GIB, activations=0, logits=0)


def device(name, kind, free):
    return Device(name, "", name.rstrip("01"), kind, 100 * GIB, int(free * GIB))


def placed(*frees, **settings):
    gpus = [device(f"CUDA{number}", "gpu", free) for number, free in enumerate(frees)]
    others = [device("Vulkan0", "igpu", 50), device("CPU", "cpu", 50)]
    placement = place(Load("model", **settings), gpus + others, MODEL)
    return placement.gpu_layers, placement.device_names


def test_layers_are_fitted_to_free_memory_with_room_for_their_kv():
    assert placed(80) == (11, ["CUDA0"])
    assert placed(7) == (5, ["CUDA0", "CPU"])
    assert placed(7, kv_size=4 * 8192) == (3, ["CUDA0", "CPU"])
    assert placed(8, 8) == (11, ["CUDA0", "CUDA1"])
    assert placed(1.5) == (0, ["CPU"])
    assert placed() == (11, ["Vulkan0"])


def test_experts_on_the_cpu_make_room_for_more_layers():
    assert placed(10, n_cpu_moe=10) == (11, ["CUDA0", "CPU"])


def test_the_operators_choice_holds():
    assert placed(80, 80, devices=["CUDA1"]) == (11, ["CUDA1"])
    assert placed(80, 80, devices=["CUDA*", "CUDA0"]) == (11, ["CUDA0", "CUDA1"])
    assert placed(80, devices=["CPU"], n_gpu_layers=99) == (0, ["CPU"])
    assert placed(80, n_gpu_layers=3) == (3, ["CUDA0", "CPU"])
    assert placed(2, n_gpu_layers=-1) == (11, ["CUDA0"])
    with pytest.raises(ModelError, match="The devices are: CUDA0, Vulkan0, CPU"):
        placed(80, devices=["CUDA"])


def cores(folder, mask):
    (folder / "corral.toml").write_text(f"[models.chat]\ncpu_mask = {mask}")
    return load_settings([], {}, folder / "corral.toml", {}).models["chat"].cpu_mask


def test_a_cpu_mask_is_hexadecimal_or_a_list(tmp_path):
    assert cores(tmp_path, '"0x4F"') == cores(tmp_path, '"0-3, 6"') == [0, 1, 2, 3, 6]
    for mask in ('"0x0"', '"3-1"', '"all"', "0xfc", '"600"'):
        with pytest.raises(ConfigError, match="cpu_mask"):
            cores(tmp_path, mask)


OPTIONS = {
    "plain": "",
    "pinned": 'cpu_mask = "{core}"\ncpu_strict = true\ndevices = ["CP*"]',
    "quantised": 'cache_type_k = "q8_0"\ncache_type_v = "q8_0"',
    "copied": "use_mmap = false\nno_extra_bufts = true\nn_batch = 32\nn_ubatch = 16\nparallel = 1",
    "stretched": "rope_freq_scale = 0.5\nrope_freq_base = 500.0",
    "variant": 'lib_variant = "variant"',
}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="CPU masks need Linux")
def test_loading_options_do_what_they_say(tmp_path):
    path, core = write_model(tmp_path, "llama"), max(os.sched_getaffinity(0))
    shutil.copytree(Path(llama_cpp.__file__).with_name("lib"), tmp_path / "variant")
    tables = (f'[models.{name}]\nsource = "llama.gguf"\n{text}\n' for name, text in OPTIONS.items())
    with serve_config(tmp_path, "".join(tables).format(core=core)) as server:
        prompt = random_tokens(100)
        reply = complete(server, "plain", prompt, 20)
        for name in ("pinned", "copied", "variant"):
            assert_scores_as_alone(server, name, prompt, reply)
        assert_scores_as_alone(server, "quantised", prompt, reply, within=0.2)
        with pytest.raises(AssertionError):
            assert_scores_as_alone(server, "stretched", prompt, reply)
        assert (server.slots("plain")["n_ctx"], server.slots("stretched")["n_ctx"]) == (1024, 2048)

        files = [" ".join(m.path for m in worker.memory_maps()) for worker in server.workers]
        assert sum(f"{tmp_path}/variant/libllama" in each for each in files) == 1
        assert sum(str(path) not in each for each in files) == 1
        confined = [
            w
            for w in server.workers
            if all(os.sched_getaffinity(t.id) == {core} for t in w.threads())
        ]
        assert len(confined) == (1 if len(os.sched_getaffinity(0)) > 1 else len(OPTIONS))
