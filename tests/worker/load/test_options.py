import os
import shutil
from pathlib import Path

import llama_cpp
import pytest

from corral.config.settings import load_settings
from corral.errors import ConfigError
from tests.engine.probing import assert_scores_as_alone, complete, random_tokens
from tests.support import serve_config
from tests.tiny_models import write_model


def settings_of(folder, table):
    (folder / "corral.toml").write_text(f"[models.chat]\n{table}")
    return load_settings([], {}, folder / "corral.toml", {}).models["chat"]


@pytest.mark.parametrize(
    ("table", "name", "value"),
    [
        ('tensor_split = "3,1"', "tensor_split", [3, 1]),
        ("tensor_split = [0.6, 1]", "tensor_split", [0.6, 1]),
        ('split_mode = "None"', "split_mode", "none"),
        ('rpc = "a:50052, 10.0.0.2:1"', "rpc", ["a:50052", "10.0.0.2:1"]),
        (
            'override_tensor = "exps=CPU,attn=CUDA0"',
            "override_tensor",
            {"exps": "CPU", "attn": "CUDA0"},
        ),
        ("override_tensor = ['blk\\.\\d{1,2}=CPU']", "override_tensor", {r"blk\.\d{1,2}": "CPU"}),
        ('override_kv = "a.b=int:4,c=bool:false"', "override_kv", {"a.b": 4, "c": False}),
        ('override_kv = ["a=str:x,y:z", "b=float:2"]', "override_kv", {"a": "x,y:z", "b": 2.0}),
        ("rope_scale = 4", "rope_freq_scale", 0.25),
    ],
)
def test_llama_servers_ways_of_writing_a_value_reach_the_worker(tmp_path, table, name, value):
    assert getattr(settings_of(tmp_path, table).spec(tmp_path, None), name) == value


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('tensor_split = "half"', "a number for each GPU"),
        ("tensor_split = [0, 0]", "a share above 0"),
        ('tensor_split = [1, 1]\nsplit_mode = "none"', "a split_mode other than"),
        ('rpc = "somewhere"', "HOST:PORT"),
        ('override_tensor = "exps"', "PATTERN=DEVICE"),
        ('override_kv = "a=4"', "KEY=TYPE:VALUE"),
        ('override_kv = "a=bool:yes"', "KEY=TYPE:VALUE"),
        (f'override_kv = "a=str:{"x" * 128}"', "at most 127 bytes"),
        ("rope_scale = 4\nrope_freq_scale = 0.5", "Set only one"),
    ],
)
def test_a_value_that_llama_cpp_could_not_take_is_refused(tmp_path, table, complaint):
    with pytest.raises(ConfigError, match=complaint):
        settings_of(tmp_path, table)


def cores(folder, mask):
    return settings_of(folder, f"cpu_mask = {mask}").cpu_mask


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
    "yarn": 'rope_scaling = "yarn"\nrope_scale = 4\nyarn_orig_ctx = 768\nn_gpu_layers = 99',
    "overridden": 'override_kv = "llama.context_length=int:600,llama.rope.freq_base=float:500"',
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
        for name, context in {"stretched": 2048, "yarn": 3072, "overridden": 600}.items():
            with pytest.raises(AssertionError):
                assert_scores_as_alone(server, name, prompt, reply)
            assert server.slots(name)["n_ctx"] == context
        assert server.slots("plain")["n_ctx"] == 1024
        assert server.log.count("n_gpu_layers is set, but the model has no GPU to use") == 1

        files = [" ".join(m.path for m in worker.memory_maps()) for worker in server.workers]
        assert sum(f"{tmp_path}/variant/libllama" in each for each in files) == 1
        assert sum(str(path) not in each for each in files) == 1
        confined = [
            w
            for w in server.workers
            if all(os.sched_getaffinity(t.id) == {core} for t in w.threads())
        ]
        assert len(confined) == (1 if len(os.sched_getaffinity(0)) > 1 else len(OPTIONS))
