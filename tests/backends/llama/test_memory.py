"""What a context takes: by a dry run, in RAM, and with a small sliding-window memory."""

import ctypes
import logging
from random import Random

import psutil
import pytest

from corral.backends.llama import buffers, devices, runtime
from corral.backends.llama.context import DecoderContext, skips_idle_cells
from corral.backends.llama.model import Model
from corral.backends.llama.options import ContextOptions
from corral.backends.llama.projector import measure_projector
from corral.errors import CorralError, ModelError
from corral.protocol import Load
from corral.worker.load.loader import load
from tests.engine.probing import PRINTABLE, random_tokens
from tests.tiny_models import WINDOW, load_tiny, write_model
from tests.tiny_projectors import write_projector


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "mamba", "qwen35", "qwen3moe"])
def test_a_dry_run_gives_the_buffers_of_a_real_load(tmp_path, architecture):
    spec = Load(str(write_model(tmp_path, architecture)), use_mmap=False)
    dry, real = (
        DecoderContext(Model(spec, dry_run=dry_run), cells=4096, slots=8, batch_size=64).buffers()
        for dry_run in (True, False)
    )
    assert dry == real
    assert all(real["CPU"])


def test_a_map_is_read_as_libcxx_lays_it_out():
    left, right = ((ctypes.c_size_t * 6)(0, 0, 0, 0, key, 10 * key) for key in (1, 3))
    root = (ctypes.c_size_t * 6)(*map(ctypes.addressof, (left, right)), 0, 1, 2, 20)
    result = buffers._MapResult((*map(ctypes.addressof, (left, root)), 3))
    assert sorted(result.entries(2)) == [[1, 10], [2, 20], [3, 30]]


@pytest.mark.parametrize(("kind", "tokens"), [("gemma3", 256), ("idefics3", 0)])
def test_a_picture_whose_cells_see_each_other_is_given_a_whole_call(tmp_path, kind, tokens):
    needs = measure_projector(Load("", str(write_projector(tmp_path, kind))), gpu=None)
    assert (needs.buffers["CPU"] > 0, needs.whole_picture_tokens) == (True, tokens)


def test_a_projector_that_cannot_be_read_takes_nothing(tmp_path):
    assert measure_projector(Load("", str(write_model(tmp_path, "llama"))), gpu=None) == ({}, 0)


def test_weights_that_are_paged_unasked_are_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(devices, "free_memory", lambda: 2**20)
    load(Load(str(write_model(tmp_path, "llama")), cpu_kernels=False), id)
    assert "they are paged from disk" in caplog.text


def test_cells_take_memory_only_once_they_are_written(tmp_path):
    model, process = load_tiny(tmp_path, "llama"), psutil.Process()
    before = process.memory_info().rss
    context = DecoderContext(model, cells=2**18, batch_size=64)
    logits = context.decode([(0, random_tokens(64), 0, 1)])
    assert process.memory_info().rss - before < context.buffers()["CPU"].state / 8
    small = DecoderContext(model, batch_size=64)
    assert (logits == small.decode([(0, random_tokens(64), 0, 1)])).all()


def test_a_small_window_memory_never_fills_and_gives_a_lone_runs_logits(tmp_path):
    """Slots fork and grow at random, which leaves shared cells behind the windows of all."""
    model, random, slots, batch = load_tiny(tmp_path, "gemma3"), Random(0), 12, 64
    assert slots * WINDOW + batch == 256, "llama.cpp's padding must leave no cell to spare"
    sizes = {"cells": 8192, "slots": slots, "batch_size": batch}
    context = DecoderContext(model, ContextOptions(swa_full=False), **sizes)
    lone, held = DecoderContext(model, cells=1024, batch_size=1024), [[] for _ in range(slots)]
    for step in range(400):
        slot, other = random.sample(range(slots), 2)
        if held[other] and random.random() < 0.4:
            context.clear(slot)
            if random.random() < 0.8:
                context.share(other, slot, len(held[other]))
            else:
                assert context.restore(slot, context.save(other))
            held[slot] = held[other][:]
        if len(held[slot]) > 600:
            context.clear(slot)
            held[slot] = []
        tokens = random.choices(PRINTABLE, k=random.choice([1, 5, 20, batch]))
        logits = context.decode([(slot, tokens, len(held[slot]), 1)])
        held[slot] += tokens
        if step % 20 == 19:
            lone.clear(0)
            assert logits == pytest.approx(lone.decode([(0, held[slot], 0, 1)]), abs=0.05)
    assert (
        context.buffers()["CPU"].state < DecoderContext(model, **sizes).buffers()["CPU"].state / 4
    )


def test_the_graph_shows_whether_attention_skips_idle_cells(tmp_path):
    model = load_tiny(tmp_path, "llama")
    assert not skips_idle_cells(model, ContextOptions(cell_lists=False))
    assert not skips_idle_cells(model, ContextOptions(flash_attn_type="off"))
    assert skips_idle_cells(model, ContextOptions())


def test_more_logits_than_were_reserved_fail_the_call_and_not_the_process(tmp_path):
    context = DecoderContext(load_tiny(tmp_path, "llama"), ContextOptions(most_outputs=4))
    with pytest.raises(CorralError, match="5 rows of logits"):
        context.decode([(0, random_tokens(9), 0, 5)])
    assert len(context.decode([(0, random_tokens(9), 0, 4)])) == 4


def test_a_worker_does_not_ask_a_costly_device_that_it_does_not_use(monkeypatch):
    monkeypatch.setattr(devices, "_COSTLY_TO_ASK", ("CPU",))
    monkeypatch.setattr(devices, "_asked", set())

    def cpu():
        return next(device for device in devices.list_in_worker() if device.kind == "cpu")

    assert not cpu().total_memory
    devices.measured(cpu())
    assert cpu().total_memory


def test_a_back_end_that_fails_to_start_is_a_warning(monkeypatch, caplog):
    def fail():
        runtime.log_callback(4, b"ggml_cuda_init: failed to initialize CUDA: no driver\n", None)

    monkeypatch.setattr(runtime.llama_cpp, "llama_backend_init", fail)
    with caplog.at_level(logging.WARNING):
        runtime.start.__wrapped__()
    assert "failed to initialize CUDA: no driver" in caplog.text


def test_a_variant_of_another_version_is_refused(tmp_path, monkeypatch):
    assert (runtime.commit() or runtime.COMMIT).startswith(runtime.COMMIT)
    monkeypatch.setattr(runtime, "commit", lambda: "0123abc")
    with pytest.raises(ModelError, match=f"is llama.cpp 0123abc. Build {runtime.COMMIT}"):
        load(Load(str(write_model(tmp_path, "llama")), lib_variant="other"), id)


def test_an_override_of_another_type_is_refused(tmp_path):
    spec = Load(str(write_model(tmp_path, "llama")), override_kv={"llama.context_length": 0.5})
    with pytest.raises(ModelError, match=r"llama\.context_length is of the type int"):
        load(spec, id)
