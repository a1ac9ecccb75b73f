"""What the kernels take from ggml, and what they leave to it."""

import itertools
from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest

from corral.backends.kernels import trials
from corral.backends.kernels.machine_code import MachineCode
from corral.backends.kernels.weight_types import WEIGHT_TYPES
from corral.backends.llama.ggml import type_number
from corral.backends.llama.graph import Graph, ggml
from corral.backends.llama.model import Model
from corral.backends.llama.projector import MediaChunk, Projector
from corral.backends.llama.tensors import TensorFile
from corral.protocol import Load
from tests.backends.kernels.test_invariance import alone, context_of, load
from tests.engine.probing import random_tokens
from tests.tiny_projectors import write_pair

pytestmark = pytest.mark.thorough


@pytest.fixture
def model(tmp_path):
    return load(tmp_path, "llama", "Q4_0")


def logits(model, kernels):
    return alone(context_of(model, kernels, threads=2), random_tokens(20))


def test_a_kernel_with_a_wrong_result_is_not_used(model, kernels, monkeypatch, caplog):
    monkeypatch.setitem(WEIGHT_TYPES, "Q4_0", replace(WEIGHT_TYPES["Q4_0"], zero=7))
    kernels.code = MachineCode(kernels.code.isa, cache_folder=None)
    assert np.abs(logits(model, kernels) - logits(model, None)).mean() < 0.05
    assert kernels.in_use == ["Q8_0", "attention"]
    assert "Q4_0 kernel is used here, and not corral's: its result" in caplog.text


def test_slower_kernels_are_not_used(model, kernels, monkeypatch, caplog):
    ours_and_ggmls = itertools.cycle([2.0, 1.0])
    monkeypatch.setattr(trials, "_seconds", lambda run: next(ours_and_ggmls))
    monkeypatch.setattr(trials, "_MOST_SLOWDOWN", 1.15)
    assert np.array_equal(logits(model, kernels), logits(model, None))
    assert kernels.in_use == []
    assert "it takes 2.0 times as long" in caplog.text


def test_a_weight_that_is_left_to_ggml_looks_untouched_to_it(model, kernels, monkeypatch):
    """ggml would keep its fastest kernel for prompts from any weight that had an `extra`."""
    adopt, seen = kernels._adopt_weight, []
    monkeypatch.setattr(
        kernels, "_adopt_weight", lambda each, **how: (adopt(each, **how), seen.append(each))
    )
    kernels.packer = None
    logits(model, kernels)
    assert {(bool(weight.attachment), weight.extra) for weight in seen} == {(True, None)}


def test_weights_that_find_no_memory_stay_with_ggml(model, kernels, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(kernels.packer, "pack", refuse)
    assert np.abs(logits(model, kernels) - logits(model, None)).mean() < 0.05
    assert kernels.in_use == ["attention"]


def test_nodes_that_an_accelerator_could_take_are_not_touched(model, kernels, monkeypatch):
    cpu = ggml("backend_dev_by_type", 0)  # It stands in for a BLAS that can take every node.
    monkeypatch.setattr("corral.backends.kernels.cpu_kernels.accelerator", lambda: cpu)
    context = context_of(model, kernels, threads=2)
    assert np.array_equal(alone(context, random_tokens(20)), logits(model, None))
    assert (kernels.in_use, context.is_batch_invariant) == ([], False)


def test_ggml_can_still_read_weights_whose_pages_were_given_back(model, kernels):
    before = logits(model, None)
    logits(model, kernels)
    assert kernels.packer.size > model.size * 0.9
    assert np.array_equal(logits(model, None), before)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3vl_merger"])
def test_a_projector_encodes_alike_and_its_originals_stay_readable(tmp_path, kernels, kind):
    path, projector_path = sorted(
        write_pair(tmp_path, kind).iterdir(), key=lambda f: "mmproj" in f.name
    )
    spec, hook = Load(str(path), projector=str(projector_path)), kernels.hook(2)
    load_projector = partial(Projector, Model(spec), spec, 2, pauses=True)
    release = partial(kernels.release_originals, TensorFile(projector_path))
    ours = load_projector(hook=hook, after_encoding=release)
    del release

    def encoding(projector):
        split = projector.split_picture(64, 48, Random(0).randbytes(64 * 48 * 3))
        chunk = next(part for part in split.parts if isinstance(part, MediaChunk))
        projector.encode(chunk, split.pixels[0], lambda: None)
        return chunk.rows

    expected = encoding(load_projector())
    assert np.abs(encoding(ours) - expected).max() < 0.01 * np.abs(expected).max()
    assert kernels.in_use == ["F32", "attention"]
    ours._hook = None
    assert np.array_equal(encoding(ours), expected)


def test_ggml_keeps_repacking_if_it_is_faster_for_any_type(kernels, monkeypatch):
    monkeypatch.setattr(Graph, "repacking_buffer_type", lambda _, kind: kind == "IQ2_XS")
    assert kernels.replaces_repacking(map(type_number, ["F32", "Q4_K", "IQ3_S"]))
    assert not kernels.replaces_repacking(map(type_number, ["Q4_K", "IQ2_XS"]))
