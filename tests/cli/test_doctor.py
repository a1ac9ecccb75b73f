"""`corral doctor`, and the warning about an unused GPU, with a stand-in for NVIDIA's driver."""

import json
import os
import subprocess

import pytest

from corral.cli.doctor import Report, check_cpu, check_models
from corral.config.settings import load_settings
from corral.pool.files import ModelFiles
from corral.pool.unused_gpu import built_backends
from tests.stand_ins import RTX_4090, stand_in
from tests.support import CORRAL, environment
from tests.tiny_models import write_model
from tests.tiny_server import serve_tiny

CONFIG = """
api_key = "SECRET-1"
media_hosts = ["SECRET-2.example"]
max_loaded = 9
[keys.SECRET-3]
key = "SECRET-4"
[models]
good = { source = "SECRET-5/llama.gguf", n_threads = 500, cache_type_k = "q8_0" }
huge = { source = "SECRET-5/llama.gguf", kv_size = 16777216, replicas = 64 }
damaged = { source = "SECRET-6.gguf" }
"""

cpu_build = pytest.mark.skipif(
    not built_backends() <= {"cpu", "rpc"}, reason="llama.cpp was built for a GPU"
)


@pytest.fixture
def with_gpu(tmp_path):
    stand_in(tmp_path / "bin", "nvidia-smi", RTX_4090)
    return {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}


def doctor(folder, config, *arguments, **variables):
    (folder / "corral.toml").write_text(config)
    env = environment(HOME=str(folder), CORRAL_HOME=str(folder / "home"), **variables)
    command = [CORRAL, "doctor", "--config", folder / "corral.toml", *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert "SECRET" not in done.stdout + done.stderr
    assert str(folder) not in done.stdout
    return done.stdout


@cpu_build
def test_it_reports_the_machine_and_its_problems_and_no_secret(tmp_path, with_gpu):
    (tmp_path / "SECRET-5").mkdir()
    write_model(tmp_path / "SECRET-5", "llama")
    (tmp_path / "SECRET-6.gguf").write_bytes(b"GGUF")
    secrets = {"HF_TOKEN": "SECRET-7", "LLAMA_API_KEY": "SECRET-8", "CORRAL_ADMIN_KEY": "SECRET-9"}
    report = json.loads(doctor(tmp_path, CONFIG, "--json", **with_gpu, **secrets))
    facts, problems = report["facts"], "\n".join(report["problems"])
    assert facts["GPUs"] == "NVIDIA GeForce RTX 4090"
    assert facts["Home folder"].startswith("~/home, ")
    assert {"api_key is set", "max_loaded=9"} <= set(facts["Settings"].split(", "))
    assert facts["Model good"].startswith("llama ")
    assert "n_threads=500, cache_type_k=q8_0" in facts["Model good"]
    assert {"llama.cpp", "CPU kernels", "Memory", "Back ends"} <= facts.keys()
    for problem in ("not on the NVIDIA", "good has 500 threads", "huge needs", "files of damaged"):
        assert problem in problems


def test_it_still_reports_when_llama_cpp_crashes_and_the_settings_are_wrong(tmp_path):
    crash = "import os, sys\nif 'corral.worker' in str(sys.orig_argv): os.kill(os.getpid(), 9)"
    (tmp_path / "sitecustomize.py").write_text(crash)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    text = " ".join(doctor(tmp_path, "SECRET = 1", PYTHONPATH=path).split())
    assert "Starting llama.cpp failed: its process was killed by signal 9" in text
    assert "The settings are not valid" in text


def test_presets_and_models_on_other_machines_need_no_memory_here(tmp_path, monkeypatch, capsys):
    write_model(tmp_path, "llama")
    (config := tmp_path / "corral.toml").write_text(
        "[models]\n"
        'chat = { source = "llama.gguf" }\n'
        'brief = { extends = "chat", system = "Be brief." }\n'
        'remote = { extends = "chat", rpc = "127.0.0.1:1" }\n'
        'second = { extends = "chat", use_mlock = true }\n'
    )
    settings, report = load_settings([], {"home": tmp_path}, config, {}), Report()
    chat = settings.models["chat"]
    needed = ModelFiles.find(chat, tmp_path).summary(chat).least_memory
    monkeypatch.setattr("corral.system.free_memory", lambda: needed + 1)
    check_models(report, settings, [])
    report.show(as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert [problem.split()[:2] for problem in shown["problems"]] == [["second", "needs"]]
    assert shown["facts"]["Model brief"].startswith("loaded with chat, ")


def test_a_container_that_hides_the_power_supply_is_no_problem(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("psutil.sensors_battery", (tmp_path / "power_supply").read_text)
    check_cpu(report := Report())
    report.show(as_json=False)
    assert "battery" not in capsys.readouterr().out


@cpu_build
def test_the_start_warns_of_a_gpu_that_the_build_cannot_use(tmp_path, with_gpu):
    with serve_tiny(tmp_path, env=with_gpu, load_on_startup=False) as server:
        assert "not on the NVIDIA GeForce RTX 4090: llama.cpp was not built for it" in server.log
