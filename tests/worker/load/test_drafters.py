"""A drafter that cannot work is refused if it was asked for, and is otherwise left out."""

import os

import pytest

from corral.backends.llama.runtime import OutOfMemory
from corral.errors import ModelError
from corral.protocol import Load
from corral.worker.load.loader import load
from tests.tiny_models import LAYERS, write_model


def loaded(path, **settings):
    return load(Load(str(path), cpu_kernels=False, n_threads=1, **settings), lambda share: None)


def plain(architecture, **options):
    return lambda folder: write_model(folder, architecture, **options)


def changed(architecture, key, value):
    """The key is written last, and so holds."""

    def write(folder):
        writers, name = [], f"{architecture.removeprefix('mtp-')}.{key}"
        return write_model(
            folder,
            architecture,
            extend=writers.append,
            edit=lambda tensors: writers[0].add_uint32(name, value),
        )

    return write


def without(architecture, tensor):
    return plain(architecture, edit=lambda tensors: tensors.pop(tensor))


def truncated(folder):
    os.truncate(path := write_model(folder, "llama"), 20_000)
    return path


def eagle3(folder):
    return write_model(
        folder, "llama", extend=lambda w: w.add_string("general.architecture", "eagle3")
    )


UNFIT = [
    ("llama", plain("gemma3", vocab_size=900), "another vocabulary"),
    ("llama", plain("lfm2"), "must be an attention model"),
    ("llama", plain("bert"), "must be an attention model"),
    ("mamba", plain("llama"), "cannot take a draft back"),
    ("llama", truncated, "truncated or damaged"),
    ("llama", lambda folder: folder / "gone.gguf", "Cannot read"),
    ("llama", without("llama", "blk.1.ffn_up.weight"), "cannot be loaded"),
    ("llama", eagle3, "cannot run this eagle3"),
    ("llama", plain("mtp-qwen35"), "for another model"),
    ("qwen35", changed("mtp-qwen35", "embedding_length", 128), "for another model"),
    ("qwen35", changed("mtp-qwen35", "nextn_predict_layers", 2), "cannot run this qwen35"),
    ("qwen35", without("mtp-qwen35", f"blk.{LAYERS}.nextn.eh_proj.weight"), "cannot run this"),
    ("qwen35", without("mtp-qwen35", f"blk.{LAYERS}.nextn.enorm.weight"), "cannot be loaded"),
    ("gemma3", plain("gemma4-assistant"), "for another model"),
    ("gemma4", changed("gemma4-assistant", "embedding_length_out", 32), "for another model"),
    ("gemma4", changed("gemma4-assistant", "attention.head_count_kv", 1), "for another model"),
    ("gemma4", changed("gemma4-assistant", "attention.key_length_swa", 16), "for another model"),
    ("gemma4", changed("gemma4-assistant", "nextn_predict_layers", 1), "for another model"),
]


@pytest.mark.parametrize(("served", "write", "cause"), UNFIT)
def test_only_a_drafter_that_was_asked_for_can_fail_a_load(tmp_path, caplog, served, write, cause):
    (tmp_path / "drafter").mkdir()
    path, drafter = write_model(tmp_path, served), str(write(tmp_path / "drafter"))
    with pytest.raises(ModelError, match=cause):
        loaded(path, draft_path=drafter)
    with caplog.at_level("INFO", "corral"):
        assert not loaded(path, draft_path=drafter, draft_is_optional=True).engine.runner.drafter
    (line,) = (line for line in caplog.messages if "left out" in line)
    assert cause in line


def test_a_drafter_that_finds_no_memory_goes_before_any_context_does(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OutOfMemory("No context could be made")

    path = write_model(tmp_path, "llama")
    monkeypatch.setattr("corral.worker.load.drafters.DecoderContext", refuse)
    served = loaded(path, draft_path=str(path), draft_is_optional=True)
    assert (served.engine.runner.drafter, served.facts.ctx_size) == (None, 1024)


@pytest.mark.parametrize("head", ["mtp-qwen35", "gemma4-assistant"])
def test_a_head_is_not_served_as_a_model(tmp_path, head):
    with pytest.raises(ModelError, match="is a draft head"):
        loaded(write_model(tmp_path, head))


@pytest.mark.parametrize(
    ("architecture", "speculative", "limit"),
    [("lfm2", None, 3), ("qwen35", None, 3), ("lfm2", False, 0), ("mamba", None, 0)],
)
def test_a_recurrent_model_needs_no_drafter_to_undo(tmp_path, architecture, speculative, limit):
    served = loaded(write_model(tmp_path, architecture), speculative=speculative)
    assert served.engine.runner.context.undo_limit == limit
