"""`python -m corral.store` against a mock hub."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from corral.config.sources import Repository, parse_source
from corral.store.catalog import locate, locate_draft_head, locate_projector
from tests.store import tiny
from tests.store.mock_hub import MockHub

SPLIT = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
GGUF_FILES = ["README.md", "m-Q4_K_M.gguf", "m-BF16.gguf", *SPLIT]


@dataclass
class Machine:
    hub: MockHub
    root: Path

    def run(self, source, *options):
        inherited = {name: value for name, value in os.environ.items() if "HF_" not in name}
        hub = {"HF_ENDPOINT": self.hub.url, "HF_HOME": str(self.root / "hf")}
        command = [sys.executable, "-m", "corral.store", source, self.root / "home", *options]
        return subprocess.run(command, env=inherited | hub, capture_output=True, text=True)

    def fetch(self, source, *options):
        result = self.run(source, *options)
        assert result.returncode == 0, result.stdout + result.stderr
        return Path(result.stdout.removesuffix("\n"))

    def failure(self, source):
        result = self.run(source)
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        (line,) = result.stdout.splitlines()
        return line

    def locate(self, source):
        return locate(parse_source(source, self.root), self.root / "home")

    def publish(self, repository, checkpoint):
        folder = checkpoint.write(self.root / "upload")
        self.hub.repositories[repository] = {
            path.name: path.read_bytes() for path in folder.iterdir()
        }


@pytest.fixture
def machine(tmp_path):
    hub = MockHub()
    hub.repositories["org/gguf"] = {name: name.encode() for name in GGUF_FILES}
    yield Machine(hub, tmp_path)
    hub.stop()


def test_only_the_chosen_file_is_downloaded_and_then_needs_no_hub(machine):
    assert machine.locate("org/gguf") is None
    path = machine.fetch("org/gguf")
    assert machine.hub.downloads == [path.read_text()] == ["m-Q4_K_M.gguf"]
    assert path.is_relative_to(machine.root / "hf")

    machine.hub.stop()
    assert machine.locate("org/gguf") == machine.fetch("org/gguf") == path
    assert machine.locate("org/gguf:BF16") is None


def test_a_split_model_is_here_only_while_all_of_its_parts_are(machine):
    first = machine.fetch("org/gguf:q8_0")
    assert machine.hub.downloads == SPLIT
    assert machine.locate("org/gguf:Q8_0") == first
    assert first.name == Path(SPLIT[0]).name

    first.with_name(Path(SPLIT[1]).name).resolve().unlink()
    assert machine.locate("org/gguf:Q8_0") is None
    assert machine.fetch("org/gguf:Q8_0") == first


def test_the_best_projector_comes_with_the_model(machine):
    source, home = Repository("org/gguf"), machine.root / "home"
    projectors = [f"mmproj-{precision}.gguf" for precision in ("BF16", "F16", "F32", "Q4_K_M")]
    machine.hub.repositories["org/gguf"] |= {name: name.encode() for name in projectors}
    machine.fetch("org/gguf")
    assert machine.hub.downloads == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]

    locate_projector(source, home).resolve().unlink()
    assert machine.locate("org/gguf") is None
    machine.fetch("org/gguf")
    assert locate_projector(source, home).read_text() == "mmproj-F16.gguf"


def test_the_draft_head_comes_with_the_model_which_also_works_without_it(machine):
    source, home = Repository("org/gguf"), machine.root / "home"
    heads = ["mtp-m-Q8_0.gguf", "mtp-m-Q4_0.gguf", "dflash-m-Q4_0.gguf"]
    machine.hub.repositories["org/gguf"] |= {name: name.encode() for name in heads}
    path = machine.fetch("org/gguf")
    assert machine.hub.downloads == ["m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf"]

    locate_draft_head(source, home).resolve().unlink()
    assert (machine.locate("org/gguf"), locate_draft_head(source, home)) == (path, None)


def test_an_adapter_is_downloaded_or_imported_and_then_needs_no_hub(machine):
    adapter = tiny.ADAPTERS["llama-everywhere"]
    base = machine.fetch(str(adapter.base.write(machine.root / "base")))
    machine.publish("org/peft", adapter)
    machine.hub.repositories["org/peft"]["merged.gguf"] = b"?"
    machine.hub.repositories["org/lora"] = {"lora-F16.gguf": b"lora"}
    paths = {name: machine.fetch(name, "--adapter-for", base) for name in ("org/peft", "org/lora")}
    assert machine.hub.downloads == [
        "adapter_config.json",
        "adapter_model.safetensors",
        "lora-F16.gguf",
    ]

    for name, path in paths.items():
        assert locate(Repository(name), machine.root / "home", base) == path
        assert machine.locate(name) is None


def test_a_large_download_reports_progress_in_plain_lines(machine):
    machine.hub.repositories["org/large"] = {"m.gguf": bytes(6_000_000)}
    assert "Downloading large/m.gguf (6.0 MB)" in machine.run("org/large").stderr.split("\n")


def test_an_absent_quantisation_lists_those_that_exist(machine):
    assert machine.failure("org/gguf:F16").endswith("Choose one of: BF16, Q4_K_M, Q8_0.")


def test_a_missing_or_private_repository(machine):
    message = machine.failure("org/typo")
    assert "no such repository" in message
    assert "HF_TOKEN" in message


def test_a_gated_repository(machine):
    machine.hub.gated.add("org/gguf")
    assert "is gated" in machine.failure("org/gguf")


def test_no_network(machine):
    machine.hub.stop()
    assert machine.failure("org/gguf").startswith("Cannot reach Hugging Face")


def test_the_cache_serves_a_new_store_without_the_hub(machine):
    path = machine.fetch("org/gguf")
    machine.hub.stop()
    shutil.rmtree(machine.root / "home")
    assert machine.fetch("org/gguf:Q4_K_M") == path
    assert machine.failure("org/gguf:BF16").startswith("Cannot reach Hugging Face")


def test_an_import_downloads_only_what_it_reads_and_can_be_redone_offline(machine):
    machine.publish("org/model", tiny.QWEN3)
    needed = set(machine.hub.repositories["org/model"])
    unneeded = ("consolidated.safetensors", "pytorch_model.bin", "onnx/model.onnx", "vocab.json")
    machine.hub.repositories["org/model"] |= dict.fromkeys(unneeded, b"?")

    assert machine.fetch("org/model") == machine.locate("org/model")
    assert set(machine.hub.downloads) == needed

    machine.hub.stop()
    assert machine.fetch("org/model:F16") != machine.locate("org/model")


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(machine):
    machine.publish("org/model", tiny.QWEN2.but(model_type="mamba"))
    message = machine.failure("org/model")
    assert "'mamba'" in message
    assert "GGUF" in message
    assert machine.hub.downloads == ["config.json"]
