"""The store's folder: what it remembers, and what it leaves behind."""

import resource
import signal
import stat
import subprocess
import sys

import pytest
from filelock import FileLock

from corral.config.sources import Folder, GgufFile
from corral.errors import ModelError
from corral.store import catalog
from corral.store.catalog import Entry, locate
from corral.store.fetch import fetch
from tests.store import tiny


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def source(tmp_path):
    return Folder(tiny.QWEN2.write(tmp_path / "model"))


def start(source, home):
    command = [sys.executable, "-m", "corral.store", str(source), home]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def stored(home):
    return sorted(path.name for path in home.glob("models/*/*") if path.name != "lock")


def test_gguf_files_are_used_where_they_are(tmp_path, home):
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf"):
        (tmp_path / name).touch()
    assert locate(Folder(tmp_path, "q8_0"), home) == tmp_path / "m-Q8_0.gguf"
    assert fetch(Folder(tmp_path), home) == tmp_path / "m-Q4_K_M.gguf"
    assert locate(GgufFile(tmp_path / "deleted.gguf"), home) is None
    assert not home.exists()


def test_a_gguf_beside_safetensors_is_used_unless_another_type_is_asked_for(source, home):
    (source.path / "m-Q8_0.gguf").touch()
    assert fetch(source, home) == source.path / "m-Q8_0.gguf"
    assert fetch(Folder(source.path, "F16"), home).is_relative_to(home)


def test_a_folder_without_a_model(tmp_path, home):
    assert locate(Folder(tmp_path), home) is None
    with pytest.raises(ModelError, match="no GGUF model, and no safetensors"):
        fetch(Folder(tmp_path), home)


def test_an_import_is_private_and_found_again_even_if_the_store_moves(source, home):
    assert locate(source, home) is None
    path = fetch(source, home)
    assert locate(source, home) == path
    assert stored(home) == ["model.gguf", "record.json"]
    for folder in (home, home / "models", path.parent):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700

    moved = home.rename(home.with_name("moved"))
    assert locate(source, moved) == moved / path.relative_to(home)


def test_a_changed_folder_is_imported_again_in_place_of_the_old(source, home):
    before = fetch(source, home).read_bytes()
    tiny.QWEN2.but(rope_theta=123.0).write(source.path)
    assert locate(source, home) is None
    assert fetch(source, home).read_bytes() != before
    assert stored(home) == ["model.gguf", "record.json"]


def test_a_deleted_import_or_a_later_format_is_not_found(source, home, monkeypatch):
    fetch(source, home).unlink()
    assert locate(source, home) is None
    with monkeypatch.context() as later_release:
        later_release.setattr(catalog, "FORMAT_VERSION", catalog.FORMAT_VERSION + 1)
        fetch(source, home)
    assert locate(source, home) is None


def test_two_imports_at_once_do_the_work_once(source, home):
    folder = Entry(source, home).folder
    folder.mkdir(parents=True)
    with FileLock(folder / "lock"):
        children = [start(source, home) for _ in range(2)]
        assert all(child.stderr.readline().startswith("Waiting") for child in children)
    outputs = [child.communicate() for child in children]

    assert [stdout for stdout, _ in outputs] == [f"{locate(source, home)}\n"] * 2
    assert sum("Importing" in stderr for _, stderr in outputs) == 1


def test_a_write_that_fails_says_why_and_leaves_nothing(source, home):
    child = start(source, home)
    resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (60_000, 60_000))
    stdout, _ = child.communicate()
    assert (child.returncode, stdout) == (1, f"File too large: {home}\n")
    assert stored(home) == []


def test_a_terminated_import_leaves_nothing(tmp_path, home):
    large = tiny.QWEN2.but(vocab_size=100_000).write(tmp_path / "large")
    child = start(Folder(large, "IQ4_XS"), home)
    assert any(line.startswith("Quantizing") for line in child.stderr)
    child.send_signal(signal.SIGTERM)
    assert child.communicate()[0] == "Interrupted.\n"
    assert stored(home) == []


def test_what_a_killed_import_left_is_cleared_by_the_next(source, home):
    leftover = Entry(source, home).folder / "unfinished" / "quantized.gguf"
    leftover.parent.mkdir(parents=True)
    leftover.touch()
    fetch(source, home)
    assert stored(home) == ["model.gguf", "record.json"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("config.json pytorch_model.bin training_args.bin", "only in pytorch_model.bin.*save_pre"),
        ("config.json pytorch_model-00001-of-00002.bin", "pickle format"),
        ("params.json consolidated.00.pth", "only in consolidated.00.pth"),
        ("config.json onnx/model.onnx", "ONNX, which corral runs only for Piper"),
        ("config.json tf_model.h5", "TensorFlow's"),
        ("ggml-base.en.bin", "old GGML format"),
        ("unet/model.safetensors", "Found unet/model.safetensors, but no config.json"),
        ("mmproj-F16.gguf", "mmproj-F16.gguf only goes with one"),
    ],
)
def test_weights_that_cannot_be_read_are_named(tmp_path, names, cause):
    for name in names.split():
        (path := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with pytest.raises(ModelError, match=cause):
        fetch(Folder(tmp_path / "model"), tmp_path / "home")


@pytest.mark.parametrize(
    ("model_type", "model_class", "advice"),
    [
        ("gemma3", "Gemma3ForConditionalGeneration", "Serve a GGUF of this model instead"),
        ("gpt_oss", "GptOssForCausalLM", "Serve a GGUF of this model instead"),
        ("bart", "BartForConditionalGeneration", "llama.cpp does not have the architecture 'bart'"),
        ("mpnet", "MPNetForMaskedLM", "cannot run this model in any format"),
    ],
)
def test_a_gguf_is_advised_only_where_there_can_be_one(tmp_path, model_type, model_class, advice):
    folder = tiny.QWEN2.but(model_type=model_type, architectures=[model_class]).write(
        tmp_path / "m"
    )
    with pytest.raises(ModelError, match=advice):
        fetch(Folder(folder), tmp_path / "home")
